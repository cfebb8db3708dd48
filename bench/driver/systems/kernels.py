"""Quire's search kernels, in a process of their own."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from driver import process
from driver.corpora import Rows
from driver.setup import Setup


def call(setup: Setup, *arguments: object) -> Any:
    return json.loads(process.output([setup.kernels, *map(str, arguments)]))


def rows_file(folder: Path, rows: Rows) -> Path:
    rows.astype(np.uint32).tofile(path := folder / "allowed")
    return path
