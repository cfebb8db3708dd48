"""Calls `quire-bench-client`, which times requests itself, so that Python is in no rate or latency."""

import json
from dataclasses import dataclass

import pyarrow as pa

from driver import process
from driver.setup import Setup


@dataclass(frozen=True)
class Inserts:
    count: int
    seconds: float
    p99_ms: float

    @property
    def per_second(self) -> float:
        return self.count / self.seconds


@dataclass(frozen=True)
class Client:
    setup: Setup
    url: str
    password: str

    def inserts(self, clients: int, seconds: int) -> Inserts:
        """Fills the empty table `events`, one row for each commit."""
        result = json.loads(self._call("inserts", "--clients", str(clients), "--seconds", str(seconds)))
        return Inserts(result["count"], result["seconds"], result["p99_ms"])

    def query(self, sql: str) -> tuple[float, pa.Table]:
        """The seconds and the answer of one run of a prepared statement, with the result cache off."""
        with self.setup.folder("query") as folder:
            statement, answer = folder / "query.sql", folder / "answer.arrow"
            statement.write_text(sql)
            result = json.loads(self._call("query", "--file", str(statement), "--runs", "1", "--out", str(answer)))
            return result["seconds"][0], pa.ipc.open_stream(answer.read_bytes()).read_all()

    def _call(self, command: str, *arguments: str) -> str:
        return process.output(
            [self.setup.client, command, "--url", self.url, *arguments], {"QUIRE_PASSWORD": self.password}
        )
