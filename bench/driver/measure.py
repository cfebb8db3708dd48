"""Timing. Systems take turns, so that a slow spell of the machine falls on all of them."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """The wall-clock seconds that `work` took, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def settle() -> None:
    """Writes out what earlier work left dirty, so that the next system's fsync does not pay for it."""
    os.sync()


def alternate(runs: int, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Each contender's results from `runs` rounds."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            results[name].append(contender())
    return results
