"""Clusters of separate processes: who may join, who votes, and what a node does without the others."""

import http.server
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from certificates import issue
from client import Client, refused
from cluster import HOST, Cluster, address
from endpoint import Endpoint
from program import wait_for

FILL = "DEFINE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1); FLUSH; INSERT INTO t VALUES (2)"


def keys(node):
    return [row["k"] for row in node.quire.records("SELECT k FROM t ORDER BY k")]


def named(node, condition):
    return {row["node"] for row in node.quire.records(f"SELECT node FROM system.nodes WHERE {condition}")}


@pytest.fixture
def cluster(program):
    with Cluster(program) as own:
        yield own


@pytest.fixture
def steady(program):
    """A cluster in which a node that stalls for some seconds keeps its lease."""
    with Cluster(program, QUIRE_LEASE="20s") as own:
        yield own


def test_a_stranger_a_twin_and_a_wrong_store_are_refused_with_the_reason(program, cluster):
    [first] = cluster.start()
    reader = cluster.node("reader").start()
    with Cluster(program, "two") as other:
        other.start()
        foreign, other_store = other.node("reader").start(), other.variables["QUIRE_OBJECT_STORE"]
        assert foreign.stop() == 0
        for roles, variables, reason in [
            ("reader", {"QUIRE_CLUSTER_SECRET": "another"}, "another --cluster-secret"),
            ("reader", {"QUIRE_DATA": foreign.data}, "belongs to another cluster"),
            ("reader", {"QUIRE_ADVERTISE_ADDR": reader.name}, f"another live node is named {reader.name}"),
            ("writer", {"QUIRE_OBJECT_STORE": other_store}, "holds another cluster"),
            ("writer", {"QUIRE_OBJECT_STORE": (program.folder / "empty").as_uri()}, "holds no cluster"),
            ("coordinator,writer,reader,indexer", {"QUIRE_COORDINATORS": None}, "--recover takes it over"),
        ]:
            assert reason in cluster.node(roles, **variables).program.refusal("serve")
    reader.quire("sql", "-c", FILL)
    assert keys(first) == [1, 2] and named(first, "live") == {first.name, reader.name}


def test_derived_data_is_caught_up_by_the_next_indexer(cluster):
    cluster.start("coordinator")
    _, indexer, reader = (cluster.node(role).start() for role in ["writer", "indexer", "reader"])
    rows = "INSERT INTO t SELECT value, value % 3, 'to u' || value || '@example.com' FROM range({}, {})"
    with Endpoint() as endpoint, Client(reader.url) as db:
        db.run(
            f"DEFINE MODEL m FROM '{endpoint.url}' WITH (api_key = 'k')",
            "DEFINE TABLE t (k int PRIMARY KEY, g int, body string)",
            "DEFINE FIELD e ON t EMBED body USING m",
            "DEFINE EXTRACTOR x ON t FIELDS body DETECT email",
            "DEFINE MATERIALIZED VIEW v AS SELECT g, count(*) AS n FROM t GROUP BY g",
            rows.format(0, 300),
            "WAIT FOR INDEXER",
            rows.format(300, 900),
        )
        indexer.kill()
        db.run("DELETE FROM t WHERE k < 30")
        assert db.value("SELECT count(*) FROM t") == 870
        cluster.node("indexer").start()
        counts = "SELECT count(e), (SELECT count(*) FROM x), (SELECT sum(n) FROM v) FROM t"
        wait_for(lambda: db.rows(counts) == [(870, 870, 870)], "the new indexer to catch up")


def test_a_store_that_ignores_create_only_put_is_refused(program):
    class Careless(http.server.BaseHTTPRequestHandler):
        held = {}

        def answer(self, body=b""):
            self.send_response(200)
            for header in [("ETag", '"1"'), ("Last-Modified", self.date_time_string()), ("Content-Length", len(body))]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def do_PUT(self):
            self.held[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer()

        def do_GET(self):
            self.answer(self.held[self.path])

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(b"<DeleteResult><Deleted><Key>probe</Key></Deleted></DeleteResult>")

    with http.server.HTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mock = {"AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}"}
        mock |= {"AWS_ENDPOINT": mock["AWS_ENDPOINT_URL_S3"], "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        assert "ignores create-only PUT" in program.having(**mock).refusal("serve", "--object-store=s3://bucket")
        server.shutdown()


def test_voters_are_added_up_to_five_and_removed_and_a_minority_may_die(program):
    with Cluster(program, coordinators=3) as cluster:
        first = cluster.start("coordinator")
        node = cluster.node("writer,reader,indexer").start()
        node.quire("sql", "-c", FILL)
        later = [cluster.node("coordinator").start() for _ in range(2)]
        assert named(node, "raft_voter") == set(cluster.coordinators)
        for coordinator in later:
            node.quire("cluster", "add", coordinator.name)
        assert len(named(node, "raft_voter")) == 5
        assert "has the role coordinator" in node.quire.refusal("cluster", "add", node.name)
        assert "no node" in node.quire.refusal("cluster", "remove", address())
        assert "stop it first" in node.quire.refusal("cluster", "remove", node.name)
        for coordinator in first[:2]:
            coordinator.kill()
        wait_for(lambda: node.quire.run("sql", "-c", "DEFINE ROLE IF NOT EXISTS r").returncode == 0, "a leader")
        wait_for(lambda: len(named(node, "live")) == 4, "the leases to lapse")
        assert "no majority" in node.quire.refusal("cluster", "remove", later[0].name)
        for coordinator in first:
            node.quire("cluster", "remove", coordinator.name)
        first[2].stop()
        assert named(node, "raft_voter") == {coordinator.name for coordinator in later}
        node.quire("sql", "-c", "DEFINE ROLE s; INSERT INTO t VALUES (3)")
        assert keys(node) == [1, 2, 3]
        assert re.search(rf"main\W+{node.name}", node.quire("cluster", "status"))
        with Client(node.url) as db:
            db.run("DEFINE USER ada PASSWORD 'p'")
        with Client(node.url, user="ada", password="p") as ada, refused("42501"):
            ada.run(f"ALTER CLUSTER REMOVE '{later[0].name}'")


def test_the_bucket_alone_restores_a_cluster_and_the_old_one_is_fenced(program, cluster):
    [old] = cluster.start()
    old.quire("sql", "-c", f"{FILL}; DEFINE USER ada PASSWORD 'p'; GRANT SELECT ON t TO ada; DEFINE BRANCH b")
    with Cluster(program, "two", QUIRE_OBJECT_STORE=cluster.variables["QUIRE_OBJECT_STORE"]) as heirs:
        [new] = heirs.start(QUIRE_RECOVER="true")
        assert old.process.wait(60) == 1 and "--recover" in old.log.read_text()
        assert "--recover" in old.program.refusal("serve")
        new.quire("sql", "-c", "INSERT INTO t VALUES (3); VERIFY AUDIT")
        with Client(new.url, user="ada", password="p") as ada:
            assert ada.rows("SELECT k FROM t ORDER BY k") == [(1,), (2,), (3,)]
        assert len(new.quire.records("SELECT k FROM t", "--branch=b")) == 2
        new.kill()
        assert keys(new.start()) == [1, 2, 3]
        catalog = cluster.folder / "store/catalog"
        wait_for(
            lambda: {file.name.split("-")[0] for file in catalog.rglob("*-*")} == {"1"},
            "the old generation's definitions and states to go",
        )


def test_branches_are_spread_over_the_writers_and_sigterm_hands_them_over(program):
    # With so long a lease, only a hand-over can move a branch in time.
    with Cluster(program, QUIRE_LEASE="10m") as cluster:
        [node] = cluster.start("coordinator,reader,indexer")
        first = cluster.node("writer").start()
        node.quire("sql", "-c", f"{FILL}; DEFINE BRANCH a; DEFINE BRANCH b; DEFINE BRANCH c")
        second = cluster.node("writer").start()

        def writers():
            return sorted(row["writer"] for row in node.quire.records("SELECT writer FROM system.branches"))

        wait_for(lambda: writers() == 2 * [first.name] + 2 * [second.name], "an even spread")
        assert first.stop() == 0
        shutil.rmtree(first.data)
        assert writers() == 4 * [second.name] and keys(node) == [1, 2]


def test_a_warm_read_needs_neither_the_store_nor_a_coordinator(program):
    with Cluster(program, QUIRE_LEASE="1m") as cluster:
        [coordinator] = cluster.start("coordinator")
        _, reader = cluster.node("writer").start(), cluster.node("reader").start()
        reader.quire("sql", "-c", FILL)
        with Client(reader.url) as db:
            reads = [f"SELECT k FROM t WHERE k = {k}" for k in (1, 2)]
            assert [db.value(read) for read in reads] == [1, 2]
            coordinator.kill()
            (cluster.folder / "store").rename(cluster.folder / "away")
            assert [db.value(read) for read in reads] == [1, 2]
        assert not list(reader.data.rglob("*.parquet"))


def test_without_a_quorum_or_a_writer_work_is_refused_and_then_goes_on(cluster):
    [coordinator] = cluster.start("coordinator")
    writer, reader = cluster.node("writer,indexer").start(), cluster.node("reader").start()
    reader.quire("sql", "-c", FILL)
    for absent in (coordinator, writer):
        absent.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: "[57P03]" in reader.quire.run("sql", "-c", "SELECT * FROM t").stderr, "a refusal")
        assert "[57P03]" in reader.quire.refusal("sql", "-c", "INSERT INTO t VALUES (3)")
        absent.process.send_signal(signal.SIGCONT)
        wait_for(lambda: reader.quire.run("sql", "-c", "SELECT * FROM t").returncode == 0, "an answer")
        assert keys(reader) == [1, 2]


def test_peers_speak_tls_when_it_is_set(program):
    issue(program.folder, "node", "node", issue(program.folder, "ca", "the CA"), hosts=[HOST])
    files = {f"QUIRE_TLS_{flag}": program.folder / name for flag, name in [("CERT", "node.pem"), ("KEY", "node.key")]}
    with Cluster(program, QUIRE_TLS_CA=program.folder / "ca.pem", **files) as cluster:
        cluster.start("coordinator,writer,indexer")
        plain = cluster.node("reader", QUIRE_TLS_CA=None, **dict.fromkeys(files)).launch()
        reader = cluster.node("reader").start()
        reader.url = reader.url.replace("grpc", "grpc+tls")
        reader.quire("sql", "-c", FILL)
        wait_for(lambda: "cannot renew" in plain.log.read_text(), "the plain node to fail")
        assert keys(reader) == [1, 2] and plain.name not in named(reader, "true")


def test_a_table_that_one_reader_replaces_is_whole_and_current_on_another(steady):
    [first] = steady.start()
    second = steady.node("reader").start()
    acknowledged = [0]
    with Client(first.url) as writing, Client(second.url) as reading, ThreadPoolExecutor() as pool:

        def replace(n):
            writing.ingest("t", pa.table({"n": 3 * [n]}), "replace")

        def write():
            for n in range(1, 20):
                replace(n)
                acknowledged.append(n)
                writing.run("FLUSH")

        replace(0)
        written = pool.submit(write)
        while not written.done():
            least = acknowledged[-1]
            [(count, n)] = reading.rows("SELECT count(*), min(n) FROM t")
            assert count == 3 and n >= least
        written.result()


def test_a_unique_index_whose_outcome_is_unknown_lets_no_duplicate_in(cluster):
    [node] = cluster.start()
    node.quire("sql", "-c", "DEFINE TABLE t (n int); INSERT INTO t VALUES (1)")
    # The definition is then made, but cannot be stored, and so is given to no node.
    catalog = cluster.folder / "store/catalog"
    away = catalog.rename(catalog.with_name("away"))
    catalog.touch()
    assert "[40003]" in node.quire.refusal("sql", "-c", "DEFINE INDEX one ON t FIELDS n UNIQUE")
    node.quire.refusal("sql", "-c", "INSERT INTO t VALUES (1)")
    catalog.unlink()
    away.rename(catalog)
    wait_for(lambda: "[23505]" in node.quire.refusal("sql", "-c", "INSERT INTO t VALUES (1)"), "the index")
    assert node.quire.records("SELECT n FROM t") == [{"n": 1}]
