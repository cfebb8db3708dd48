"""Compares answers row by row, in order. Names and widths of columns may differ."""

import math
from decimal import Decimal

import pyarrow as pa

from driver.errors import BenchError

# DuckDB divides and averages in floats. The others answer with a decimal, cut to as few as six places.
ABSOLUTE_TOLERANCE = 2e-6
RELATIVE_TOLERANCE = 1e-9


def check(what: str, actual: pa.Table, expected: pa.Table) -> None:
    if actual.shape != expected.shape:
        raise BenchError(f"{what}: wrong answer: (rows, columns) is {actual.shape}, expected {expected.shape}")
    for name, got, wanted in zip(expected.column_names, actual.columns, expected.columns, strict=True):
        for row, (value, reference) in enumerate(zip(got.to_pylist(), wanted.to_pylist(), strict=True), start=1):
            if not _same(value, reference):
                raise BenchError(f"{what}: wrong answer: {name} of row {row} is {value!r}, expected {reference!r}")


def _same(value: object, reference: object) -> bool:
    """Exact, unless the reference itself is a float."""
    if isinstance(reference, float) and isinstance(value, int | float | Decimal):
        return math.isclose(value, reference, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
    return value == reference
