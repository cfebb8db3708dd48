"""One-row durable inserts from many clients at once: beside PostgreSQL, through the same compiled client."""

from functools import partial
from statistics import median

from driver.errors import BenchError
from driver.measure import alternate, settle
from driver.report import Report, Row
from driver.setup import Setup
from driver.systems import postgresql, quire
from driver.systems.client import Repeats

CLIENTS = 16
SECONDS = 10
P99_TARGET_MS = 10


def run(setup: Setup, report: Report) -> None:
    commits_per_fsync: list[float] = []
    runs = alternate(
        setup.runs, {"Quire": partial(_quire, setup, commits_per_fsync), "PostgreSQL": partial(_postgresql, setup)}
    )
    p99, peer_p99 = (median(each.p99 * 1000 for each in results) for results in runs.values())
    rate, peer_rate = (median(each.per_second for each in results) for results in runs.values())

    work = f"one-row `sync` inserts, {CLIENTS} clients"
    target, met = f"under {P99_TARGET_MS} ms", p99 < P99_TARGET_MS
    report.rows += [
        Row(f"{work}: p99", f"{p99:.2f} ms", f"PostgreSQL: {peer_p99:.2f} ms", p99 / peer_p99, target, met),
        Row.of_rates(f"{work}: rate", rate, "PostgreSQL", peer_rate),
        Row(f"{work}: commits for each fsync", f"{median(commits_per_fsync):.1f}"),
    ]


def _quire(setup: Setup, commits_per_fsync: list[float]) -> Repeats:
    with quire.start(setup) as node:
        result = _insert("Quire", node)
        commits_per_fsync.append(node.stop_for_commits_per_fsync())
        return result


def _postgresql(setup: Setup) -> Repeats:
    with postgresql.start(setup) as database:
        return _insert("PostgreSQL", database)


def _insert(name: str, system: quire.Quire | postgresql.PostgreSQL) -> Repeats:
    system.sql("CREATE TABLE events (id bigint PRIMARY KEY, body text)")
    settle()
    result = system.client.repeat("INSERT INTO events VALUES ($1, $2)", SECONDS, CLIENTS)
    stored = system.count("events")
    if stored == 0 or stored != result.count:
        raise BenchError(f"{name} acknowledged {result.count} inserts, and holds {stored} rows")
    return result
