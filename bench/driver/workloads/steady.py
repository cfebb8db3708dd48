"""Ten minutes of one-row upserts into a table of a fixed size, with reads beside them. Nothing may keep growing."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from statistics import mean

from driver.errors import BenchError
from driver.report import MIB, Report, Row, duration, table
from driver.setup import Setup
from driver.systems import quire

ROWS = 200_000
ROW_BYTES = 108
CLIENTS = 4
SECONDS_AT_SCALE_1 = 600
READ_SECONDS = 0.25
SAMPLES = 120
MEMORY_LIMIT = 1024 * MIB
LEVEL = 1.25
"""The most that the mean of the last third may be of that of the middle third."""


@dataclass(frozen=True)
class Sample:
    files: int
    resident_mib: float
    read_seconds: float
    scan_seconds: float


def run(setup: Setup, report: Report) -> None:
    seconds, samples = SECONDS_AT_SCALE_1 * min(setup.scale, 1), []
    with quire.start(setup, MEMORY_LIMIT) as node, ThreadPoolExecutor(1) as pool:
        node.sql(f"""CREATE TABLE events (id int PRIMARY KEY, body string);
            INSERT INTO events SELECT value, 'event ' || lpad(value::string, 94, '0') FROM range({ROWS})""")
        writing = pool.submit(node.client.repeat, "UPSERT INTO events VALUES ($1, $2)", seconds, CLIENTS, ROWS)
        while not wait([writing], seconds / SAMPLES).done:
            samples.append(_sample(node))
        written = writing.result()
        versions = node.count("events FOR VALID_TIME ALL")
        if versions != ROWS + written.calls or len(samples) < 3:
            raise BenchError(f"{written.calls} upserts left {versions} versions, and {len(samples)} samples")
        audit_files = node.object_count("audit")
        disk_bytes, object_bytes = node.server.written_bytes(), node.stop_for_object_bytes()

    work, third = f"{seconds:g} s of upserts", len(samples) // 3
    report.rows.append(Row(f"{work}: rate of {CLIENTS} clients", f"{written.per_second:,.0f}/s"))
    for name, field, show in (
        ("the table's files", "files", "{:,.0f}".format),
        ("memory", "resident_mib", "{:,.0f} MiB".format),
        ("read by key", "read_seconds", duration),
        ("scan", "scan_seconds", duration),
    ):
        values = [getattr(sample, field) for sample in samples]
        middle, last = mean(values[-2 * third : -third]), mean(values[-third:])
        peer, ratio = f"the middle third: {show(middle)}", last / middle
        report.rows.append(
            Row(f"{work}: {name}, last third", show(last), peer, ratio, f"at most {LEVEL}×", ratio <= LEVEL)
        )
    report.rows.append(Row(f"{work}: files of the audit, which only grows", f"{audit_files:,}"))
    for name, total in (("the object store", object_bytes), ("the disk, WAL included", disk_bytes)):
        report.rows.append(
            Row(f"{work}: bytes to {name}, for each byte of a row", f"{total / versions / ROW_BYTES:.1f}")
        )
    rows = (
        [str(each.files), f"{each.resident_mib:.0f}", duration(each.read_seconds), duration(each.scan_seconds)]
        for each in samples
    )
    report.details.append(table(["files", "MiB", "read by key", "scan"], rows))


def _sample(node: quire.Quire) -> Sample:
    read = node.client.repeat("SELECT id, body FROM events WHERE id = $1", READ_SECONDS, keys=ROWS)
    scan = node.client.repeat("SELECT sum(id), max(body) FROM events", READ_SECONDS)
    return Sample(
        node.object_count("branches"),
        node.server.resident_bytes() / MIB,
        read.answering(read.calls, read.key_sum).p50,
        scan.answering(scan.calls, scan.calls * ROWS * (ROWS - 1) // 2).p50,
    )
