"""A node's start, health and end."""

import signal
import stat
from http.client import HTTPConnection

import pytest

from client import Client
from program import Node


@pytest.mark.parametrize(("path", "status"), [("/healthz", 200), ("/readyz", 200), ("/other", 404)])
def test_a_serving_node_answers_probes_without_a_login(shared_node, path, status):
    probe = HTTPConnection(shared_node.http.removeprefix("http://"))
    probe.request("GET", path)
    assert probe.getresponse().status == status
    probe.close()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_to_stop_exits_0_and_keeps_even_async_writes(node, how):
    with Client(node.url) as db:
        db.run("DEFINE TABLE t (n int)", "SET durability = 'async'", "INSERT INTO t VALUES (1)")
        assert node.stop(how) == 0
    assert node.start().quire.records("SELECT n FROM t") == [{"n": 1}]


def test_writes_and_definitions_on_both_sides_of_a_flush_outlive_a_kill(node):
    node.quire(
        "sql",
        stdin="""DEFINE TABLE t (id serial PRIMARY KEY, word string);
                 INSERT INTO t (word) VALUES ('a'), ('b'), ('c');
                 FLUSH;
                 ALTER TABLE t RENAME word TO name;
                 UPDATE t SET name = 'z' WHERE id = 1;
                 DELETE FROM t WHERE id = 3;""",
    )
    node.kill()
    with Client(node.start().url) as db:
        assert db.rows("SELECT id, name FROM t ORDER BY id") == [(1, "z"), (2, "b")]
        assert db.value("INSERT INTO t (name) VALUES ('d') RETURNING id") > 3


@pytest.mark.parametrize("second", [["serve"], ["sql", "-c", "SELECT 1"]], ids=["serve", "embedded"])
def test_a_second_process_on_the_folder_is_refused(shared_node, program, root, second):
    message = program.refusal(*second, "--data", shared_node.data)
    assert str(shared_node.data) in message and "another quire process" in message
    assert root.value("SELECT 1") == 1


def test_a_port_in_use_is_refused_by_its_flag(shared_node, program):
    assert "--flight-addr" in program.refusal("serve", "--flight-addr", shared_node.url.removeprefix("grpc://"))


def test_a_made_password_is_private_and_outlives_a_later_given_one(program):
    with Node(program.having(QUIRE_ROOT_PASSWORD=None)) as node:
        saved = node.start().data / "root.password"
        password = saved.read_text().strip()
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600
        assert password not in node.log.read_text()
    with Node(program) as node:
        assert "[28P01]" in node.start().quire.refusal("sql", "-c", "SELECT 1")
        node.quire.having(QUIRE_PASSWORD=password)("sql", "-c", "SELECT 1")


def test_a_given_password_is_saved_nowhere(node):
    password = node.program.environment["QUIRE_ROOT_PASSWORD"].encode()
    node.stop()
    assert [path for path in node.data.rglob("*") if path.is_file() and password in path.read_bytes()] == []
