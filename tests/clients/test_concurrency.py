"""Statements from several connections at once are atomic, and none fails from contention."""

from concurrent.futures import ThreadPoolExecutor

CLIENTS, ROUNDS = 6, 15


def at_once(connect, work):
    """All that `work(db, round)` returned, on every connection."""
    with ThreadPoolExecutor(CLIENTS) as threads:
        each = threads.map(lambda db: [work(db, n) for n in range(ROUNDS)], [connect() for _ in range(CLIENTS)])
        return [result for results in each for result in results]


def test_increments_lose_no_update(connect, db):
    db.run("DEFINE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 0)")
    seen = at_once(connect, lambda db, _: db.value("UPDATE t SET n = n + 1 WHERE id = 1 RETURNING n"))
    assert sorted(seen) == list(range(1, CLIENTS * ROUNDS + 1))
    assert db.value("SELECT n FROM t") == CLIENTS * ROUNDS


def test_racing_inserts_of_a_key_make_one_row_and_count_every_conflict(connect, db):
    db.run("DEFINE TABLE t (id int PRIMARY KEY, n int)")
    count = "INSERT INTO t VALUES ($1, 1) ON CONFLICT (id) DO UPDATE SET n = t.n + 1"
    at_once(connect, lambda db, key: db.table(count, (key,)))
    assert db.rows("SELECT * FROM t ORDER BY id") == [(key, CLIENTS) for key in range(ROUNDS)]


def test_serial_gives_no_number_twice(connect, db):
    db.run("DEFINE TABLE t (id serial, n int)")
    given = at_once(connect, lambda db, _: db.value("INSERT INTO t (n) VALUES (0) RETURNING id"))
    assert len(set(given)) == CLIENTS * ROUNDS


def test_no_reader_sees_half_of_a_write_while_flushes_go_on(connect, db):
    db.run("DEFINE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (-1, 0), (1, 0)")

    def transfer_and_look(db, n):
        db.run("UPDATE t SET n = n + id" if n % 5 else "FLUSH")
        return db.rows("SELECT count(*), sum(n) FROM t")[0]

    assert set(at_once(connect, transfer_and_look)) == {(2, 0)}
