"""Work larger than memory spills, within its limits, and holds up no small read."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from client import Client, refused
from program import PATIENCE_SECONDS, Node, Program, wait_for

ROWS = 120_000
# About 60 MB, of a budget of 36.
FILL = f"""CREATE TABLE t (k int PRIMARY KEY, s string);
    INSERT INTO t SELECT value, CASE WHEN value % 1000 > 0 THEN repeat(md5(value::string), 16) END FROM range({ROWS})"""
NULLS = ROWS // 1000
JOIN = "SELECT count(*), count(a.k), count(b.k) FROM t a {} JOIN (SELECT * FROM t WHERE k % 10 > 0) b ON a.s = b.s"
SORT = "SELECT s FROM t ORDER BY s DESC"


@pytest.fixture(scope="module")
def small(binary, tmp_path_factory):
    with Node(Program(binary, tmp_path_factory.mktemp("small")), "--memory-limit=64MiB") as node:
        node.start().quire("sql", "-c", FILL)
        yield node


def spilled(node):
    return [path for path in (node.data / "cache/spill").rglob("*") if path.is_file()]


def peak_bytes(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


def test_joins_aggregates_and_sorts_spill(small):
    with Client(small.url) as db:
        matched = ROWS * 9 // 10
        assert db.rows(JOIN.format("INNER")) == [(matched, matched, matched)]
        assert db.rows(JOIN.format("FULL")) == [(ROWS, ROWS, matched)]
        assert db.value("SELECT count(*) FROM t a WHERE NOT EXISTS (SELECT 1 FROM t b WHERE a.s = b.s)") == NULLS
        assert db.value("SELECT count(*) FROM (SELECT s FROM t GROUP BY s HAVING count(*) = 1) g") == ROWS - NULLS
        values = db.table(SORT)["s"].to_pylist()
        assert values[:NULLS] == [None] * NULLS and values[NULLS:] == sorted(set(values[NULLS:]), reverse=True)
        assert len(values) == ROWS
    wait_for(lambda: not spilled(small), "the spill to be deleted")


@pytest.mark.parametrize(("kind", "counts"), [("INNER", (2, 2, 2)), ("FULL", (ROWS + 1, ROWS - NULLS, 3))])
def test_a_join_whose_other_side_fits_holds_that(small, kind, counts):
    # The planner takes these three rows for a million.
    few = "SELECT value % 1000000 AS k FROM range(2000000) WHERE value + 1 IN (2, 3, 900000)"
    join = f"SELECT count(*), count(s), count(f.k) FROM t {kind} JOIN ({few}) f ON t.k = f.k"
    with Client(small.url) as db:
        assert db.rows(join) == [counts]


def test_what_cannot_fit_is_refused_and_the_node_goes_on(small):
    with Client(small.url) as db:
        for query in [
            "SELECT length(string_agg(s, '')) FROM t",
            "SELECT max(a.s || b.s) FROM t a JOIN t b ON a.k / 1000000 = b.k / 1000000",
        ]:
            with refused("53200"):
                db.rows(query)
            assert db.value("SELECT count(s) FROM t") == ROWS - NULLS


def test_a_large_constant_is_copied_for_few_rows_at_once(program):
    # A copy for each of these rows would take 600 MB.
    large, rows = "repeat('x', 300000)", "range(2000)"
    joined = f"value::string || {large}"
    with Node(program, "--memory-limit=64MiB") as node, Client(node.start().url) as db:
        assert db.value(f"SELECT max(length({joined})) FROM {rows}") == 300_004
        before = peak_bytes(node)
        assert before < 500 << 20
        assert db.value(f"SELECT count(*) FROM {rows} WHERE strpos($1, value::string) > 0", ["7" * 300_000]) == 3
        assert db.value(f"SELECT max(cardinality(array_append(range(40000), value))) FROM {rows}") == 40_001
        assert db.value(f"SELECT value FROM {rows} ORDER BY length({joined}) DESC, value LIMIT 1") == 1000
        db.run(f"CREATE TABLE t (value int PRIMARY KEY, CHECK (length({joined}) < 300005))")
        db.run(f"INSERT INTO t SELECT value FROM {rows}")
        assert db.value(f"SELECT count(*) FROM t WHERE length({joined}) = 300003") == 900
        with refused("53200"):
            db.rows(f"SELECT length(max({joined}) OVER ()) FROM {rows}")
        assert peak_bytes(node) < before + (200 << 20)


def test_policies_take_memory_in_proportion_to_their_number(program):
    with Node(program) as node, Client(node.start().url) as db:
        db.run("CREATE TABLE t (k int PRIMARY KEY)")
        db.run("CREATE POLICY first ON t USING (k = 0)")
        before = peak_bytes(node)
        for number in range(1, 1000):
            db.run(f"CREATE POLICY p{number} ON t USING (k = {number})")
        with refused("54000"):
            db.run("CREATE POLICY last ON t USING (true)")
        # If each definition repeated the earlier policies, they would take over a gigabyte.
        assert peak_bytes(node) < before + (200 << 20)


def test_rows_that_all_go_to_one_partition_never_leave_a_query_waiting(small):
    with Client(small.url) as db:
        db.run("SET statement_timeout = '100s'")
        for _ in range(5):
            with refused("53200"):
                db.rows("SELECT max(a.s || b.s) FROM t a JOIN t b ON a.k / 1000000 = b.k / 1000000")


def test_heavy_queries_take_turns_and_key_reads_pass_them(small):
    def count(_):
        with Client(small.url) as db:
            db.run("SET result_cache = off")
            return db.value("SELECT count(*) FROM (SELECT DISTINCT s FROM t) d")

    with ThreadPoolExecutor(4) as pool, Client(small.url) as db:
        jobs = [pool.submit(count, number) for number in range(4)]
        while not all(job.done() for job in jobs):
            assert db.value("SELECT length(s) FROM t WHERE k = $1", [7]) == 512
    assert [job.result() for job in jobs] == [ROWS - NULLS + 1] * 4


def test_the_spill_has_a_limit_and_a_crash_leaves_none(program):
    with Node(program, "--memory-limit=64MiB") as node:
        node.start().quire("sql", "-c", FILL)
        # The sort cannot end, and delete its spill, while nobody reads its rows.
        command = [program.binary, "sql", "--format=csv", "-c", SORT]
        with subprocess.Popen(command, env=node.quire.environment, stdout=subprocess.PIPE) as sort:
            wait_for(lambda: spilled(node), "a spill")
            node.kill()
            sort.communicate(timeout=PATIENCE_SECONDS)
        assert sort.returncode == 1 and spilled(node)
        node.arguments += ("--spill-limit=1MiB",)
        assert not spilled(node.start())
        assert "[53200]" in (refusal := node.quire.refusal("sql", "-c", SORT)) and "--spill-limit" in refusal


def test_large_writes_that_sort_do_not_wait_for_each_other(program):
    def copy(name):
        with Client(node.url) as db:
            db.run("SET statement_timeout = '100s'", f"CREATE TABLE {name} AS SELECT * FROM t ORDER BY s")
            return db.value(f"SELECT count(*) FROM {name}")

    with Node(program, "--memory-limit=256MiB") as node, ThreadPoolExecutor(2) as pool:
        node.start().quire("sql", "-c", FILL)
        assert list(pool.map(copy, ["one", "other"])) == [ROWS, ROWS]


def test_a_join_that_finds_no_match_stops_at_its_time(small):
    with Client(small.url) as db, refused("57014"):
        db.run("SET statement_timeout = '1s'")
        db.rows("SELECT count(*) FROM range(1000000) a, range(10000000) b WHERE a.value + b.value < 0")


def test_rows_in_conflict_that_cannot_fit_are_refused(small):
    upsert = "INSERT INTO wide (k) SELECT value FROM range({}) ON CONFLICT (k) DO UPDATE SET n = 1"
    with Client(small.url) as db:
        db.run("CREATE TABLE wide (k int PRIMARY KEY, n int, s string)")
        db.run("INSERT INTO wide SELECT value, 0, repeat(md5(value::string), 128) FROM range(4000)")
        with refused("53200"):
            db.run(upsert.format(4000))
        db.run(upsert.format(10))
        assert db.value("SELECT sum(n) FROM wide") == 10
