"""Work that outgrows one reader, with 20 ms added to each store call.

TPC-H is at ten times `--scale`, on one node under a memory limit of 2 GiB, beside DuckDB on its own tables under the
same limit. Each query runs once, on what the earlier ones left in the caches. The peak covers the load too.

The aggregate runs warm on one reader and on two, each pinned to a core of its own.
"""

import os
from dataclasses import replace
from functools import partial
from statistics import median

import pyarrow as pa

from driver import answers
from driver.errors import BenchError
from driver.measure import alternate, settle
from driver.report import Report, Row, duration, table
from driver.setup import Setup
from driver.systems import duckdb, slow_store
from driver.systems.client import Client
from driver.tpch import data
from driver.tpch.queries import queries
from driver.tpch.schema import LINEITEM, TABLES

LIMIT_GIB = 2
LEAST_SPEEDUP = 1.6


def run_tpch(setup: Setup, report: Report) -> None:
    large = replace(setup, scale=10 * setup.scale)
    files, texts = {each.name: data.cached(large, each, "parquet") for each in TABLES}, queries(large.scale)
    with duckdb.start(setup) as reference:
        reference.connection.execute(f"SET memory_limit = '{LIMIT_GIB}GiB'")
        for each in TABLES:
            reference.connection.execute(each.create(with_key=False))
            reference.connection.execute(f"INSERT INTO {each.name} FROM read_parquet(?)", [str(files[each.name])])
        settle()
        theirs = {name: reference.query(sql) for name, sql in texts.items()}
    roles, ours = "coordinator,writer,reader,indexer", {}
    with slow_store.start(setup) as store, store.node(roles, memory_limit=f"{LIMIT_GIB}GiB") as node:
        for each in TABLES:
            node.load(each, files[each.name])
        node.sql("FLUSH; WAIT FOR INDEXER")
        settle()
        for name, sql in texts.items():
            ours[name], answer = node.client.query(sql)
            answers.check(name, answer, theirs[name][1])
        peak = node.server.peak_resident_bytes()
    work = f"22 TPC-H queries at scale {large.scale:g} under {LIMIT_GIB} GiB"
    report.time(f"{work}: in all", sum(ours.values()), "DuckDB", sum(seconds for seconds, _ in theirs.values()))
    report.memory(f"{work}: peak resident memory", peak, int(1.25 * LIMIT_GIB * 2**30))
    rows = ([name, duration(seconds), duration(theirs[name][0])] for name, seconds in ours.items())
    report.details.append(table(["query", "Quire", "DuckDB"], rows))


def run_spread(setup: Setup, report: Report) -> None:
    cores, sql = sorted(os.sched_getaffinity(0)), next(iter(queries(setup.scale).values()))
    if len(cores) < 2:
        raise BenchError("two readers need two cores")
    with duckdb.start(setup) as reference:
        reference.view(LINEITEM, data.cached(setup, LINEITEM, "csv"))
        expected = reference.query(sql)[1]
    with (
        slow_store.start(setup) as store,
        store.node("coordinator,writer,indexer"),
        store.node("reader", cores[0]) as first,
        store.node("reader", cores[1]),
    ):
        first.load(LINEITEM, data.cached(setup, LINEITEM, "parquet"))
        first.sql("FLUSH; WAIT FOR INDEXER")
        settle()
        turns = {rows: partial(_checked, first.client, sql, rows, expected) for rows in ("0", "10000")}
        alone, spread = (median(times[1:]) for times in alternate(1 + setup.runs, turns).values())
    row = Row("TPC-H Q1 on two readers", duration(spread), f"one reader: {duration(alone)}", spread / alone)
    report.rows.append(replace(row, target=f"at most {1 / LEAST_SPEEDUP:g}×", met=alone >= LEAST_SPEEDUP * spread))


def _checked(client: Client, sql: str, rows_per_reader: str, expected: pa.Table) -> float:
    seconds, answer = client.query(sql, f"--rows-per-reader={rows_per_reader}")
    answers.check("the aggregate", answer, expected)
    return seconds
