"""DuckDB in this process, on a database file, with its default memory and threads. It gives the reference answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from driver.measure import timed
from driver.setup import Setup
from driver.tpch.schema import Table


@dataclass(frozen=True)
class DuckDB:
    connection: duckdb.DuckDBPyConnection

    def load(self, table: Table, csv: Path, key_first: bool) -> float:
        """The seconds until rows and key are committed."""
        statements = [table.create(key_first), f"INSERT INTO {table.name} {_select(table, csv)}"]
        if not key_first:
            statements.append(table.add_key())
        return timed(lambda: self.connection.execute(";".join(statements)))[0]

    def view(self, table: Table, csv: Path) -> None:
        """Lets queries read the file itself under the table's name."""
        self.connection.execute(f"CREATE VIEW {table.name} AS {_select(table, csv)}")

    def query(self, sql: str) -> tuple[float, pa.Table]:
        return timed(lambda: self.connection.sql(sql).to_arrow_table())


@contextmanager
def start(setup: Setup) -> Iterator[DuckDB]:
    with setup.folder("duckdb") as folder, duckdb.connect(folder / "bench.duckdb") as connection:
        connection.execute("SET enable_progress_bar = false")
        yield DuckDB(connection)


def _select(table: Table, csv: Path) -> str:
    path = str(csv).replace("'", "''")
    return f"SELECT * FROM read_csv('{path}', header = true, auto_detect = false, columns = {table.columns})"
