"""The load and a scan at ten times the rows, under the same memory limit: Quire beside itself."""

import shutil
from dataclasses import dataclass
from statistics import median

from driver import answers
from driver.errors import BenchError
from driver.measure import settle
from driver.report import Report
from driver.setup import Setup
from driver.systems import quire
from driver.tpch import data
from driver.tpch.schema import LINEITEM
from driver.workloads.load import MEMORY_LIMIT_BYTES, SUMMARY, Source, read_source

FACTOR = 10
# "About ten times" allows a fifth more.
RATIO_TARGET = 12
# Room for the large file, and as much again and a half for segments, cache and spills.
DISK_PER_CSV_BYTE = 2.5


@dataclass(frozen=True)
class Sample:
    load_seconds: float
    scan_seconds: float
    peak_bytes: int


def run(setup: Setup, report: Report) -> None:
    source = read_source(setup, data.cached(setup, LINEITEM, "csv"))
    needed_gib = source.csv.stat().st_size * FACTOR * DISK_PER_CSV_BYTE / 2**30
    free_gib = shutil.disk_usage(setup.scratch).free / 2**30
    if free_gib < needed_gib:
        raise BenchError(f"growth needs {needed_gib:.1f} GiB in {setup.scratch.parent}, which has {free_gib:.1f} GiB")

    # The large load takes minutes, so it runs once, in the middle of the small ones.
    small = [_sample(setup, source) for _ in range(setup.runs // 2)]
    with setup.folder("growth") as folder:
        large = _sample(setup, read_source(setup, data.generate(LINEITEM, "csv", setup.scale * FACTOR, folder)))
    small += [_sample(setup, source) for _ in range(setup.runs - len(small))]

    work, base = f"at {FACTOR}× the rows", "Quire at 1×"
    report.time(f"{work}: load", large.load_seconds, base, median(each.load_seconds for each in small), RATIO_TARGET)
    report.time(f"{work}: scan", large.scan_seconds, base, median(each.scan_seconds for each in small), RATIO_TARGET)
    report.memory(f"{work}: the server's peak memory", large.peak_bytes, MEMORY_LIMIT_BYTES)
    report.notes.append(f"The load at {FACTOR}× the rows runs once.")


def _sample(setup: Setup, source: Source) -> Sample:
    with quire.start(setup, MEMORY_LIMIT_BYTES) as node:
        settle()
        load_seconds = node.load(LINEITEM, source.csv)
        node.sql("FLUSH")
        # The first scan only warms the caches.
        scans = [node.client.query(SUMMARY) for _ in range(1 + setup.runs)]
        for _, answer in scans:
            answers.check("Quire's scan", answer, source.summary)
        return Sample(load_seconds, median(seconds for seconds, _ in scans[1:]), node.server.peak_resident_bytes())
