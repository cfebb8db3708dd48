"""Graphs, warm: reach and shortest paths beside recursive queries in PostgreSQL, and whole-graph work beside igraph.

The graph is that of `driver.network`. One client runs the same searches on both servers over the Postgres wire, between
nodes drawn evenly, and the figure is the mean of a search. A reach is summed up in the server. PostgreSQL gets the
faster of two spellings of it, and gives only a path's length, where Quire gives its nodes.

igraph runs in the driver's process, on a graph that it has built already, and its PageRank (PRPACK) stops at 1e-10.
Quire's times for PageRank and components include sending a row for each node. Every answer is compared with igraph's.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from statistics import median

import igraph
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from driver import network
from driver.corpora import Rows
from driver.errors import BenchError
from driver.measure import alternate, settle, timed
from driver.report import Report
from driver.setup import Setup
from driver.systems import postgresql, quire, recursive
from driver.systems.client import Client

EDGES_AT_SCALE_1 = 10_000_000
SEARCHES = 50
CHECKSUM = "SELECT sum((node + 1) * (hops + 1))::bigint FROM {}"
REACH = CHECKSUM.format("graph::reach('links', $1, 3)")
PATH = "SELECT node FROM graph::path('links', $1, $2) ORDER BY step"
RANK_ERROR = 1e-6
"""Over all nodes together, since one rank of a million is itself about this size."""


class Searches:
    """Pairs of nodes, and what igraph says of each. A method gives the mean seconds of a search, which it checks."""

    def __init__(self, graph: igraph.Graph, edges: Rows) -> None:
        chance = np.random.default_rng(2)
        starts, goals = (chance.choice(np.unique(ends), SEARCHES) for ends in edges.T)
        self._graph, self._pairs = graph, pa.record_batch({"0": starts, "1": goals})
        self._ends = list(zip(starts.tolist(), goals.tolist(), strict=True))
        self._checksums: list[list[int]] = []
        self._distances: list[list[int]] = []
        for start, goal in self._ends:
            hops = np.array(graph.distances(start)[0])
            near = np.flatnonzero(hops <= 3)
            self._checksums.append([int((near + 1) @ (hops[near].astype(np.int64) + 1))])
            self._distances.append([int(hops[goal])] if np.isfinite(hops[goal]) else [])

    def reach(self, client: Client, statement: str) -> float:
        return self._run(client, statement, ["0"], lambda row, answer: answer == self._checksums[row])

    def distance(self, client: Client) -> float:
        return self._run(client, recursive.DISTANCE, ["0", "1"], lambda row, answer: answer == self._distances[row])

    def path(self, client: Client) -> float:
        return self._run(client, PATH, ["0", "1"], self._is_shortest)

    def _is_shortest(self, row: int, nodes: list[int]) -> bool:
        if not nodes:
            return not self._distances[row]
        is_joined = all(self._graph.are_adjacent(*step) for step in pairwise(nodes))
        return is_joined and (nodes[0], nodes[-1]) == self._ends[row] and [len(nodes) - 1] == self._distances[row]

    def _run(
        self, client: Client, statement: str, given: list[str], is_right: Callable[[int, list[int]], bool]
    ) -> float:
        result = client.once_each(statement, self._pairs.select(given))
        found = dict(result.answers)
        for row, ends in enumerate(self._ends):
            if not is_right(row, found[row]):
                raise BenchError(f"wrong answer for the nodes {ends}: {found[row]}, from {statement}")
        return 1 / result.per_second


def run(setup: Setup, report: Report) -> None:
    edges = network.edges(int(EDGES_AT_SCALE_1 * setup.scale))
    graph, links = igraph.Graph(edges=edges, directed=True), pa.table({"src": edges[:, 0], "dst": edges[:, 1]})
    size = f"{graph.ecount():,} edges"
    report.notes.append(f"The graph has {size} among {graph.vcount():,} nodes.")
    with quire.start(setup) as node:
        node.sql("CREATE TABLE nodes (id int PRIMARY KEY); DEFINE EDGE links FROM nodes TO nodes")
        node.load_rows("nodes", pa.table({"id": np.arange(graph.vcount())}))
        node.load_rows("links", links)
        node.sql("FLUSH; WAIT FOR INDEXER")
        with postgresql.start(setup) as peer:
            ours, theirs = node.wire.client.with_settings({"result_cache": "off"}), recursive.load(setup, peer, links)
            settle()
            _search(setup, report, size, Searches(graph, edges), ours, theirs)
        _whole_graph(setup, report, size, graph, node.client)


def _warm(setup: Setup, contenders: Mapping[str, Callable[[], float]]) -> list[float]:
    """Each one's median, after a round that does not count."""
    return [median(times[1:]) for times in alternate(1 + setup.runs, contenders).values()]


def _search(setup: Setup, report: Report, size: str, searches: Searches, ours: Client, theirs: Client) -> None:
    ways = {name: partial(searches.reach, theirs, CHECKSUM.format(way)) for name, way in recursive.REACHED.items()}
    seconds, *others = _warm(setup, {"Quire": partial(searches.reach, ours, REACH), **ways})
    peer_seconds, best = min(zip(others, ways, strict=True))
    report.notes.append(f"PostgreSQL's reach was fastest with {best}.")
    report.time(f"three-hop reach in {size}", seconds, "PostgreSQL", peer_seconds, at_most=0.1)
    turns = {"Quire": partial(searches.path, ours), "PostgreSQL": partial(searches.distance, theirs)}
    seconds, peer_seconds = _warm(setup, turns)
    report.time(f"shortest path in {size}", seconds, "PostgreSQL, from both ends", peer_seconds, at_most=0.1)


def _whole_graph(setup: Setup, report: Report, size: str, graph: igraph.Graph, client: Client) -> None:
    def compare(work: str, query: str, peer: Callable[[], ArrayLike], agree: Callable[..., bool]) -> None:
        expected = np.array(peer())

        def ours() -> float:
            seconds, answer = client.query(query)
            nodes, values = (column.to_numpy() for column in answer.sort_by("node").columns)
            if not (np.array_equal(nodes, np.arange(graph.vcount())) and agree(values, expected)):
                raise BenchError(f"{work}: Quire's answer is not igraph's")
            return seconds

        seconds, peer_seconds = _warm(setup, {"Quire": ours, "igraph": lambda: timed(peer)[0]})
        report.time(f"{work} of {size}", seconds, "igraph", peer_seconds, at_most=1)

    compare("PageRank", "SELECT node, rank FROM graph::pagerank('links')", graph.pagerank, _same_ranks)
    # The base class gives the bare labels, without wrapping them in Python.
    labels = partial(igraph.GraphBase.connected_components, graph, "weak")
    compare("weak components", "SELECT node, component FROM graph::components('links')", labels, _same_parts)


def _same_ranks(ours: ArrayLike, theirs: ArrayLike) -> bool:
    return bool(np.abs(np.subtract(ours, theirs)).sum() <= RANK_ERROR)


def _same_parts(ours: Rows, theirs: Rows) -> bool:
    """Whatever their labels."""
    return len(np.unique(ours)) == len(np.unique(theirs)) == np.unique([ours, theirs], axis=1).shape[1]
