"""Queries that several readers share give the answers of one reader, and stop or fail as a whole."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from client import Client, refused
from cluster import Cluster
from driver.tpch.queries import queries
from driver.tpch.schema import TABLES
from program import Program, wait_for

SCALE = 0.002
ROWS = """SELECT value, value % 7, 'owner ' || value % 3,
    'word' || value % 11 || ' and word' || value % 17 || repeat(' x', value % 5),
    [sin(value), cos(value * 3), value % 13], value / 8.0 FROM range({}, {})"""
ENDLESS = "SELECT a.g, count(*) FROM t a, t b, t c, t d WHERE a.k + b.k + c.k + d.k < 0 GROUP BY a.g"
QUERIES = [
    "SELECT * FROM t ORDER BY k",
    "SELECT g, count(*), sum(k), min(x), max(x), count(DISTINCT owner), max(length(body)) FROM t GROUP BY g ORDER BY g",
    "SELECT a.k, b.owner FROM t a FULL JOIN t b ON a.k * 2 = b.k + 1 WHERE a.g = 3 OR a.g IS NULL ORDER BY 1, 2",
    "SELECT k, owner, _commit FROM t WHERE k > 500 AND body LIKE '%word3%' ORDER BY k::string DESC LIMIT 20",
    "SELECT k, rank() OVER (PARTITION BY g ORDER BY x DESC) FROM t ORDER BY k",
    "SELECT count(*) FROM t WHERE x > (SELECT avg(x) FROM t) AND k NOT IN (SELECT k * 3 FROM t WHERE g = 1)",
    "SELECT g FROM t WHERE g > 0 UNION ALL SELECT sum(k) FROM t ORDER BY 1",
    """SELECT k, g, _valid_from, _valid_to, _system_to FROM t FOR SYSTEM_TIME ALL FOR VALID_TIME ALL
    ORDER BY 1, 2, 3, 4, 5""",
    "SELECT g, count(*) FROM t FOR SYSTEM_TIME AS OF COMMIT {first} GROUP BY g ORDER BY g",
]
SEARCHES = [
    "SELECT k, search::score(body, 'word3 word16') AS s FROM t ORDER BY s DESC, k LIMIT 10",
    """SELECT k, search::score(body, '"and word5" x') AS s FROM t WHERE body MATCHES '"and word5" x' AND g < 3
    ORDER BY s DESC, k LIMIT 10""",
    "SELECT k, v <-> '[0.3, 0.5, 4]' AS d FROM t WHERE g <> 2 ORDER BY d, k LIMIT 10",
]


@pytest.fixture(scope="module")
def readers(binary, tmp_path_factory):
    with Cluster(Program(binary, tmp_path_factory.mktemp("spread")), QUIRE_LEASE="20s") as cluster:
        yield [*cluster.start(), cluster.node("reader").start(), cluster.node("reader").start()]


@pytest.fixture(scope="module")
def connect(readers):
    with ExitStack() as clients:

        def connect(rows_per_reader, reader=0, user="root"):
            client = clients.enter_context(
                Client(readers[reader].url, user=user, **({} if user == "root" else {"password": "p"}))
            )
            client.run(f"SET rows_per_reader = {rows_per_reader}", "SET result_cache = off")
            return client

        yield connect


@pytest.fixture(scope="module")
def first_commit(connect):
    """The table has segments, closures and a tail, and ada reads it under a policy and a mask."""
    db = connect(0)
    db.run(
        "DEFINE TABLE t (k int PRIMARY KEY, g int, owner string, body string, v vector(3), x float)",
        "DEFINE INDEX by_words ON t FIELDS body SEARCH",
        "DEFINE INDEX by_place ON t FIELDS v VECTOR euclidean",
        "DEFINE USER ada PASSWORD 'p'",
        "GRANT SELECT, HISTORY ON t TO ada",
        "DEFINE POLICY p ON t USING (owner <> 'owner 1')",
        "DEFINE MASK m ON t FIELD owner USING (upper(owner) || 10 / (g - 1))",
    )
    for start in range(0, 1800, 600):
        db.run(f"INSERT INTO t {ROWS.format(start, start + 600)}", "FLUSH")
    first = db.value("SELECT last_commit_id()")
    db.run("UPDATE t SET g = g + 1 WHERE k % 5 = 0", "FLUSH", "WAIT FOR INDEXER")
    db.run("DELETE FROM t WHERE k % 31 = 0", f"INSERT INTO t {ROWS.format(1800, 2000)}")
    return first


def is_spread(db, query):
    return "spread_plan" in db.table(f"EXPLAIN {query}")["plan_type"].to_pylist()


@pytest.mark.parametrize("user", ["root", "ada"])
def test_rows_history_and_searches_are_those_of_one_reader(readers, connect, first_commit, user):
    alone, spread = connect(0, user=user), connect(50, reader=1, user=user)
    for query in (query.format(first=first_commit) for query in QUERIES):
        assert is_spread(spread, query) and not is_spread(alone, query), query
        assert spread.rows(query) == alone.rows(query), query
    for query in SEARCHES:
        assert spread.rows(query) == alone.rows(query), query
        told = readers[1].quire("sql", "-c", f"SET rows_per_reader = 50; {query}")
        assert "spread over 3 readers" in told, told
    assert "runs again here" not in readers[1].log.read_text()


def test_tpch_answers_are_those_of_one_reader(readers, connect, tmp_path):
    subprocess.run(["tpchgen-cli", "parquet", f"--scale-factor={SCALE}", "--output-dir", tmp_path], check=True)
    alone, spread = connect(0), connect(10, reader=2)
    for table in TABLES:
        alone.run(table.create(with_key=False))
        readers[0].quire("load", tmp_path / f"{table.name}.parquet", "--into", table.name)
    for name, query in queries(SCALE).items():
        assert is_spread(spread, query), name
        assert spread.rows(query) == alone.rows(query), name
    assert "runs again here" not in readers[2].log.read_text()


@pytest.mark.usefixtures("first_commit")
def test_small_queries_stay_and_errors_are_those_of_one_reader(connect):
    spread = connect(50)
    for query in ["SELECT * FROM t WHERE k = 4", "SELECT * FROM t LIMIT 5", "SELECT (SELECT g FROM t) FROM t"]:
        assert not is_spread(spread, query), query
    assert not is_spread(connect(500_000), QUERIES[1])
    for query, sqlstate in [("SELECT sum(1 / (k - 7)) FROM t", "22012"), ("SELECT max(body::int) FROM t", "22P02")]:
        assert is_spread(spread, query), query
        with refused(sqlstate):
            spread.rows(query)


@pytest.mark.usefixtures("first_commit")
def test_a_query_is_seen_and_cancelled_from_another_reader_by_its_caller_or_an_admin(readers, connect):
    root, ada, worker = connect(0, reader=1), connect(0, reader=2, user="ada"), connect(50)
    running = "SELECT id, principal, node FROM system.queries WHERE statement = $1"
    with ThreadPoolExecutor() as pool:
        for caller, other, principal in [(worker, root, "root"), (connect(50, user="ada"), ada, "ada")]:
            caller.run("SET statement_timeout = '60s'")
            job = pool.submit(caller.rows, ENDLESS)
            [(number, *told)] = wait_for(lambda: root.rows(running, [ENDLESS]), "the query")
            assert told == [principal, readers[0].name]
            if principal == "root":
                assert ada.rows(running, [ENDLESS]) == []
                with refused("42704"):
                    ada.run(f"CANCEL QUERY {number}")
            # The driver plans a query under one id, and fetches its rows under another.
            while not job.done():
                for number, *_ in other.rows(running, [ENDLESS]):
                    try:
                        other.table("CANCEL QUERY $1", [number])
                    except Exception as refusal:
                        assert "[42704]" in str(refusal)
            with refused("57014"):
                job.result()
            wait_for(lambda: not root.rows(running, [ENDLESS]), "the query to leave the list")
    assert is_spread(worker, ENDLESS)
    worker.run("SET statement_timeout = '300ms'")
    with refused("57014"):
        worker.rows(ENDLESS)
    wait_for(lambda: not any(map(is_busy, readers)), "every part to stop")


def is_busy(node):
    def ticks():
        return sum(map(int, Path(f"/proc/{node.process.pid}/stat").read_text().split()[13:15]))

    before = ticks()
    time.sleep(0.5)
    return ticks() - before > 8


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_query_that_loses_a_reader_runs_again_or_fails(program, how):
    with Cluster(program, QUIRE_LEASE="20s") as cluster:
        [first], second = cluster.start(), cluster.node("reader").start()
        with Client(first.url) as db, db.adbc.cursor() as cursor:
            db.run("CREATE TABLE t AS SELECT value AS k FROM range(200000)", "SET rows_per_reader = 1000")
            cursor.execute("SELECT k, repeat(md5(k::string), 100) FROM t")
            batches = cursor.fetch_record_batch()
            batches.read_next_batch()
            second.stop(how)
            with refused("57P03"):
                batches.read_all()
            assert db.value("SELECT sum(k) FROM t") == sum(range(200_000))
