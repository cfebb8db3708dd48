"""Kafka into a keyed table, beside a consumer that writes to PostgreSQL; and `READ` and `ACK` on an old topic."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from statistics import median

from driver.measure import alternate, settle
from driver.report import Report, Row, duration
from driver.setup import Setup
from driver.systems import postgresql, quire
from driver.systems.client import Client

MESSAGES_AT_SCALE_1 = 1_000_000
"""Nearly all that the mock cluster keeps."""
LEAST_RATE = 100_000
FOLLOWED_MESSAGES = 10_000
ACKNOWLEDGED_AT_SCALE_1 = 10_000_000
READ_LIMIT = 100
READS = 1000


def run_kafka(setup: Setup, report: Report) -> None:
    messages = int(MESSAGES_AT_SCALE_1 * min(setup.scale, 1))

    def rate(client: Client, way: str) -> float:
        settle()
        return messages / client.figures("kafka", way, messages=messages)["seconds"]

    with quire.start(setup) as node, postgresql.start(setup) as peer:
        turns = {"Quire": partial(rate, node.wire.client, "quire"), "PostgreSQL": partial(rate, peer.client, "peer")}
        ours, theirs = (median(rates) for rates in alternate(setup.runs, turns).values())
        work = f"{messages:,} messages of 200 bytes from Kafka into a keyed table"
        report.rows.append(Row(work, f"{ours:,.0f}/s", target=f"at least {LEAST_RATE:,}/s", met=ours >= LEAST_RATE))
        report.rate(work, ours, "a consumer into PostgreSQL", theirs, at_least=3)
        settle()
        runs = [node.wire.client.figures("kafka", "latency", messages=FOLLOWED_MESSAGES) for _ in range(setup.runs)]
    for percentile in ("p50", "p99"):
        seconds = median(run[percentile] for run in runs)
        report.rows.append(Row(f"from produce to visible, at 1,000 a second: {percentile}", duration(seconds)))


def run_groups(setup: Setup, report: Report) -> None:
    acknowledged, each_run = int(ACKNOWLEDGED_AT_SCALE_1 * setup.scale), READ_LIMIT * READS

    def fill(node: quire.Quire, settled: int) -> Iterator[int]:
        """Gives the first offset of each run."""
        node.sql("DEFINE TOPIC events; DEFINE CONSUMER GROUP 'g' ON TOPIC events LEASE '1h'")
        for messages in (settled, setup.runs * each_run):
            node.sql(f"""INSERT INTO events SELECT value::text, '{{"n": ' || value || '}}'
                FROM generate_series(1, {messages})""")
        node.wire.client.figures("groups", first=1, messages=settled, limit=100_000)
        node.sql("WAIT FOR INDEXER")
        return count(settled + 1, each_run)

    def seconds(node: quire.Quire, firsts: Iterator[int]) -> float:
        settle()
        run = node.wire.client.figures("groups", first=next(firsts), messages=each_run, limit=READ_LIMIT)
        return run["seconds"] / READS

    with quire.start(setup) as old, quire.start(setup) as new:
        turns = {"old": partial(seconds, old, fill(old, acknowledged)), "new": partial(seconds, new, fill(new, 0))}
        ours, theirs = (median(times) for times in alternate(setup.runs, turns).values())
    work = f"`READ` and `ACK` of {READ_LIMIT}, after {acknowledged:,} acknowledged messages"
    report.time(work, ours, "a new topic", theirs, at_most=1.2)
