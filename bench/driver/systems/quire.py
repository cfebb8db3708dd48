"""A fresh Quire node, driven through the commands that a user has."""

import os
import re
import secrets
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from driver import process
from driver.errors import BenchError
from driver.measure import timed
from driver.setup import Setup
from driver.systems.client import Client
from driver.systems.postgresql import PostgreSQL
from driver.tpch.schema import Table


@dataclass(frozen=True)
class Quire:
    server: process.Server
    client: Client
    wire: PostgreSQL
    data: Path
    name: str
    """Its peer address."""
    http: str
    start_seconds: float

    def sql(self, text: str) -> str:
        """The result as CSV."""
        return self.call("sql", "--format", "csv", "-c", text)

    def number(self, query: str) -> int:
        return int(self.sql(query).split()[-1])

    def count(self, table: str) -> int:
        return self.number(f"SELECT count(*) FROM {table}")

    def object_count(self, folder: str) -> int:
        return sum(len(files) for _, _, files in os.walk(self.data / "objects" / folder))

    def stop_for_object_bytes(self) -> int:
        """Stops the node, which then logs how much it has put in the object store."""
        logged = re.search(r"\bobject_bytes=(\d+)", self.server.stop())
        if not logged:
            raise BenchError("Quire's log lacks `object_bytes=N` after SIGTERM")
        return int(logged[1])

    def load(self, table: Table, csv: Path) -> float:
        """The seconds until the load is acknowledged, and so durable."""
        self.sql(table.create())
        return timed(lambda: self.call("load", str(csv), "--into", table.name))[0]

    def load_rows(self, table: str, rows: pa.Table) -> None:
        with self.client.setup.folder("rows") as folder:
            pyarrow.parquet.write_table(rows, folder / "rows.parquet")
            self.call("load", str(folder / "rows.parquet"), "--into", table)

    def copy(self, table: Table, csv: Path) -> float:
        """As `load`, by `psql`."""
        self.sql(table.create())
        with csv.open("rb") as rows:
            return timed(lambda: self.wire.alone(table.copy(), stdin=rows))[0]

    def stop_for_commits_per_fsync(self) -> float:
        """Stops the node, which then logs each branch's totals. The busiest branch is the one under test."""
        totals = re.findall(r"\bcommits=(\d+) fsyncs=(\d+)", self.server.stop())
        commits, fsyncs = max(((int(commits), int(fsyncs)) for commits, fsyncs in totals), default=(0, 0))
        if fsyncs == 0:
            raise BenchError("Quire's log reports no fsync: expected `commits=N fsyncs=M` after SIGTERM")
        return commits / fsyncs

    def call(self, command: str, *arguments: str) -> str:
        return process.output(
            [self.client.setup.quire, command, "--url", self.client.url, *arguments],
            {"QUIRE_PASSWORD": self.client.password},
        )


@contextmanager
def start(
    setup: Setup,
    memory_limit_bytes: int | None = None,
    variables: Mapping[str, str] | None = None,
    core: int | None = None,
    data: Path | None = None,
) -> Iterator[Quire]:
    ports = dict(zip(("flight", "http", "pg", "peer"), process.free_ports(4), strict=True))
    own = {f"QUIRE_{door.upper()}_ADDR": f"127.0.0.1:{port}" for door, port in ports.items()}
    own |= {"QUIRE_ROOT_PASSWORD": secrets.token_hex(16), **(variables or {})}
    password = own["QUIRE_ROOT_PASSWORD"]
    with setup.folder("quire") as folder:
        data, began = data or folder / "data", time.perf_counter()
        pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
        command: list[str | Path] = [*pinned, setup.quire, "serve", "--data", data]
        if memory_limit_bytes is not None:
            command += ["--memory-limit", f"{memory_limit_bytes // 2**20}MiB"]
        with process.serve(command, folder / "log", signal.SIGTERM, own) as server:
            server.wait_until(lambda: _ready(ports["http"]))
            flight = Client(setup, f"grpc://127.0.0.1:{ports['flight']}", "root", password)
            wire = Client(setup, f"postgresql://127.0.0.1:{ports['pg']}/default", "root", password)
            yield Quire(
                server,
                flight,
                PostgreSQL(setup.cache / "postgresql/bin", wire),
                data,
                own["QUIRE_PEER_ADDR"],
                f"http://127.0.0.1:{ports['http']}",
                time.perf_counter() - began,
            )


def _ready(port: int) -> bool:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
