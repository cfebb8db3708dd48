"""A seeded directed graph with the skewed degrees of a social network.

Both ends of an edge are drawn by a weight for each node (the Chung-Lu model), so that degrees follow a power law with
the exponent 2.5, ten edges to a node. One edge in a thousand joins outlying nodes instead, which make small components.
Self-loops and parallel edges stay. Neither the nodes' numbers nor the edges' order says anything about the shape.
"""

import numpy as np

from driver.corpora import Rows

EDGES_A_NODE = 10
EXPONENT = 2.5
FIRST_RANK = 10
"""Holds the largest of a million nodes to about 7,000 edges each way."""
EDGES_AN_OUTLYING_EDGE = 1000


def edges(count: int) -> Rows:
    """A row of `src` and `dst` for each edge. Nodes are numbered from 0, and each has an edge."""
    chance, nodes, outlying = np.random.default_rng(1), count // EDGES_A_NODE, count // EDGES_AN_OUTLYING_EDGE
    weights = (FIRST_RANK + np.arange(nodes)) ** (-1 / (EXPONENT - 1))
    core = chance.choice(nodes, (count - outlying, 2), p=weights / weights.sum())
    ends = np.concatenate([core, nodes + chance.integers(2 * outlying, size=(outlying, 2))])
    used, numbered = np.unique(ends, return_inverse=True)
    return chance.permutation(len(used))[numbered][chance.permutation(count)]
