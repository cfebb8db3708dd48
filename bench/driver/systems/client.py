"""Calls `quire-bench-client`, which times requests itself, so that Python is in no rate or latency."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

import pyarrow as pa

from driver import process
from driver.errors import BenchError
from driver.setup import Setup


@dataclass(frozen=True)
class Repeats:
    calls: int
    count: int
    """Rows changed or returned."""
    key_sum: int
    value_sum: int
    """Of the first column of every answer."""
    answers: list[tuple[int, list[int]]]
    """For rows of parameters: each row's number, and the first column of its answer."""
    seconds: float
    p50: float
    p99: float

    @property
    def per_second(self) -> float:
        return self.calls / self.seconds

    def answering(self, rows: int, value_sum: int) -> "Repeats":
        """Refuses a run whose answers add up to anything else."""
        if (self.count, self.value_sum) != (rows, value_sum):
            raise BenchError(f"expected {rows} rows that sum to {value_sum}, and got {self}")
        return self


@dataclass(frozen=True)
class Client:
    setup: Setup
    url: str
    user: str
    password: str

    def with_settings(self, settings: Mapping[str, object]) -> "Client":
        """For the Postgres wire."""
        options = " ".join(f"-c {name}={value}" for name, value in settings.items())
        return replace(self, url=f"{self.url}?options={quote(options)}")

    def repeat(
        self, statement: str, seconds: float, clients: int = 1, keys: int | None = None, among: Sequence[int] = ()
    ) -> Repeats:
        """`$1` is a key below `keys`, one of `among`, or else a new one, and `$2` is a text of 100 bytes."""
        flags = ["--statement", statement, "--clients", str(clients), "--seconds", str(seconds)]
        flags += ["--among", ",".join(map(str, among))] if among else []
        return Repeats(**json.loads(self._call("repeat", *flags, *([] if keys is None else ["--keys", str(keys)]))))

    def repeat_with(self, statement: str, seconds: float, parameters: pa.RecordBatch, *more: str) -> Repeats:
        """Each call takes one row of the parameters."""
        with self.setup.folder("parameters") as folder:
            with pa.ipc.new_stream(folder / "rows", parameters.schema) as stream:
                stream.write(parameters)
            flags = [
                "--statement",
                statement,
                "--clients",
                "1",
                "--seconds",
                str(seconds),
                "--keys",
                str(len(parameters)),
            ]
            return Repeats(**json.loads(self._call("repeat", *flags, *more, "--parameters", str(folder / "rows"))))

    def once_each(self, statement: str, parameters: pa.RecordBatch, rate: float | None = None) -> Repeats:
        """One call for each row of the parameters, at `rate` a second or else without a pause."""
        pace = [] if rate is None else [f"--rate={rate}"]
        return self.repeat_with(statement, 0, parameters, f"--calls={len(parameters)}", *pace)

    def query(self, sql: str, *flags: str) -> tuple[float, pa.Table]:
        """The seconds and the answer of one run of a prepared statement, with the result cache off."""
        with self.setup.folder("query") as folder:
            statement, answer = folder / "query.sql", folder / "answer.arrow"
            statement.write_text(sql)
            result = json.loads(
                self._call("query", "--file", str(statement), "--runs", "1", "--out", str(answer), *flags)
            )
            return result["seconds"][0], pa.ipc.open_stream(answer.read_bytes()).read_all()

    def figures(self, command: str, *arguments: str, **flags: int) -> dict[str, float]:
        """What a command has measured."""
        named = [f"--{name}={value}" for name, value in flags.items()]
        measured: dict[str, float] = json.loads(self._call(command, *arguments, *named))
        return measured

    def _call(self, command: str, *arguments: str) -> str:
        return process.output(
            [self.setup.client, command, "--url", self.url, "--user", self.user, *arguments],
            {"QUIRE_PASSWORD": self.password},
        )
