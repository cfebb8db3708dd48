"""Generates the data. The cache holds only whole files, so an interrupted run leaves nothing to mislead the next."""

import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from driver import process
from driver.setup import Setup
from driver.tpch.schema import Table

Format = Literal["csv", "parquet"]


def generate(table: Table, kind: Format, scale: float, folder: Path) -> Path:
    generator = Path(sys.executable).with_name("tpchgen-cli")
    process.output([generator, kind, f"--scale-factor={scale:g}", f"--tables={table.name}", "--output-dir", folder])
    return folder / f"{table.name}.{kind}"


def cached(setup: Setup, table: Table, kind: Format) -> Path:
    folder = setup.cache / "data" / f"tpchgen-{version('tpchgen-cli')}-sf{setup.scale:g}"
    path = folder / f"{table.name}.{kind}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            generate(table, kind, setup.scale, Path(partial)).rename(path)
    return path
