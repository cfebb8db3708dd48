"""Topics, groups and topic consumers, through the doors. The model of leases is in tests/streams.rs."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from client import Client, header, refused
from cluster import Cluster
from doors import DOORS, Refusal
from program import wait_for

INTO = "INTO sales IDENTITY ref MAP price AS total, buyer.cityName AS city ON FAILURE"
SALES = "DEFINE TABLE sales (id string PRIMARY KEY, total int CHECK (total >= 0), city varchar(8) UNIQUE)"


def info(db, kind="TOPIC"):
    [(_, *columns)] = db.rows(f"INFO FOR {kind} CONSUMER feed")
    return dict(zip(["declared", "running", "guarantees"], map(json.loads, columns), strict=True))


def running(db, kind="TOPIC", **wanted):
    """Waits until `running` has these members."""
    return wait_for(lambda: (now := info(db, kind)["running"]).items() >= wanted.items() and now, wanted)


def append(db, *messages):
    db.ingest("events", pa.table({"payload": [None if one is None else json.dumps(one) for one in messages]}), "append")


@pytest.fixture(autouse=True)
def events(db):
    db.run(SALES, "DEFINE TOPIC events")


@pytest.mark.parametrize("door", DOORS)
def test_every_door_appends_reads_and_acknowledges(doors, db, door):
    db.run("DEFINE CONSUMER GROUP 'g' ON TOPIC events")
    assert doors.rows(door, "INSERT INTO events (key) VALUES ('a'), ('b') RETURNING _offset") == [[1], [2]]
    assert doors.rows(door, "READ FROM events GROUP 'g' LIMIT 9") == [[1, "a", None, 1], [2, "b", None, 1]]
    doors.rows(door, "ACK events GROUP 'g' OFFSETS 1")
    doors.rows(door, "NACK events GROUP 'g' OFFSETS 1, 2")
    assert doors.rows(door, "READ FROM events GROUP 'g' LIMIT 9") == [[2, "b", None, 2]]
    assert doors.rows(door, "READ FROM events GROUP 'g' LIMIT 9") == []


def test_limits_and_offsets_may_be_parameters_and_a_read_only_tool_cannot_lease(doors, db, pg):
    db.run("DEFINE CONSUMER GROUP 'g' ON TOPIC events")
    with pg.cursor().copy("COPY events FROM STDIN") as copy:
        for number in range(9):
            copy.write_row((None, number))
    with pytest.raises(Refusal, match="25006"):
        doors.tool("query", sql="READ FROM events GROUP 'g' LIMIT 1")
    assert [row[2] for row in pg.execute("READ FROM events GROUP 'g' LIMIT %s", [8])] == list(range(8))
    assert pg.execute("ACK events GROUP 'g' OFFSETS %s", [[1, 2, 9]]).statusmessage == "ACK 2"
    assert pg.execute("ACK events GROUP 'g' OFFSETS %s::bigint[]", [[]]).statusmessage == "ACK 0"
    assert pg.execute("NACK events GROUP 'g' OFFSETS %s, %s", [3, 4]).statusmessage == "NACK 2"
    assert db.rows("ACK events GROUP 'g' OFFSETS $1", [[5, 6, 7]])[0][0] == 3
    with refused("22023"):
        db.rows("ACK events GROUP 'g' OFFSETS $1", [None])
    assert [(row[0], row[3]) for row in db.rows("READ FROM events GROUP 'g' LIMIT $1", [5])] == [(3, 2), (4, 2), (9, 1)]
    assert pg.execute("DROP CONSUMER GROUP 'g' ON TOPIC events").statusmessage == "DROP CONSUMER GROUP"
    assert len(doors.tool("history", table="events", key=3)["rows"]) == 1


BAD = [
    ([1], "22P02", "not a JSON object"),
    (None, "23502", "payload is NULL"),
    ({"price": 1}, "23502", '"ref" is missing'),
    ({"ref": "x", "price": "lots"}, "22P02", '"lots" is not a valid int'),
    ({"ref": "x", "price": 1.5}, "22P02", '"1.5" is not a valid int'),
    ({"ref": "x", "price": {"eur": 1}}, "22P02", "eur"),
    ({"ref": "x", "price": -1}, "23514", "(-1)"),
    ({"ref": "x", "buyer": {"cityName": "Antananarivo"}}, "22001", "Antananarivo"),
    ({"ref": "x", "buyer": {"cityName": "Lima"}}, "23505", "Lima"),
    ({"ref": "x" * 5000}, "54000", "at most 4096 bytes"),
]


def test_each_kind_of_bad_message_is_set_aside_and_the_rest_of_its_batch_lands(db):
    first = {"ref": "first", "price": 0, "buyer": {"cityName": "Lima"}, "unmapped": 1}
    append(db, first, *(one for n, (bad, *_) in enumerate(BAD) for one in (bad, {"ref": n, "price": n})))
    db.run(f"DEFINE TOPIC CONSUMER feed FROM events GROUP 'g' {INTO} quarantine PARALLELISM 2")
    now = running(db, applied=11, quarantined=10, lag=0)
    assert (now["state"], now["last_error"], now["positions"]) == ("running", None, {"0": 22})
    assert db.rows("SELECT count(*), sum(total), max(city) FROM sales") == [(11, 45, "Lima")]
    letters = db.rows("SELECT payload, error FROM system.dead_letters WHERE consumer = 'feed' ORDER BY message_offset")
    for (payload, error), (bad, sqlstate, words) in zip(letters, BAD, strict=True):
        assert (payload and json.loads(payload)) == bad and error.startswith(f"[{sqlstate}]") and words in error
    audited = (
        "SELECT principal, tables FROM system.audit WHERE door = 'consumer' AND database_name = current_database()"
    )
    assert ("root", ["events", "sales"]) in db.rows(audited)


@pytest.mark.parametrize("bad, sqlstate, words", BAD, ids=[words for *_, words in BAD])
def test_stop_lands_what_came_before_and_a_new_definition_goes_on_from_there(db, bad, sqlstate, words):
    append(db, {"ref": "a", "buyer": {"cityName": "Lima"}}, bad, {"ref": "c"})
    db.run(f"DEFINE TOPIC CONSUMER feed FROM events GROUP 'g' {INTO} stop")
    error = running(db, state="stopped", applied=1, quarantined=0, lag=2)["last_error"]
    assert error.startswith(f"[{sqlstate}] message topic:events/2: ") and words in error
    assert db.rows("SELECT id FROM sales") == [("a",)] and info(db)["declared"]["state"] == "started"
    db.run("DROP TOPIC CONSUMER feed", f"DEFINE TOPIC CONSUMER feed FROM events GROUP 'g' {INTO} quarantine")
    running(db, applied=1, quarantined=1, lag=0)
    assert db.rows("SELECT id FROM sales FOR SYSTEM_TIME ALL FOR VALID_TIME ALL ORDER BY id") == [("a",), ("c",)]


def test_members_reach_every_type_a_composite_key_and_a_collections_document(db):
    db.run(
        """DEFINE COLLECTION c (a int, b uuid, at timestamptz, price decimal(30,2), tags string[], v vector(2),
            raw json, sold bool DEFAULT true, seen bool DEFAULT true, PRIMARY KEY (a, b))""",
        """DEFINE TOPIC CONSUMER feed FROM events GROUP 'g' INTO c IDENTITY id.a, id."b c"
            MAP at AS at, price AS price, tags AS tags, v AS v, id AS raw, sold AS sold, more AS extra
            ON FAILURE stop""",
        "ALTER TABLE c RENAME price TO cost",
        "ALTER TABLE c RENAME TO d",
    )
    identity = {"a": 1, "b c": "0" * 32}
    members = {"at": "2026-03-01T12:00:00+01:00", "price": 10**25 + 1, "tags": ["é"], "v": [1, 2], "more": {"x": "y"}}
    append(db, {"id": identity} | members)
    running(db, applied=1)
    [row] = db.rows("SELECT at, cost, tags, v, sold, seen, doc->'extra'->>'x', raw->>'a', _collector FROM d")
    at = datetime(2026, 3, 1, 11, tzinfo=UTC)
    assert row == (at, 10**25 + 1, ["é"], [1, 2], None, True, "y", "1", "topic consumer feed")
    assert info(db)["declared"]["map"]["cost"] == "price"
    with refused("2BP01"):
        db.run("DEFINE FIELD extra ON d TYPE json")


def test_the_last_message_of_a_key_wins_unless_its_time_is_mapped(db):
    db.run("DEFINE TABLE dated (id string PRIMARY KEY, total int)")
    append(db, *({"ref": "a", "price": year, "ts": f"{year}-01-01"} for year in (2003, 2001, 2002)))
    db.run(
        f"DEFINE TOPIC CONSUMER plain FROM events GROUP 'one' {INTO} stop",
        """DEFINE TOPIC CONSUMER feed FROM events GROUP 'two' INTO dated IDENTITY ref
            MAP price AS total, ts AS _valid_from ON FAILURE stop""",
    )
    running(db, applied=3)
    periods = "SELECT total, extract(year FROM _valid_to) FROM dated FOR VALID_TIME ALL ORDER BY 1"
    assert db.rows(periods) == [(2001, 2002), (2002, 2003), (2003, None)]
    assert wait_for(lambda: db.rows("SELECT total FROM sales"), "the row") == [(2002,)]


def test_a_branch_has_its_own_consumers_and_takes_them_with_it(db, connect):
    db.run(f"DEFINE TOPIC CONSUMER main FROM events GROUP 'g' {INTO} stop", "DEFINE BRANCH b")
    branch = connect(options={header("branch"): "b"})
    assert branch.rows("INFO FOR TOPIC CONSUMERS") == []
    branch.run(f"DEFINE TOPIC CONSUMER feed FROM events GROUP 'g' {INTO} stop")
    append(branch, {"ref": "a"})
    running(branch, applied=1)
    branch.adbc.close()
    db.run("DROP BRANCH b")
    assert db.value("SELECT count(*) FROM sales") == 0


def test_consumers_spread_over_readers_and_with_leases_and_stops_outlive_a_node(program):
    def places(db):
        return sorted(json.loads(row[2])["nodes"] for row in db.rows("INFO FOR TOPIC CONSUMERS"))

    def states(db):
        return [[json.loads(text)["state"] for text in row[1:3]] for row in db.rows("INFO FOR TOPIC CONSUMERS")]

    with Cluster(program, coordinators=3) as cluster:
        nodes = {node.name: node for node in cluster.start()}
        with Client(next(iter(nodes.values())).url) as db:
            db.run(SALES, "DEFINE TOPIC events", "DEFINE CONSUMER GROUP 'h' ON TOPIC events LEASE '1h'")
            db.run(*(f"DEFINE TOPIC CONSUMER {name} FROM events GROUP 'g' {INTO} stop" for name in ("a", "b", "feed")))
            wait_for(lambda: places(db) == [[name] for name in sorted(nodes)], "a consumer on each reader")
            db.run("ALTER TOPIC CONSUMER a STOP", "ALTER TOPIC CONSUMER b STOP")
            append(db, {"ref": "a"}, {"ref": "b"}, {"ref": "c"})
            db.run("READ FROM events GROUP 'h' LIMIT 3", "ACK events GROUP 'h' OFFSETS 1")
            db.run("NACK events GROUP 'h' OFFSETS 2")
            [lost] = running(db, state="running", lag=0)["nodes"]
            writer = db.value("SELECT writer FROM system.branches")
        for name in dict.fromkeys([writer, lost]):
            nodes[name].kill()
            with Client(next(node for node in nodes.values() if node.name != name).url) as db:
                append(db, {"ref": name})
                assert name not in running(db, state="running", lag=0)["nodes"]
            nodes[name].start()
        with Client(nodes[lost].url) as db:
            assert [(row[0], row[3]) for row in db.rows("READ FROM events GROUP 'h' LIMIT 2")] == [(2, 2), (4, 1)]
            # The shares are dealt again as each reader hears of the one that is back.
            expected = [["stopped", "stopped"], ["stopped", "stopped"], ["started", "running"]]
            wait_for(lambda: states(db) == expected, "only feed to run")
            versions = db.value("SELECT count(*) FROM sales FOR SYSTEM_TIME ALL FOR VALID_TIME ALL")
            assert versions == db.value("SELECT count(*) FROM events")
