"""Nine processes over MinIO: failover, a lone commit, many clients behind a slow store, and a read by key."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from driver import process
from driver.measure import settle
from driver.report import Report, Row, duration
from driver.setup import Setup
from driver.systems.client import Repeats

FAILOVER_TARGET_SECONDS = 15
CLIENTS = 256
DELAY_MS = 20
RATE_TARGET = 5000


def run(setup: Setup, report: Report) -> None:
    minio = process.output([Path(__file__).parents[3] / "deploy" / "minio"]).strip()

    def measure(*flags: str) -> Any:
        settle()
        with setup.folder("cluster") as folder:
            places = [f"--quire={setup.quire}", f"--minio={minio}", f"--folder={folder}"]
            return json.loads(process.output([setup.client, "cluster", *places, *flags]))

    plain = [measure() for _ in range(setup.runs)]
    slow = [measure(f"--delay-ms={DELAY_MS}", f"--clients={CLIENTS}") for _ in range(setup.runs)]
    failover, put = (median(each[name] for each in plain) for name in ("failover", "put"))
    rate = median(Repeats(**each["inserts"]).per_second for each in slow)
    read = ", ".join(duration(median(each["reads"][part] for each in plain)) for part in ("p50", "p99"))

    work, target = "from `kill -9` of the writer to the next acknowledged write", f"under {FAILOVER_TARGET_SECONDS} s"
    report.rows.append(Row(work, duration(failover), target=target, met=failover < FAILOVER_TARGET_SECONDS))
    report.time("a lone `sync` commit on MinIO", median(each["inserts"]["p50"] for each in plain), "a PUT", put, 1.5)
    work = f"{CLIENTS} clients insert, with {DELAY_MS} ms added to each store call"
    report.rows += [
        Row(work, f"{rate:,.0f}/s", target=f"at least {RATE_TARGET:,}/s", met=rate >= RATE_TARGET),
        Row("a warm read by key, reader and writer apart: p50, p99", read),
    ]
