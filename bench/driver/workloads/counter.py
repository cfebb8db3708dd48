"""Many clients add to one row, outside any transaction: beside PostgreSQL, with no update lost on either."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from statistics import median

from driver.errors import BenchError
from driver.measure import alternate, settle
from driver.report import Report, Row
from driver.setup import Setup
from driver.systems import postgresql, quire

CLIENTS = 16
SECONDS = 10

Start = Callable[[Setup], AbstractContextManager[quire.Quire | postgresql.PostgreSQL]]


def run(setup: Setup, report: Report) -> None:
    starts: dict[str, Start] = {"Quire": quire.start, "PostgreSQL": postgresql.start}
    runs = alternate(setup.runs, {name: partial(_rate, setup, name, start) for name, start in starts.items()})
    work = f"{CLIENTS} clients add to one row, with no error and no lost update"
    report.rows.append(Row.of_rates(work, median(runs["Quire"]), "PostgreSQL", median(runs["PostgreSQL"])))


def _rate(setup: Setup, name: str, start: Start) -> float:
    with start(setup) as system:
        system.sql("CREATE TABLE counters (id bigint PRIMARY KEY, n bigint); INSERT INTO counters VALUES (0, 0)")
        settle()
        result = system.client.repeat("UPDATE counters SET n = n + 1 WHERE id = $1", SECONDS, CLIENTS, keys=1)
        total = system.number("SELECT n FROM counters")
        if total != result.calls:
            raise BenchError(f"{name} acknowledged {result.calls} additions, and holds {total}")
        return result.per_second
