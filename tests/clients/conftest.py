"""Most tests share one node and get a database of their own. Those that stop or damage a node take `node`."""

import itertools
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("client", "doors", "program")

from client import Client  # noqa: E402
from doors import Doors  # noqa: E402
from program import Node, Program  # noqa: E402

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ.get("QUIRE_BIN", ""))
    if not path.is_file():
        pytest.fail("QUIRE_BIN must name a built quire; tests/run builds one and sets it", pytrace=False)
    return path.resolve()


@pytest.fixture(scope="session")
def minio():
    return os.environ.get("MINIO_BIN") or pytest.skip("MINIO_BIN names no MinIO server; see deploy/minio")


@pytest.fixture
def program(binary, tmp_path):
    """The command, in an empty folder and pointed at no node."""
    return Program(binary, tmp_path)


@pytest.fixture
def node(program):
    with Node(program) as own:
        yield own.start()


@pytest.fixture(scope="session")
def shared_node(binary, tmp_path_factory):
    with Node(Program(binary, tmp_path_factory.mktemp("node")), "--memory-limit=2GiB") as shared:
        yield shared.start()


@pytest.fixture(scope="session")
def root(shared_node):
    with Client(shared_node.url) as client:
        yield client


@pytest.fixture
def database(root):
    name = f"test_{next(NUMBERS)}"
    root.run(f"DEFINE DATABASE {name}")
    return name


@pytest.fixture
def connect(shared_node, database):
    """Opens connections to the test's database."""
    with ExitStack() as clients:
        yield lambda **how: clients.enter_context(Client(shared_node.url, database, **how))


@pytest.fixture
def db(connect):
    return connect()


@pytest.fixture
def quire(program, shared_node, database):
    """The command, pointed at the test's database."""
    return program.having(QUIRE_URL=shared_node.url, QUIRE_DATABASE=database)


@pytest.fixture
def doors(shared_node, database):
    return Doors(shared_node, database)


@pytest.fixture
def pg(doors):
    """psycopg, with autocommit."""
    with doors.postgres() as connection:
        yield connection
