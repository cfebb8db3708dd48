"""What a reader needs to repeat a run: hardware, versions and sizes."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from driver import process
from driver.setup import Setup
from driver.systems import postgresql


def describe(setup: Setup) -> list[str]:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else platform.machine()
    cores = len(os.sched_getaffinity(0))
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    file_system = process.output(["df", "--output=fstype", setup.scratch]).split()[-1]
    versions = [
        process.output([setup.quire, "--version"]).strip(),
        f"PostgreSQL {postgresql.version(setup)}",
        f"pgvector {postgresql.pgvector_version(setup)}",
        f"DuckDB {version('duckdb')}",
        f"DataFusion {version('datafusion')}",
        f"faiss {version('faiss-cpu')}",
        f"Tantivy {version('tantivy')}",
        f"ONNX Runtime {version('onnxruntime')}",
        f"igraph {version('igraph')}",
        f"tpchgen-cli {version('tpchgen-cli')}",
    ]
    return [
        f"Hardware: {cpu}, {cores} cores, {memory_gib:.0f} GiB, {file_system}, Linux {platform.release()}.",
        f"Versions: {', '.join(versions)}.",
        f"Scale factor {setup.scale:g}; the targets are set for 1. A ratio is Quire's figure divided by the peer's.",
        f"Runs: {setup.runs}, with the systems taking turns. Figures are medians; peak memory is the highest VmHWM.",
    ]
