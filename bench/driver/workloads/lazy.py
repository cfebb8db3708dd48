"""What derivations cost a commit: one-row `sync` inserts into a table that has three, beside one that has none.

The derivations are a grouped view, an extractor and an embedded field. One client inserts at a fixed rate over Flight
SQL, and an insert that a slow one holds up counts that wait. Each text is a distinct gloss with an email address, so no
vector is reused. "Keep up" is taken as `WAIT FOR INDEXER` returning within two seconds after the last insert.
"""

from functools import partial
from statistics import median

import numpy as np
import pyarrow as pa

from driver import answers, corpora
from driver.measure import alternate, settle
from driver.report import Report, Row, duration
from driver.setup import Setup
from driver.systems import quire
from driver.workloads import embed

RATE = 50
INSERTS_AT_SCALE_1 = 1500
TEAMS = 10
MOST_LAG_SECONDS = 2
DERIVATIONS = f"""DEFINE MATERIALIZED VIEW totals AS
        SELECT team, count(*) AS n, sum(id) AS ids FROM notes GROUP BY team;
    DEFINE EXTRACTOR found ON notes FIELDS body DETECT email, phone;
    {embed.DEFINE_MODEL}; DEFINE FIELD e ON notes EMBED body USING m"""


def run(setup: Setup, report: Report) -> None:
    glosses = corpora.distinct_glosses(setup, 1 + int(INSERTS_AT_SCALE_1 * min(setup.scale, 1)))
    ids = np.arange(len(glosses))
    bodies = [f"{corpora.plain(gloss)}, says {_email(row)}" for row, gloss in enumerate(glosses)]
    notes = pa.record_batch({"id": ids, "team": ids % TEAMS, "body": bodies})
    turns = {"derived": partial(_insert, setup, notes, True), "plain": partial(_insert, setup, notes, False)}
    runs = alternate(setup.runs, turns)
    ours, theirs = ({name: median(run[name] for run in each) for name in each[0]} for each in runs.values())

    work = f"{RATE} inserts a second under a view, an extractor and an embedding"
    for percentile, at_most in (("p50", None), ("p99", 1.5)):
        report.time(f"{work}: {percentile}", ours[percentile], "Quire with none", theirs[percentile], at_most)
    target, met = f"at most {MOST_LAG_SECONDS} s", ours["lag"] <= MOST_LAG_SECONDS
    report.rows.append(Row(f"{work}: catching up after the last", duration(ours["lag"]), target=target, met=met))


def _email(row: int) -> str:
    return f"user{row}@example.com"


def _insert(setup: Setup, notes: pa.RecordBatch, derives: bool) -> dict[str, float]:
    insert, parameters = "INSERT INTO notes (id, team, body) VALUES ($1, $2, $3)", notes.rename_columns(["0", "1", "2"])
    with quire.start(setup) as node:
        node.sql("CREATE TABLE notes (id int PRIMARY KEY, team int, body string)")
        if derives:
            node.sql(DERIVATIONS)
        # The first row has the model loaded before the clock starts.
        node.client.once_each(insert, parameters[:1])
        node.sql("WAIT FOR INDEXER")
        settle()
        result = node.client.once_each(insert, parameters[1:], RATE)
        lag, _ = node.client.query("WAIT FOR INDEXER")
        for query, expected in _expected(pa.table(notes), derives).items():
            answers.check(query, node.client.query(query)[1], expected)
    return {"p50": result.p50, "p99": result.p99, "lag": lag}


def _expected(notes: pa.Table, derives: bool) -> dict[str, pa.Table]:
    """By query."""
    source = {"SELECT id, team, body FROM notes ORDER BY id": notes}
    totals = notes.group_by("team").aggregate([("id", "count"), ("id", "sum")]).sort_by("team")
    emails = notes.select(["id"]).append_column("email", [[_email(row) for row in range(len(notes))]])
    derived = {
        "SELECT team, n, ids FROM totals ORDER BY team": totals,
        "SELECT record, value FROM found ORDER BY record": emails,
        "SELECT id FROM notes WHERE e IS NOT NULL ORDER BY id": notes.select(["id"]),
    }
    return source | derived if derives else source
