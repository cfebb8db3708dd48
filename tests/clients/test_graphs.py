"""Graph work within the memory limit and the time-out. Its results are checked in `tests/graphs.rs`."""

from client import Client, refused
from program import Node

RING = [
    "DEFINE TABLE n (id int PRIMARY KEY)",
    "DEFINE EDGE e FROM n TO n",
    "INSERT INTO n SELECT value FROM range(1000)",
    "INSERT INTO e SELECT value, (value + 1) % 1000 FROM range(1000)",
]


def test_a_graph_that_does_not_fit_is_refused_and_the_node_goes_on(program):
    with Node(program, "--memory-limit=64MiB") as node, Client(node.start().url) as db:
        db.run(*RING)
        assert db.value("SELECT count(*) FROM graph::pagerank('e')") == 1000
        db.run("INSERT INTO e SELECT value % 1000, 0 FROM range(600000)")
        with refused("53200"):
            db.run("SELECT count(*) FROM graph::pagerank('e')")
        assert db.value("SELECT count(*) FROM e") == 601_000


def test_a_time_out_ends_graph_work(db):
    db.run(*RING, "INSERT INTO e SELECT value % 1000, value % 999 FROM range(600000)", "SET statement_timeout = '5ms'")
    with refused("57014"):
        db.run("SELECT count(*) FROM graph::pagerank('e')")
