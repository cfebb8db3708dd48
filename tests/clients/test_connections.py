"""Logging in, and how far a setting reaches."""

import pytest
from pyarrow import flight

from client import Client, header, refused
from wire import command, field

WRITE = "INSERT INTO t VALUES (1) RETURNING _source, _confidence"


@pytest.mark.parametrize(
    "login",
    [{"password": "wrong"}, {"user": "nobody"}, {"password": "wrong", "handshake": False}],
    ids=["password", "user", "basic"],
)
def test_a_wrong_login_is_refused(connect, login):
    with refused("28P01"):
        connect(**login).run("SELECT 1")


def test_a_call_without_a_login_is_refused(shared_node):
    with flight.connect(shared_node.url) as anonymous, refused("28P01"):
        anonymous.get_flight_info(command("CommandStatementQuery", field(1, b"SELECT 1")))


def test_basic_on_every_call_logs_in_and_holds_no_settings(connect):
    db = connect(handshake=False)
    assert db.value("SELECT current_user") == "root"
    with refused("0A000"):
        db.run("SET source = 'lost'")


def test_a_setting_stays_with_its_connection_until_it_is_reset(connect):
    one, other = connect(), connect()
    one.run("DEFINE TABLE t (n int)", "SET source = 'ledger'", "SET confidence = '0.25'")
    assert one.rows(WRITE) == [("ledger", 0.25)]
    assert other.rows(WRITE) == [("flight-sql", 1)]
    one.run("RESET source")
    assert one.rows(WRITE) == [("flight-sql", 0.25)]
    one.run("DISCARD ALL")
    assert one.rows(WRITE) == [("flight-sql", 1)]


def test_use_moves_one_connection(shared_node, root, db, database):
    db.run("DEFINE TABLE only_here (n int)")
    with Client(shared_node.url) as moved:
        moved.run(f"USE DATABASE {database}")
        assert (moved.tables(), root.tables()) == (["only_here"], [])


def test_a_header_sets_a_value_for_one_request(db):
    db.run("DEFINE TABLE t (n int)", "SET source = 'ledger'")
    with db.adbc.cursor(adbc_stmt_kwargs={header("source"): "rumour", header("confidence"): "0.5"}) as cursor:
        cursor.execute(WRITE)
        assert cursor.fetchall() == [("rumour", 0.5)]
    assert db.rows(WRITE) == [("ledger", 1)]


@pytest.mark.parametrize(
    ("name", "value", "sqlstate"),
    [("durability", "maybe", "22023"), ("sorce", "x", "42704"), ("database", "nowhere", "3D000")],
)
def test_a_bad_header_refuses_the_request(connect, db, name, value, sqlstate):
    db.run("DEFINE TABLE t (n int)")
    with refused(sqlstate):
        connect(options={header(name): value}).run(WRITE)
    assert db.rows("SELECT * FROM t") == []


def test_last_commit_id_is_the_connections_own(connect):
    one, other = connect(), connect()
    one.run("DEFINE TABLE t (n int)")
    [(_, commit)] = one.rows("INSERT INTO t VALUES (1)")
    other.run("INSERT INTO t VALUES (2)")
    assert one.value("SELECT last_commit_id()") == commit
