"""Plain DataFusion in this process, on Parquet files: Quire's engine without Quire's storage, rules or wire."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
from datafusion import SessionConfig, SessionContext

from driver.measure import timed


class DataFusion:
    def __init__(self, files: Mapping[str, Path]) -> None:
        # As floats, 0.06 + 0.01 falls short of 0.07, and Q6 loses rows.
        config = SessionConfig().set("datafusion.sql_parser.parse_float_as_decimal", "true")
        self._context = SessionContext(config)
        for name, path in files.items():
            self._context.register_parquet(name, str(path))

    def query(self, sql: str) -> tuple[float, pa.Table]:
        return timed(lambda: self._context.sql(sql).to_arrow_table())
