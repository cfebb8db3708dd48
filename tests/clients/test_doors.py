"""What holds through every door alike: secrecy, settings, the audit, and the end of a node."""

import random

import psycopg
import pytest

from client import refused
from doors import DOORS, Doors
from program import wait_for
from test_grpc import watch
from test_postgres import SLOW

# Only a hidden row has `n = 13`.
STATEMENTS = [
    "SELECT * FROM t ORDER BY k",
    "SELECT count(*), max(n), max(pin) FROM t",
    "SELECT k FROM t WHERE k = #",
    "SELECT k FROM t WHERE 100 / (n - 13) < 0 ORDER BY k",
    "SELECT 1 / (n - 4) FROM t",
    "SELECT k, search::score(body, 'all w#') AS score FROM t ORDER BY score DESC, k LIMIT 3",
    "SELECT k, (SELECT b.n FROM t b WHERE b.k > t.k ORDER BY b.k LIMIT 1) FROM t ORDER BY k",
    "SELECT relname, reltuples, relrowsecurity, pg_table_size(oid) FROM pg_class WHERE relkind <> 'i' ORDER BY 1",
    "SELECT count(*) FROM pg_policy",
    "EXPLAIN SELECT * FROM t WHERE n > #",
    "UPDATE t SET n = n % 12 WHERE k BETWEEN # AND # + 1 RETURNING k, pin",
]


@pytest.fixture(scope="module")
def twins(shared_node, root):
    """One user in two databases, which differ only in rows that are hidden from her, and in masked values."""
    ada = Doors(shared_node, "default").new_user("twin")
    for name in ("plain", "hiding"):
        root.run(f"DEFINE DATABASE {name}")
        with Doors(shared_node, name).postgres() as pg:
            pg.execute(f"""CREATE TABLE t (k int PRIMARY KEY, n int, pin int, body text); GRANT ALL ON t TO {ada.user};
                DEFINE POLICY even ON t USING (k % 2 = 0); DEFINE MASK no_pin ON t FIELD pin USING (0)""")
            pg.execute(f"""INSERT INTO t SELECT value, CASE value % 2 WHEN 0 THEN value % 10 ELSE 13 END,
                random() * 9999, 'all w' || value FROM generate_series(0, 20, {1 if name == "hiding" else 2})""")
    return [Doors(shared_node, name, ada.user) for name in ("plain", "hiding")]


@pytest.mark.parametrize("door", DOORS)
def test_hidden_rows_change_no_answer(twins, door):
    generator, refusals = random.Random(door), []
    for shape in STATEMENTS:
        statement = shape.replace("#", str(generator.randrange(20)))
        plain, hiding = (twin.answer(door, statement) for twin in twins)
        assert plain == hiding, statement
        refusals += [plain] * isinstance(plain, str)
    assert refusals == ["[22012] division by zero"]


def test_hidden_rows_change_no_copy_and_no_watch(twins):
    def copied(twin):
        with twin.postgres() as pg, pg.cursor().copy("COPY t TO STDOUT") as copy:
            return sorted(map(bytes, copy))

    def watched(twin):
        with watch(twin, after_commit=0) as following:
            return following() and sorted(str(change["row"]) for change in following()["changes"])

    for read in (copied, watched):
        assert read(twins[0]) == read(twins[1]) and len(read(twins[0])) == 11


@pytest.mark.parametrize("door", DOORS)
def test_settings_apply_and_each_statement_is_audited(doors, db, door):
    service, ada = doors.new_user("service"), doors.new_user("ada")
    db.run(
        "CREATE TABLE t (k int)", f"GRANT INSERT ON t TO {ada.user}", f"GRANT IMPERSONATE {ada.user} TO {service.user}"
    )
    with refused("42501"):
        service.rows(door, "INSERT INTO t VALUES (1)")
    service.rows(door, "INSERT INTO t VALUES (2)", act_as=ada.user, confidence="0.5")
    with refused("42601"):
        service.rows(door, "INSERT INTO")
    with refused("57014"):
        service.rows(door, SLOW, statement_timeout="50ms")
    assert db.rows("SELECT k, _principal, _source, _confidence FROM t") == [(2, ada.user, door, 0.5)]
    entries = "SELECT door, sqlstate, acting_as FROM system.audit WHERE principal = ? ORDER BY logged_at"
    expected = [(door, "42501", None), (door, "00000", ada.user), (door, "42601", None), (door, "57014", None)]
    assert db.rows(entries, [service.user]) == expected


@pytest.mark.parametrize("door", DOORS)
def test_a_failed_login_is_audited(doors, root, door):
    stranger = doors.of(f"{doors.database}_stranger")
    with pytest.raises(Exception):  # noqa: B017
        stranger.rows(door, "SELECT 1")
    entries = root.rows("SELECT DISTINCT door, sqlstate FROM system.audit WHERE principal = ?", [stranger.user])
    assert entries == [(door, "28P01")]


def test_a_node_that_stops_ends_idle_connections_and_watches(node):
    doors = Doors(node)
    with doors.postgres() as pg:
        pg.execute("CREATE TABLE t (k int)")
        with watch(doors) as following:
            following()
            assert node.stop() == 0
            assert "[57P03]" in following()
        with pytest.raises(psycopg.OperationalError):
            wait_for(lambda: pg.execute("SELECT 1") is None, "the connection to end")
    assert "still under way" not in node.log.read_text()
