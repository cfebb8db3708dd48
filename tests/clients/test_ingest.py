"""Bulk ingest: each mode, and all or nothing."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from client import Client, refused

FIRST, SECOND = pa.table({"n": [1, 2]}), pa.table({"n": [3]})

# Sends more than the connection's buffers hold, so that the server has taken rows by the time it stalls.
STALLING_UPLOAD = """
import sys
import pyarrow as pa
from client import Client

def batches():
    for n in range(48):
        yield pa.record_batch({"n": [n] * 16, "text": ["x" * 65536] * 16})
    print("stalled", flush=True)
    sys.stdin.read()

schema = pa.schema({"n": pa.int64(), "text": pa.string()})
Client(sys.argv[1]).ingest("t", pa.RecordBatchReader.from_batches(schema, batches()), "append")
"""


def numbers(db):
    return db.table("SELECT n FROM t ORDER BY n")["n"].to_pylist()


def failing_after(table):
    def batches():
        yield from table.to_batches()
        raise OSError("the source broke")

    return pa.RecordBatchReader.from_batches(table.schema, batches())


@pytest.mark.parametrize("mode", ["create", "create_append", "replace"])
def test_a_missing_table_is_made(db, mode):
    assert db.ingest("t", FIRST, mode) == 2
    assert numbers(db) == [1, 2]


@pytest.mark.parametrize(("mode", "held"), [("append", [1, 2, 3]), ("create_append", [1, 2, 3]), ("replace", [3])])
def test_an_existing_table_is_added_to_or_replaced(db, mode, held):
    db.ingest("t", FIRST)
    assert db.ingest("t", SECOND, mode) == 1
    assert numbers(db) == held


def test_replace_takes_the_new_fields(db):
    db.ingest("t", FIRST)
    db.ingest("t", pa.table({"word": ["new"]}), "replace")
    assert db.table("SELECT * FROM t").to_pylist() == [{"word": "new"}]


def test_append_needs_a_table_and_create_needs_none(db):
    with refused("42P01"):
        db.ingest("t", FIRST, "append")
    db.ingest("t", FIRST)
    with refused("42P07"):
        db.ingest("t", SECOND, "create")
    assert numbers(db) == [1, 2]


def test_a_batch_of_no_rows_still_makes_a_table(db):
    assert db.ingest("t", pa.record_batch({"n": pa.array([], pa.int64())})) == 0
    assert numbers(db) == []


def test_columns_match_by_name_and_missing_ones_take_their_defaults(db):
    db.run("DEFINE TABLE t (id serial PRIMARY KEY, a int, b int, c int DEFAULT 9)")
    db.ingest("t", pa.table({"b": [2], "a": [1]}), "append")
    with refused("42703"):
        db.ingest("t", pa.table({"d": [4]}), "append")
    assert db.rows("SELECT * FROM t") == [(1, 1, 2, 9)]


@pytest.mark.parametrize(("last", "sqlstate"), [(0, "23505"), (None, "23502"), (-1, "23514")])
def test_a_bad_last_row_leaves_none_of_the_rows_before_it(db, last, sqlstate):
    db.run("DEFINE TABLE t (n int PRIMARY KEY CHECK (n >= 0))")
    rows = pa.table({"n": [*range(20_000), last]})
    with refused(sqlstate):
        db.ingest("t", rows.to_reader(max_chunksize=4096), "append")
    assert numbers(db) == []


def test_a_refused_ingest_makes_no_table_and_replaces_none(db):
    too_large = pa.table({"n": pa.array([1, 2**63], pa.uint64())})
    db.ingest("t", FIRST)
    for table, mode in [("other", "create"), ("t", "replace")]:
        with refused("22"):
            db.ingest(table, too_large, mode)
    assert (db.tables(), numbers(db)) == (["t"], [1, 2])


@pytest.mark.parametrize(("table", "mode"), [("t", "append"), ("t", "replace"), ("other", "create")])
def test_an_upload_whose_source_fails_leaves_nothing(node, table, mode):
    with Client(node.url) as db:
        db.ingest("t", FIRST)
        with pytest.raises(Exception, match="the source broke"):
            db.ingest(table, failing_after(SECOND), mode)
    # The drain ends the upload's call, so a late commit could not be missed.
    node.stop()
    with Client(node.start().url) as db:
        assert (db.tables(), numbers(db)) == (["t"], [1, 2])


def test_a_client_killed_during_its_upload_leaves_nothing(node):
    node.quire("sql", "-c", "DEFINE TABLE t (n int, text string)")
    command = [sys.executable, "-c", STALLING_UPLOAD, node.url]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as upload:
        said = upload.stdout.readline()
        upload.kill()
    assert said == b"stalled\n"
    node.quire("sql", "-c", "INSERT INTO t (n) VALUES (-1)")
    assert node.stop() == 0
    with Client(node.start().url) as db:
        assert numbers(db) == [-1]
