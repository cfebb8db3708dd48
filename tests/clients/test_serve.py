"""A node's start, health and end."""

import base64
import signal
import socket
import stat
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import grpc
import pytest

from client import Client
from cluster import Cluster, address
from program import PASSWORD, PATIENCE_SECONDS, Node, wait_for

HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
# The last is a frame of headers that announces nine bytes, and has one.
UNFINISHED = [b"", b"GET /healthz HTTP/1.1\r\nHo", HTTP2[:9], HTTP2, HTTP2 + b"\0\0\x09\1\4\0\0\0\1\x83"]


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


def opened(stack, url, start):
    raw = stack.enter_context(socket.create_connection(url.split("//")[-1].split(":"), PATIENCE_SECONDS))
    raw.sendall(start)
    return raw


def without_a_request(node, stack):
    """Sockets on the HTTP port and the Flight port."""
    return [opened(stack, url, start) for url in [node.http, node.url] for start in UNFINISHED]


def call(path, stream=1, ends=True, **more):
    """The frame of headers of an HTTP/2 POST."""
    headers = {":method": "POST", ":scheme": "http", ":authority": "quire", ":path": path} | more
    block = b"".join(b"\0%c%s%c%s" % (len(k), k.encode(), len(v), v.encode()) for k, v in headers.items())
    return len(block).to_bytes(3) + bytes([1, 4 + ends]) + stream.to_bytes(4) + block


def is_answered(raw, stream):
    """Reads up to that stream's headers, or else to the socket's end."""
    with suppress(ConnectionResetError):
        while len(head := raw.recv(9, socket.MSG_WAITALL)) == 9:
            for _ in range(int.from_bytes(head[:3])):
                raw.recv(1)
            if head[3] == 1 and int.from_bytes(head[5:]) == stream:
                return True
    return False


def test_an_idle_socket_is_closed_unless_it_has_logged_in_or_watches_health(program):
    def basic(password):
        return "Basic " + base64.b64encode(f"root:{password}".encode()).decode()

    with Cluster(program) as stack:
        [node] = stack.start()
        channel = stack.enter_context(grpc.insecure_channel(node.url.removeprefix("grpc://")))
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(health)
        doors = [(node.http, "/v1/sql"), (node.url, "/arrow.flight.protocol.FlightService/ListActions")]
        known = [opened(stack, url, HTTP2 + call(path, authorization=basic(PASSWORD))) for url, path in doors]
        assert all(is_answered(raw, 1) for raw in known)
        strangers = [
            *(opened(stack, url, HTTP2 + call(path, authorization=basic("wrong"))) for url, path in doors),
            opened(stack, node.http, HTTP2 + call("/healthz")),
            opened(stack, node.name, HTTP2 + call("/quire.Node/Pins")),
        ]
        assert all(is_answered(raw, 1) for raw in strangers)
        strangers.append(opened(stack, node.url, HTTP2 + call("/grpc.health.v1.Health/Watch", ends=False)))
        for raw in strangers + without_a_request(node, stack):
            with suppress(ConnectionResetError):
                while raw.recv(1024):
                    pass
        assert health.is_active()
        for raw in known:
            raw.sendall(call("/other", stream=3))
            assert is_answered(raw, 3)


def test_a_socket_with_no_request_does_not_hold_up_the_stop(node):
    with ExitStack() as stack:
        *_, last = without_a_request(node, stack)
        assert last.recv(1), "the server's settings"
        assert node.stop() == 0
    assert "still under way" not in node.log.read_text()


def test_a_coordinator_with_no_quorum_shows_raft(program):
    http = address()

    def shown():
        with suppress(ConnectionError), closing(HTTPConnection(http)) as probe:
            probe.request("GET", "/metrics")
            lines = probe.getresponse().read().decode().splitlines()
            return "quire_raft_has_leader 0" in lines and lines

    with Cluster(program, coordinators=3) as cluster:
        cluster.node("coordinator", name=cluster.coordinators[0], QUIRE_HTTP_ADDR=http).launch()
        assert {"quire_ready 0", "quire_raft_leader 0"} <= set(wait_for(shown, "Raft's metrics"))
