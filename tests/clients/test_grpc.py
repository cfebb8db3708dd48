"""The gRPC door, through grpcurl, which has no file of Quire's."""

import json
import random
import subprocess
from contextlib import contextmanager

import pytest

from client import refused
from doors import grpc_row, installed, output


def changes(reply):
    return [(change["kind"], *grpc_row(change["row"])) for change in reply.get("changes", [])]


@contextmanager
def watch(doors, table="t", **request):
    """Gives a function that returns the next reply, or the error with which the watch has ended."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(doors.grpcurl("Watch", "-plaintext", "-max-time=120"), text=True, **pipes) as process:
        process.stdin.write(json.dumps({"table": table} | request))
        process.stdin.close()

        def following():
            lines = []
            while (line := process.stdout.readline()) not in ("}\n", ""):
                lines.append(line)
            return json.loads("".join(lines) + line) if line else "".join(lines)

        try:
            yield following
        finally:
            process.kill()


def test_health_and_reflection_need_no_login(doors):
    grpcurl = installed("bin/grpcurl"), "-plaintext", doors.node.url.removeprefix("grpc://")
    assert "quire.v1.Quire" in output(*grpcurl, "list").split()
    assert "rpc Watch" in output(*grpcurl, "describe", "quire.v1.Quire")
    assert json.loads(output(*grpcurl, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    with refused("28P01"):
        doors.of("root", "wrong").grpc("Execute", {"sql": "SELECT 1"})


def test_every_type_makes_the_round_trip(doors, db):
    db.run("""CREATE TABLE t (b bool, i int, f float, d decimal(9,2), s text, y bytes, day date, j json, v vector(2),
              ns int[], n int)""")
    values = [{"bool": True}, {"int": "-9223372036854775808"}, {"float": 0.1}, {"text": "12.50"}, {"text": "é"}]
    values += [{"bytes": "AP8="}, {"text": "2024-02-29"}, {"json": '{"a": 1}'}, {"vector": {"values": [1.5, 2]}}]
    values += [{"list": {"values": [{"int": "1"}, {}]}}, {}]
    doors.grpc("Execute", {"sql": f"INSERT INTO t VALUES ({', '.join('?' * 11)})", "params": values})
    doors.grpc("Ingest", {"table": "t", "rows": [{"values": values}]})
    [reply] = doors.grpc("Execute", {"sql": "SELECT * FROM t WHERE s = $s", "named_params": {"s": {"text": "é"}}})
    assert reply["rows"] == [{"values": values}] * 2
    assert reply["columns"][3] == {"name": "d", "type": "decimal(9,2)"}


def test_a_large_result_comes_in_messages_that_clients_take(doors):
    replies = doors.grpc("Execute", {"sql": "SELECT repeat('x', 1000) FROM generate_series(1, 6000)"})
    assert sum(len(reply["rows"]) for reply in replies) == 6000


def test_an_ingest_is_one_commit_or_none(doors, db):
    db.run("DEFINE COLLECTION t", "DEFINE FIELD n ON t TYPE int")
    first = {"table": "t", "fields": ["n", "more"], "rows": [{"values": [{"int": 1}, {"float": 0.5}]}]}
    with pytest.raises(Exception, match=r'\[22P02\] row 2: field "n"'):
        doors.grpc("Ingest", first, {"rows": [{"values": [{"text": "x"}, {}]}]})
    [reply] = doors.grpc("Ingest", first, {"rows": [{"values": [{"text": "2"}, {"text": "0.5"}]}]})
    commit = int(reply["commitId"])
    assert db.rows("SELECT n, doc, _commit FROM t ORDER BY n") == [
        (1, '{"more":0.5}', commit),
        (2, '{"more":"0.5"}', commit),
    ]


def test_a_watch_that_is_resumed_anywhere_has_no_gap_and_no_repeat(doors, db):
    db.run("CREATE TABLE t (k int PRIMARY KEY, n int)", "CREATE TABLE other (k int)")
    generator, mirror, after = random.Random(1), set(), 0
    for step in range(12):
        for _ in range(3):
            key = generator.randrange(6)
            writes = [
                f"DELETE FROM t WHERE k = {key}",
                f"UPDATE t SET n = n + 1 WHERE k > {key}",
                "INSERT INTO other VALUES (1)",
            ]
            db.run(generator.choice([*writes, "FLUSH", "COMPACT"]))
        with watch(doors, after_commit=after) as following:
            assert int(following().get("commitId", 0)) == after
            last = db.rows(f"UPSERT INTO t VALUES ({key}, {step})")[0][1]
            while after < last:
                reply = following()
                assert int(reply["commitId"]) > after and reply["isComplete"]
                after = int(reply["commitId"])
                for kind, *row in changes(reply):
                    assert (tuple(row) in mirror) == (kind == "ENDED")
                    mirror ^= {tuple(row)}
        assert mirror == set(db.rows("SELECT * FROM t"))


def test_a_watch_tells_valid_periods_and_where_a_large_commit_ends(doors, db):
    db.run("CREATE TABLE t (k int PRIMARY KEY, s text)", "INSERT INTO t (k, _valid_from) VALUES (0, '2020-01-01')")
    with watch(doors) as following:
        following()
        db.run("DELETE FROM t FOR PORTION OF VALID_TIME FROM '2019-01-01' TO '2021-01-01'")
        [ended] = following()["changes"]
        assert (ended["kind"], ended["validFrom"][:10], ended["validTo"][:10]) == ("ENDED", "2020-01-01", "2021-01-01")
        db.run("INSERT INTO t SELECT value, repeat('x', 1000) FROM generate_series(1, 1000)")
        replies = [following()]
        while not replies[-1].get("isComplete"):
            replies.append(following())
        assert len(replies) > 1 and sum(len(reply["changes"]) for reply in replies) == 1000


def test_a_watch_shows_only_what_its_caller_may_see_by_then(doors, db):
    ada = doors.new_user("ada")
    db.run("CREATE TABLE t (k int PRIMARY KEY, pin int)", f"GRANT SELECT ON t TO {ada.user}")
    with watch(ada) as following:
        assert "[42501]" in following()
    db.run(f"GRANT HISTORY ON t TO {ada.user}", "DEFINE POLICY small ON t USING (k < 10)")
    with watch(ada) as following:
        following()
        db.run("INSERT INTO t VALUES (10, 1)", "INSERT INTO t VALUES (1, 1), (11, 1)")
        assert changes(following()) == [("ADDED", 1, 1)]
        db.run(
            "DEFINE OR REPLACE POLICY small ON t USING (k > 10)",
            "DEFINE MASK no_pin ON t FIELD pin USING (0)",
            "DELETE FROM t",
        )
        assert changes(following()) == [("ENDED", 11, 0)]
        db.run(f"REVOKE SELECT ON t FROM {ada.user}")
        assert "[42501]" in following()
    with watch(doors, after_commit=10**15) as following:
        assert "[22023]" in following()


@pytest.mark.parametrize("rows_in_commit", [150, 6000])
def test_a_watch_follows_a_new_policy_in_the_middle_of_the_history(doors, db, rows_in_commit):
    ada = doors.new_user("ada")
    db.run("CREATE TABLE t (k int, s text)", f"GRANT SELECT, HISTORY ON t TO {ada.user}")
    rows = f"INSERT INTO t SELECT value, repeat('x', 1000) FROM range({rows_in_commit})"
    db.run(*[rows] * (24_000 // rows_in_commit), "INSERT INTO t VALUES (-1, 'last')")
    with watch(ada, after_commit=0) as following:
        following(), following()
        db.run("DEFINE POLICY last ON t USING (k < 0)")
        sent = 0
        while isinstance(reply := following(), dict) and changes(reply)[0][:3] != ("ADDED", -1, "last"):
            sent += len(reply["changes"])
    assert isinstance(reply, dict) or "[40001]" in reply, reply
    # Those that were on their way already.
    assert sent < 20_000


def test_a_list_parameter_takes_the_type_that_holds_all_its_items(doors):
    mixed = {"list": {"values": [{"int": "1"}, {"float": 2.5}]}}
    [reply] = doors.grpc("Execute", {"sql": "SELECT $1 AS v", "params": [mixed]})
    assert reply["rows"] == [{"values": [{"list": {"values": [{"float": 1}, {"float": 2.5}]}}]}]


def test_a_named_value_needs_a_parameter(doors):
    with refused("42P02"):
        doors.grpc("Execute", {"sql": "SELECT $a", "named_params": {"a": {"int": 1}, "b": {"int": 2}}})
