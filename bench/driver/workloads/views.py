"""Bringing a grouped view up to date after 1,000 changed rows, beside the same on a tenth of the source rows.

The view has a count, a sum and an average for each of 100 groups. One `UPDATE` gives rows that are scattered over the
whole table a new amount and a new group, and the `WAIT FOR INDEXER` after it is timed. The indexer also starts by
itself, and then leaves less to wait for, so the figure is a median of many changes. The view is checked after each.
"About the same time" is taken as at most 1.5 times.
"""

from statistics import median

import numpy as np
import pyarrow as pa

from driver import answers
from driver.measure import alternate, settle
from driver.report import Report
from driver.setup import Setup
from driver.systems import quire

ROWS_AT_SCALE_1 = 1_000_000
GROWTH = 10
GROUPS = 100
CHANGED_ROWS = 1000
CHANGES_A_RUN = 7


class Sales:
    """A table with its view, and the driver's copy of its rows."""

    def __init__(self, node: quire.Quire, rows: int) -> None:
        self._node, self._chance = node, np.random.default_rng(1)
        self._shops, self._amounts = self._chance.integers(GROUPS, size=rows), self._chance.integers(10_000, size=rows)
        node.sql("CREATE TABLE sales (id int PRIMARY KEY, shop int, amount int)")
        node.load_rows("sales", pa.table({"id": np.arange(rows), "shop": self._shops, "amount": self._amounts}))
        node.sql("""DEFINE MATERIALIZED VIEW totals AS
            SELECT shop, count(*) AS n, sum(amount) AS total, avg(amount) AS mean FROM sales GROUP BY shop;
            FLUSH; WAIT FOR INDEXER""")

    def change(self) -> float:
        """The seconds until the view has caught up."""
        ids = self._chance.choice(len(self._shops), CHANGED_ROWS, replace=False)
        self._node.sql(f"""UPDATE sales SET shop = (shop + 1) % {GROUPS}, amount = amount + 7
            WHERE id IN ({", ".join(map(str, ids))})""")
        seconds, _ = self._node.client.query("WAIT FOR INDEXER")
        _, totals = self._node.client.query("SELECT shop, n, total, mean FROM totals ORDER BY shop")
        self._shops[ids], self._amounts[ids] = (self._shops[ids] + 1) % GROUPS, self._amounts[ids] + 7
        counts, sums = np.bincount(self._shops), np.bincount(self._shops, self._amounts).astype(np.int64)
        expected = pa.table({"shop": np.arange(GROUPS), "n": counts, "total": sums, "mean": sums / counts})
        answers.check(f"the view of {len(self._shops):,} rows", totals, expected)
        return seconds


def run(setup: Setup, report: Report) -> None:
    rows = int(ROWS_AT_SCALE_1 * setup.scale)
    with quire.start(setup) as large, quire.start(setup) as small:
        turns = {"large": Sales(large, GROWTH * rows).change, "small": Sales(small, rows).change}
        settle()
        ours, theirs = (median(times) for times in alternate(CHANGES_A_RUN * setup.runs, turns).values())
    work = f"updating a grouped view after {CHANGED_ROWS:,} changed rows of {GROWTH * rows:,}"
    report.time(work, ours, f"Quire at {rows:,} rows", theirs, at_most=1.5)
