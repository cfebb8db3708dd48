"""A fresh PostgreSQL cluster, tuned for speed in every way that keeps a commit durable."""

import io
import os
import pwd
import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from driver import process
from driver.errors import BenchError
from driver.measure import timed
from driver.setup import Setup
from driver.systems.client import Client
from driver.tpch.schema import Table

SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "1GB",
    "maintenance_work_mem": "1GB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "30min",
    # A table made and filled in one transaction then skips the WAL, and is fsynced at commit.
    "wal_level": "minimal",
    "max_wal_senders": "0",
}


@dataclass(frozen=True)
class PostgreSQL:
    """A server on the Postgres wire, driven by PostgreSQL's own programs."""

    programs: Path
    client: Client

    def sql(self, *statements: str, **popen: Any) -> str:
        """Runs the statements in one transaction, and returns the result as CSV."""
        flags = ["--no-psqlrc", "--no-password", "--quiet", "--csv", "--single-transaction", "--set=ON_ERROR_STOP=1"]
        commands = [f"--command={statement}" for statement in statements]
        return self._call("psql", *flags, *commands, **popen)

    def alone(self, statement: str, **popen: Any) -> None:
        """Runs it outside any transaction."""
        self._call("psql", "--no-psqlrc", "--no-password", f"--command={statement}", **popen)

    def pgbench(self, script: str, clients: int, seconds: int, **variables: object) -> tuple[int, float]:
        """How many times the script ran, with prepared statements, and how many times a second."""
        flags = ["--no-vacuum", "--protocol=prepared", "--file=-", f"--client={clients}", f"--time={seconds}"]
        flags += [f"--define={name}={value}" for name, value in variables.items()]
        told = self._call("pgbench", *flags, input=script)
        counted = re.search(r"actually processed: (\d+)\nnumber of failed transactions: 0 .*tps = ([\d.]+)", told, re.S)
        if not counted:
            raise BenchError(f"pgbench did not finish every transaction: {told}")
        return int(counted[1]), float(counted[2])

    def _call(self, program: str, *arguments: str, **popen: Any) -> str:
        login = {"PGUSER": self.client.user, "PGPASSWORD": self.client.password}
        return process.output([self.programs / program, *arguments, self.client.url], login, **popen)

    def number(self, query: str) -> int:
        return int(self.sql(query).split()[-1])

    def count(self, table: str) -> int:
        return self.number(f"SELECT count(*) FROM {table}")

    def answer(self, sql: str, schema: pa.Schema) -> pa.Table:
        options = pyarrow.csv.ConvertOptions(column_types=schema)
        return pyarrow.csv.read_csv(io.BytesIO(self.sql(sql).encode()), convert_options=options)

    def load(self, table: Table, csv: Path, key_first: bool) -> float:
        """The seconds until rows and key are committed. A client sends the file, as `quire load` does."""
        statements = [table.create(key_first), table.copy()]
        if not key_first:
            statements.append(table.add_key())
        with csv.open("rb") as rows:
            return timed(lambda: self.sql(*statements, stdin=rows))[0]

    def ready(self) -> bool:
        try:
            self.sql("SELECT 1")
        except BenchError:
            return False
        return True


def version(setup: Setup) -> str:
    return process.output([setup.cache / "postgresql/bin/postgres", "--version"]).split()[-1]


def pgvector_version(setup: Setup) -> str:
    control = (setup.cache / "postgresql/share/extension/vector.control").read_text()
    return control.partition("default_version = '")[2].partition("'")[0]


@contextmanager
def start(setup: Setup) -> Iterator[PostgreSQL]:
    (port,) = process.free_ports(1)
    password = secrets.token_hex(16)
    with setup.folder("postgresql") as folder:
        data, password_file = folder / "data", folder / "password"
        password_file.write_text(password)
        programs, account = _programs_and_account(setup, [folder, password_file])
        flags = ["--username=bench", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        process.output([programs / "initdb", *flags, f"--pwfile={password_file}", data], cwd=folder, **account)
        settings = [f"--{name}={value}" for name, value in SETTINGS.items()]
        command: process.Command = [programs / "postgres", "-D", data, "-p", str(port), *settings]
        # SIGINT is the fast shutdown, which does not wait for clients.
        with process.serve(command, folder / "log", signal.SIGINT, {}, cwd=folder, **account) as server:
            database = PostgreSQL(programs, Client(setup, f"postgresql://127.0.0.1:{port}/postgres", "bench", password))
            server.wait_until(database.ready)
            yield database


def _programs_and_account(setup: Setup, owned: list[Path]) -> tuple[Path, dict[str, Any]]:
    """PostgreSQL refuses to run as root, so `nobody` runs it then.

    Root's cache is closed to others, and the programs know their own path, so they are installed again in scratch.
    """
    if os.geteuid() != 0:
        return setup.cache / "postgresql/bin", {}
    nobody = pwd.getpwnam("nobody")
    prefix = setup.scratch / "postgresql"
    if not prefix.exists():
        package = ["--override-channels", "--channel", "conda-forge", f"postgresql={version(setup)}"]
        package.append(f"pgvector={pgvector_version(setup)}")
        process.output(["micromamba", "create", "--yes", "--prefix", prefix, *package], umask=0o022)
        setup.scratch.chmod(0o711)
    for path in owned:
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return prefix / "bin", {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
