"""Prepared statements, parameters, and when a write takes effect."""

import pytest

from client import refused
from wire import Wire


@pytest.fixture(params=[True, False], ids=["token", "basic"])
def handshake(request):
    return request.param


@pytest.fixture
def db(connect, handshake):
    db = connect(handshake=handshake)
    db.run("DEFINE TABLE birds (id int PRIMARY KEY, name string)", "INSERT INTO birds VALUES (1, 'wren'), (2, 'kite')")
    return db


def test_parameters_bind_by_number_by_mark_and_by_first_appearance(db):
    assert db.value("SELECT $2 - $1", (1, 10)) == 9
    assert db.value("SELECT ? - ?", (1, 10)) == -9
    assert db.value("SELECT $z - $a + $z", (1, 10)) == -8


def test_a_parameter_is_a_value_whatever_it_holds(db):
    text = "x'); DELETE FROM birds; -- $1 ?"
    assert db.value("INSERT INTO birds VALUES (3, ?) RETURNING name", (text,)) == text
    assert db.value("SELECT count(*) FROM birds") == 3


def test_a_prepared_query_sees_new_parameters_and_new_rows(db):
    with db.adbc.cursor() as cursor:

        def named(key):
            cursor.execute("SELECT name FROM birds WHERE id = $1", (key,))
            return cursor.fetchall()

        assert [named(2), named(3), named(None)] == [[("kite",)], [], []]
        db.run("INSERT INTO birds VALUES (3, 'rook')")
        assert named(3) == [("rook",)]


def test_preparing_describes_a_statement_and_does_not_run_it(db):
    with db.adbc.cursor() as cursor:
        assert len(cursor.adbc_prepare("UPDATE birds SET name = $1 WHERE id = $2")) == 2
        assert cursor.adbc_execute_schema("DELETE FROM birds RETURNING name").names == ["name"]
    assert db.value("SELECT count(*) FROM birds") == 2


def test_executemany_writes_each_row_and_counts_them(db):
    with db.adbc.cursor() as cursor:
        cursor.executemany("INSERT INTO birds VALUES (?, ?)", [(key, None) for key in range(3, 103)])
        assert cursor.rowcount == 100
        cursor.executemany("UPDATE birds SET name = name || ? WHERE id = ?", [("s", 1), ("!", 1), ("?", 999)])
        assert cursor.rowcount == 2
    assert db.rows("SELECT count(*), max(name) FROM birds") == [(102, "wrens!")]


def test_a_refused_executemany_writes_none_of_its_rows(db):
    with db.adbc.cursor() as cursor, refused("23505"):
        cursor.executemany("INSERT INTO birds VALUES (?, ?)", [(3, "rook"), (1, "taken")])
    assert db.value("SELECT count(*) FROM birds") == 2


def test_a_write_returns_its_count_and_commit(db):
    [written] = db.table("UPDATE birds SET name = upper(name)").to_pylist()
    assert written == {"count": 2, "commit_id": db.value("SELECT max(_commit) FROM birds")}


@pytest.mark.parametrize("returning", ["", "RETURNING name"])
def test_a_write_takes_effect_once_whether_or_not_it_is_fetched(db, shared_node, database, handshake, returning):
    wire = Wire(shared_node.url, database, handshake)
    info = wire.start(f"UPDATE birds SET name = name || '+' WHERE id = 1 {returning}")
    assert db.value("SELECT name FROM birds WHERE id = 1") == "wren+"
    assert wire.stream(info).read_all().num_rows == 1
    with db.adbc.cursor() as cursor:
        cursor.execute(f"UPDATE birds SET name = name || '-' WHERE id = 1 {returning}")
    assert db.value("SELECT name FROM birds WHERE id = 1") == "wren+-"


def test_a_refusal_names_the_nearest_table_and_the_connection_goes_on(db):
    with refused("42P01") as refusal:
        db.run("SELECT * FROM brids")
    assert 'did you mean "birds"' in str(refusal.value)
    assert db.table("SELECT * FROM birds WHERE false").column_names == ["id", "name"]


def test_a_result_larger_than_one_message_arrives_whole(db):
    result = db.table("SELECT repeat('x', 5000) || value AS text FROM range(8000)")
    assert sorted(int(text[5000:]) for text in result["text"].to_pylist()) == list(range(8000))
