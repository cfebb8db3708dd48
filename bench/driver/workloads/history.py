"""What the past costs: a table whose every row was updated ten times, beside one with the same rows and no history."""

from functools import partial
from statistics import median

from driver.measure import alternate, settle
from driver.report import Report
from driver.setup import Setup
from driver.systems import quire
from driver.systems.client import Client

UPDATES = 10
ROWS_AT_SCALE_1 = 2_000_000
ROUNDS_A_RUN = 3
SECONDS = 1


def run(setup: Setup, report: Report) -> None:
    rows = int(ROWS_AT_SCALE_1 * setup.scale)
    with quire.start(setup) as node:
        for table, start in (("fresh", UPDATES), ("aged", 0)):
            node.sql(f"""CREATE TABLE {table} (id int PRIMARY KEY, n int, price float, note string);
                INSERT INTO {table} SELECT value, value + {start}, value % 977 / 8.0, md5(value::string)
                FROM range({rows})""")
        commits = [node.number("UPDATE aged SET n = n + 1; SELECT last_commit_id()") for _ in range(UPDATES)]
        # No COMPACT: the background compaction is what is measured.
        node.sql("FLUSH; WAIT FOR INDEXER")
        settle()
        middle = f"aged FOR SYSTEM_TIME AS OF COMMIT {commits[UPDATES // 2 - 1]}"
        contenders = {
            "scan fresh": partial(_scan, node.client, "fresh", rows, UPDATES),
            "scan aged": partial(_scan, node.client, "aged", rows, UPDATES),
            "scan middle": partial(_scan, node.client, middle, rows, UPDATES // 2),
            "key fresh": partial(_read, node.client, "fresh", rows),
            "key aged": partial(_read, node.client, "aged", rows),
        }
        took = {name: median(each) for name, each in alternate(ROUNDS_A_RUN * setup.runs, contenders).items()}
    work = f"{rows:,} rows, each updated {UPDATES} times"
    report.time(f"{work}: scan", took["scan aged"], "Quire with no history", took["scan fresh"], at_most=1.1)
    report.time(f"{work}: read by key", took["key aged"], "Quire with no history", took["key fresh"], at_most=1.1)
    report.time(f"{work}: scan `AS OF` the middle", took["scan middle"], "the present", took["scan aged"], at_most=2)


def _scan(client: Client, table: str, rows: int, added: int) -> float:
    result = client.repeat(f"SELECT sum(n), avg(price), max(note) FROM {table}", SECONDS)
    return result.answering(result.calls, result.calls * (rows * (rows - 1) // 2 + rows * added)).p50


def _read(client: Client, table: str, rows: int) -> float:
    result = client.repeat(f"SELECT n, price, note FROM {table} WHERE id = $1", SECONDS, keys=rows)
    return result.answering(result.calls, result.key_sum + result.calls * UPDATES).p50
