"""A statement that would run for days is ended, and changes nothing."""

import pytest

from client import header, refused
from wire import Wire

ENDLESS_SUM = "SELECT sum(value % 7) FROM range(1000000000000000)"
ENDLESS_ROWS = "SELECT value FROM range(1000000000000000)"


@pytest.mark.parametrize(
    "sql",
    [ENDLESS_SUM, "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n FROM r) SELECT count(*) FROM r"],
    ids=["scan", "recursion"],
)
def test_statement_timeout_ends_a_query(db, sql):
    db.run("SET statement_timeout = '200ms'")
    with refused("57014"):
        db.run(sql)
    db.run("RESET statement_timeout")
    assert db.value("SELECT 1") == 1


def test_a_write_that_times_out_changes_nothing(connect, db):
    db.run("DEFINE TABLE t (n int)")
    with refused("57014"):
        connect(options={header("statement-timeout"): "200ms"}).run(f"INSERT INTO t {ENDLESS_ROWS}")
    db.run("INSERT INTO t VALUES (-1)")
    assert db.rows("SELECT n FROM t") == [(-1,)]


def test_cancel_flight_info_ends_a_result_that_is_being_read(shared_node, database):
    wire = Wire(shared_node.url, database)
    info = wire.start(ENDLESS_ROWS)
    stream = wire.stream(info)
    stream.read_chunk()
    wire.cancel(info)
    with refused("57014"):
        for _ in stream:
            pass


def test_the_drivers_cancel_ends_a_result_and_the_connection_goes_on(db):
    with db.adbc.cursor() as cursor:
        cursor.execute(ENDLESS_ROWS)
        batches = cursor.fetch_record_batch()
        batches.read_next_batch()
        cursor.adbc_cancel()
        with pytest.raises(Exception, match="(?i)cancel"):
            for _ in batches:
                pass
    assert db.value("SELECT 1") == 1
