"""The cache's tiers, with 20 ms added to each store call: a block from each, cold reads, and a new reader.

A cold read is the first statement on its table of a reader that has just started, with no cache and no peer. Its round
trips in sequence are the time that it loses when the delay is raised, divided by that rise.
"""

import json
from statistics import median

import numpy as np
import pyarrow as pa

from driver import answers, process
from driver.errors import BenchError
from driver.report import Report, Row, duration
from driver.setup import Setup
from driver.systems import quire, slow_store
from driver.systems.slow_store import DELAY_MS, SlowStore

ROWS_AT_SCALE_1 = 100_000
DIMENSIONS = 96
WORDS = 50_000
LONG_DELAY_MS = 320
MOST_ROUND_TRIPS = 4
BLOCK_TARGETS = {"L1 memory": 0.001, "L1 disk": 0.001, "L2": 0.0015}
SCAN = "SELECT count(*), sum(length(body)) FROM scanned WHERE body LIKE '%abc%'"


def run(setup: Setup, report: Report) -> None:
    with slow_store.start(setup) as store, store.node("coordinator,writer,indexer"):
        with store.node("reader") as reader:
            _blocks(store, reader, report)
            reads = _fill(setup, reader)
        for work, (query, expected) in reads.items():
            _cold(store, report, work, query, expected)
        _new_reader(store, report)


def _blocks(store: SlowStore, reader: quire.Quire, report: Report) -> None:
    def measure() -> dict[str, float]:
        with store.setup.folder("blocks") as folder:
            flags = [f"--reader={reader.name}", f"--folder={folder}"]
            return dict(json.loads(process.output([store.setup.client, "tiers", *flags], store.variables)))

    runs = [measure() for _ in range(store.setup.runs)]
    for tier in runs[0]:
        seconds, most = median(each[tier] for each in runs), BLOCK_TARGETS.get(tier)
        target, met = (f"under {duration(most)}", seconds < most) if most else ("", None)
        report.rows.append(Row(f"a block of 256 KiB from {tier}", f"{seconds * 1000:.4f} ms", target=target, met=met))


def _fill(setup: Setup, node: quire.Quire) -> dict[str, tuple[str, pa.Table]]:
    """By name, each read with its answer."""
    count, chance = int(ROWS_AT_SCALE_1 * setup.scale), np.random.default_rng(1)
    vectors = (chance.normal(size=(count, 8)) @ chance.normal(size=(8, DIMENSIONS))).astype(np.float32)
    words = (WORDS ** chance.random((count, 20))).astype(int)
    bodies = [" ".join(f"w{word}" for word in row) for row in words]
    column = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), DIMENSIONS)
    node.sql(f"""CREATE TABLE docs (id int PRIMARY KEY, body string, v vector({DIMENSIONS}));
        DEFINE INDEX by_words ON docs FIELDS body SEARCH; DEFINE INDEX by_angle ON docs FIELDS v VECTOR cosine""")
    node.load_rows("docs", pa.table({"id": np.arange(count), "body": bodies, "v": column}))
    node.sql("FLUSH; WAIT FOR INDEXER")
    if (segments := node.number("SELECT count(*) FROM system.segments WHERE table_name = 'docs'")) != 1:
        raise BenchError(f"the table has {segments} segments, and not one")
    best = (
        "SELECT id, body FROM docs WHERE body MATCHES ANY '{0}' ORDER BY search::score(body, '{0}') DESC, id LIMIT 10"
    )
    reads = {
        "key read": f"SELECT body FROM docs WHERE id = {count * 2 // 3}",
        "text search": best.format("w17 w300 w4000"),
        "vector search": f"SELECT id, body FROM docs ORDER BY v <=> '{vectors[7].tolist()}' LIMIT 10 APPROXIMATE",
    }
    return {work: (query, node.client.query(query)[1]) for work, query in reads.items()}


def _counts(node: quire.Quire, tier: str) -> tuple[int, int]:
    hits, misses = node.sql(f"SELECT hits, misses FROM system.cache WHERE tier = '{tier}'").split()[-1].split(",")
    return int(hits), int(misses)


def _cold(store: SlowStore, report: Report, work: str, query: str, expected: pa.Table) -> None:
    def measure(delay_ms: int) -> tuple[float, int]:
        with store.node("reader") as reader:
            reader.sql("SELECT 1")
            store.delay(delay_ms)
            seconds, answer = reader.client.query(query)
            store.delay(DELAY_MS)
            answers.check(f"a cold {work}", answer, expected)
            return seconds, _counts(reader, "l3")[0]

    runs = [(*measure(DELAY_MS), measure(LONG_DELAY_MS)[0]) for _ in range(store.setup.runs)]
    seconds, requests, slow_seconds = map(median, zip(*runs, strict=True))
    trips = round((slow_seconds - seconds) * 1000 / (LONG_DELAY_MS - DELAY_MS))
    figure = f"{trips} round trips: {duration(seconds)}, {requests:g} requests"
    report.rows.append(
        Row(f"a cold {work}", figure, target=f"at most {MOST_ROUND_TRIPS}", met=trips <= MOST_ROUND_TRIPS)
    )


def _new_reader(store: SlowStore, report: Report) -> None:
    with store.node("reader") as first, store.node("reader"), store.node("reader"):
        first.sql("CREATE TABLE scanned (id int PRIMARY KEY, body string)")
        rows = int(ROWS_AT_SCALE_1 * store.setup.scale) * 10
        for start in range(0, 12 * rows, rows):
            first.sql(f"INSERT INTO scanned SELECT value, md5(value::string) FROM range({start}, {start + rows})")
        first.sql("FLUSH; WAIT FOR INDEXER")
        expected = first.client.query(SCAN)[1]
        with store.node("reader") as new:
            answers.check("a new reader's scan", new.client.query(SCAN)[1], expected)
            hits, misses = _counts(new, "l2")
    share = hits / (hits + misses)
    work = "a fourth reader's first scan: blocks from L2"
    report.rows.append(Row(work, f"{share:.1%} of {hits + misses:,}", target="over 90%", met=share > 0.9))
