"""Nodes that form a cluster over a shared folder."""

import ipaddress
import itertools
import os
from contextlib import ExitStack

from program import Node, Program

# This run's own loopback address, so that a node finds its port free when it restarts.
HOST = str(ipaddress.ip_address("127.128.0.0") + os.getpid())
PORTS = itertools.count(20_000)


def address():
    return f"{HOST}:{next(PORTS)}"


class Cluster(ExitStack):
    def __init__(self, program, name="one", coordinators=1, **variables):
        super().__init__()
        self.program, self.folder, self.numbers = program, program.folder / name, itertools.count()
        self.coordinators = [address() for _ in range(coordinators)]
        self.variables = {
            "QUIRE_OBJECT_STORE": (self.folder / "store").as_uri(),
            "QUIRE_COORDINATORS": ",".join(self.coordinators),
            "QUIRE_CLUSTER_SECRET": "a shared secret",
            "QUIRE_LEASE": "2s",
        } | variables

    def node(self, roles="coordinator,writer,reader,indexer", name=None, **variables):
        """One that is not started yet."""
        folder, name = self.folder / str(next(self.numbers)), name or address()
        folder.mkdir(parents=True)
        own = {"QUIRE_ROLES": roles, "QUIRE_PEER_ADDR": name} | variables
        node = self.enter_context(Node(Program(self.program.binary, folder, **self.variables | own)))
        node.name = name
        return node

    def start(self, *roles, **variables):
        """The listed coordinators, which by default have every role."""
        nodes = [self.node(*roles, name=name, **variables).launch() for name in self.coordinators]
        return [node.wait_ready() for node in nodes]
