"""A backup under load restores to the same past, a bucket alone does too, and `check` names whatever is damaged."""

import itertools
import os
import re
import shutil
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from client import Client, refused
from cluster import Cluster
from program import Node, Program, wait_for

BRANCHES = ["main", "side"]
SET_UP = [
    "DEFINE TABLE t (k int PRIMARY KEY, n int, body string, v vector(2))",
    "DEFINE INDEX by_words ON t FIELDS body SEARCH",
    "DEFINE INDEX by_n ON t FIELDS n",
    "DEFINE INDEX by_place ON t FIELDS v VECTOR euclidean",
    "INSERT INTO t SELECT value, 10, 'word' || value % 9, [value, 1] FROM range(3000)",
    "DEFINE EDGE e FROM t TO t",
    "INSERT INTO e (src, dst) SELECT value, value + 1 FROM range(50)",
    "DEFINE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM t",
    "DEFINE USER ada PASSWORD 'p'",
    "GRANT SELECT ON t TO ada",
    "DEFINE POLICY p ON t USING (k < 5)",
    "DEFINE TOPIC events",
    "DEFINE TABLE landed (id int PRIMARY KEY)",
    "DEFINE TOPIC CONSUMER c FROM events GROUP 'g' INTO landed IDENTITY id MAP id AS id ON FAILURE stop",
    "DEFINE BRANCH side",
]
COMMON_KINDS = ".audit .closures .graph .internal .keys .parquet .text .values .vectors .versions"
HISTORY = """SELECT k, n, _commit, _system_from, _valid_from FROM t FOR SYSTEM_TIME AS OF COMMIT {} FOR VALID_TIME ALL
    WHERE k < 40 ORDER BY 1, 3, 5"""


def on(url, branch):
    db = Client(url)
    db.run(f"USE BRANCH {branch}")
    return db


@contextmanager
def load(url):
    """Moves amounts between rows, while files are merged and tables come and go. It lists each branch's commits."""
    stop, commits = threading.Event(), {branch: [] for branch in BRANCHES}

    def write(branch):
        with on(url, branch) as db:
            for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                db.run(
                    f"UPDATE t SET n = n + CASE WHEN k < 20 THEN 1 ELSE -1 END WHERE k IN {step % 20, 20 + step % 7}"
                )
                commits[branch].append(db.value("SELECT last_commit_id()"))
                if branch == "main":
                    db.run(f"""INSERT INTO events (payload) VALUES ('{{"id": {step}}}')""")
                if step % 4 == 3:
                    db.run("FLUSH", "COMPACT")
                if step % 8 == 7:
                    db.run("DROP TABLE IF EXISTS passing", "CREATE TABLE passing AS SELECT 1 AS one")

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(write, branch) for branch in BRANCHES]
        try:
            wait_for(lambda: min(map(len, commits.values())) > 8 or any(job.done() for job in jobs), "some commits")
            yield commits
        finally:
            stop.set()
        for job in jobs:
            job.result()


def pasts(url, commits):
    found = {}
    for branch, numbers in commits.items():
        with on(url, branch) as db:
            found[branch] = [db.rows(HISTORY.format(number)) for number in [*numbers[::5], numbers[-1]]]
    return found


def check_is_whole(url):
    for branch in BRANCHES:
        with on(url, branch) as db:
            db.run("UPDATE t SET n = n WHERE k = 1", "WAIT FOR INDEXER", "VERIFY AUDIT")
            assert db.rows("SELECT count(*), sum(n) FROM t") == [(3000, 30_000)]
            assert db.value("SELECT n FROM total") == 30_000
            assert db.value("SELECT count(*) FROM t WHERE body MATCHES 'word3'") == 333
            assert "passing" not in db.tables() or db.value("SELECT count(*) FROM passing") == 1
    with Client(url, user="ada", password="p") as ada:
        assert ada.value("SELECT count(*) FROM t") == 5
        with refused("42501"):
            ada.rows("BACKUP")


def copied(output):
    return tuple(map(int, re.search(r"copied (\d+) files? .* found (\d+) ", output).groups()))


@pytest.mark.parametrize(("source", "target"), [("cluster", "folder"), ("folder", "cluster")])
def test_a_backup_under_load_restores_every_branch_with_its_past(program, source, target):
    place = (program.folder / "backup").as_uri()
    with Cluster(program, QUIRE_LEASE="20s") as cluster, Node(program) as alone:
        if source == "cluster":
            cluster.start("coordinator,writer,indexer")
        node = (cluster.node("reader") if source == "cluster" else alone).start()
        node.quire("sql", "-c", ";".join(SET_UP))
        with load(node.url) as commits:
            node.quire("backup", place)
            before = {branch: list(numbers) for branch, numbers in commits.items()}
            node.quire("backup", place)
        expected = pasts(node.url, before)
    shutil.rmtree(cluster.folder if source == "cluster" else alone.data)

    assert "passed over 0" in program("check", place)
    with Cluster(program, "two", QUIRE_LEASE="20s", QUIRE_ROOT_PASSWORD="unused") as cluster, Node(program) as alone:
        into = ["--object-store", cluster.variables["QUIRE_OBJECT_STORE"]] if target == "cluster" else []
        program("restore", place, *into)
        assert "not empty" in program.refusal("restore", place, *into)
        node = cluster.start()[0] if target == "cluster" else alone.start()
        assert pasts(node.url, before) == expected
        check_is_whole(node.url)
        with Client(node.url) as db:
            assert db.value("SELECT count(*) FROM system.audit WHERE statement LIKE 'BACKUP EXCEPT%'") >= 2
            db.run("""INSERT INTO events (payload) VALUES ('{"id": -1}')""")
            assert '"stopped"' in db.table("INFO FOR TOPIC CONSUMER c")["running"][0].as_py()
            db.run("ALTER TOPIC CONSUMER c START")
            count = db.value("SELECT count(*) FROM events")
            wait_for(lambda: db.value("SELECT count(*) FROM landed") == count, "the consumer to catch up")
            assert db.value("SELECT count(*) FROM landed FOR SYSTEM_TIME ALL FOR VALID_TIME ALL") == count
        assert "another cluster" in node.quire.refusal("backup", place)
        node.kill()
        assert pasts(node.start().url, before) == expected


def test_the_bucket_alone_brings_back_every_commit_and_fences_the_old_cluster(program):
    with Cluster(program, QUIRE_LEASE="5s") as cluster:
        [old], store = cluster.start(), cluster.variables["QUIRE_OBJECT_STORE"]
        old.quire("sql", "-c", ";".join(SET_UP))
        with load(old.url) as commits:
            assert "missing" not in program("check", store)
        expected = pasts(old.url, commits)
        with Cluster(program, "two", QUIRE_OBJECT_STORE=store, QUIRE_LEASE="5s") as heirs:
            [new] = heirs.start(QUIRE_RECOVER="true")
            assert old.process.wait(60) == 1 and "--recover" in old.log.read_text()
            assert pasts(new.url, commits) == expected
            check_is_whole(new.url)


@pytest.fixture(scope="module")
def stored(binary, tmp_path_factory):
    """A folder with a store and its backup; and for each of two backups, what it printed and the files that it left."""
    program = Program(binary, tmp_path_factory.mktemp("stored"))
    with Node(program, f"--object-store={(program.folder / 'store').as_uri()}") as node:
        scattered = "DELETE FROM t WHERE k % 2 = 0; FLUSH; COMPACT; DELETE FROM t WHERE k = 7"
        node.start().quire("sql", "-c", f"{';'.join(SET_UP)}; {scattered}; FLUSH; WAIT FOR INDEXER")
        place, backups = program.folder / "backup", []
        for statement in ["SELECT 1", "INSERT INTO landed VALUES (0)"]:
            node.quire("sql", "-c", statement)
            printed = node.quire("backup", place.as_uri())
            files = (path for path in place.rglob("*.*") if path.is_file())
            backups.append((printed, {path: path.stat().st_mtime_ns for path in files}))
        assert node.stop() == 0
        node.start().quire("sql", "-c", "INSERT INTO landed VALUES (1); WAIT FOR INDEXER")
    return program.folder, backups


def test_a_second_backup_copies_only_what_is_new(stored):
    # The indexer may add files between the two, so what is new is read from the place.
    (first, before), (second, after) = stored[1]
    kept, new = before.keys() & after.keys(), after.keys() - before.keys()
    assert (copied(first), copied(second)) == ((len(before), 0), (len(new), len(kept)))
    assert len(kept) > 10 and ".parquet" in {path.suffix for path in new}
    assert all(before[path] == after[path] for path in kept)


def kind(path):
    return path.suffix or ("backup/" + path.name if path.parent.name == "backup" else path.parts[0])


@pytest.mark.parametrize(
    ("name", "kinds"), [("backup", "backup/begun backup/index"), ("store", "cluster wal .definition .manifest .state")]
)
def test_check_finds_one_flipped_byte_in_each_kind_of_file(stored, program, name, kinds):
    place = shutil.copytree(stored[0] / name, program.folder / name)
    assert "verified" in program("check", place.as_uri())
    paths, found = sorted(path.relative_to(place) for path in place.rglob("*") if path.is_file()), set()
    # A store also holds files that nothing needs any more.
    for path in paths:
        if kind(path) not in found:
            whole = (place / path).read_bytes()
            middle = len(whole) // 2
            (place / path).write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
            ended = program.run("check", place.as_uri())
            (place / path).write_bytes(whole)
            assert ended.returncode == 1 or name == "store", path
            if ended.returncode == 1:
                assert f"{path} is damaged" in ended.stdout and "[XX001]" in ended.stderr
                found.add(kind(path))
    assert found == set(f"{kinds} {COMMON_KINDS}".split())
    next(place.rglob("*.audit")).unlink()
    shutil.rmtree(max((place / "branches").iterdir(), key=lambda branch: len(list(branch.iterdir()))))
    assert " is missing" in program.refusal("check", place.as_uri())


def test_an_unfinished_damaged_or_newer_backup_is_refused_by_name(stored, program):
    place = shutil.copytree(stored[0] / "backup", program.folder / "backup")
    segment, index = max(place.rglob("*.parquet")), place / "backup/index"
    rows, listed = segment.read_bytes(), index.read_bytes()
    newer = listed[:4] + (2).to_bytes(4, "little") + listed[8:-4]
    for path, contents, reason in [
        (index, None, "the backup is unfinished"),
        (index, newer + zlib.crc32(newer).to_bytes(4, "little"), "backup/index has format version 2"),
        (segment, None, f"{segment.name} is missing"),
        (segment, rows[:-1], f"{segment.name} is damaged"),
        (segment, rows[::-1], f"{segment.name} is damaged"),
    ]:
        path.write_bytes(contents) if contents else path.unlink()
        for command in ["restore", "check"]:
            assert reason in program.refusal(command, place.as_uri())
        segment.write_bytes(rows)
        index.write_bytes(listed)
    program("restore", place.as_uri())
    assert program.records("SELECT count(*) AS n FROM t", "--data=quire-data") == [{"n": 1499}]
    assert "no catalog" in program("check", (program.folder / "quire-data/objects").as_uri())
    assert "a node's folder" in program.refusal("check", (program.folder / "quire-data").as_uri())
    assert "no such folder" in program.refusal("restore", (program.folder / "nowhere").as_uri())
    assert "not empty" in program.refusal("restore", place.as_uri(), "--data=.")
    (own := program.folder / "order#12").touch()
    os.utime(own, (0, 0))
    assert "not empty" in program.refusal("backup", "--data=quire-data", program.folder.as_uri()) and own.exists()


def test_a_damaged_index_or_audit_does_not_end_backups_for_good(program):
    place = (program.folder / "backup").as_uri()
    with Node(program) as node:
        node.start().quire("sql", "-c", f"{';'.join(SET_UP[:5])}; FLUSH; WAIT FOR INDEXER")
        assert node.stop() == 0
        for ending in ["*.text", "*.audit"]:
            path = next((node.data / "objects").rglob(ending))
            path.write_bytes(path.read_bytes()[::-1])
        assert ".text is damaged" in node.start().quire.refusal("backup", place)
        node.quire("sql", "-c", "WAIT FOR INDEXER")
        ended = node.quire.run("backup", place)
        assert ended.returncode == 0 and f"{path.name} is damaged" in ended.stderr
    program("restore", place, "--data=restored")
    assert program.records("SELECT count(*) AS n FROM t", "--data=restored") == [{"n": 3000}]
    assert "[XX001]" in program.refusal("sql", "--data=restored", "-c", "VERIFY AUDIT")


def test_check_with_no_catalog_finds_missing_rows_and_passes_a_dropped_table(program):
    fill = "DEFINE TABLE {0} (k int PRIMARY KEY); INSERT INTO {0} SELECT value FROM range(3000); FLUSH"
    script = f"{fill.format('t')}; {fill.format('gone')}; DROP TABLE gone; WAIT FOR INDEXER"
    program("sql", "--data=own", "-c", script)
    objects = program.folder / "own/objects"
    assert "no catalog" in program("check", objects.as_uri())
    for path in list(objects.rglob("*.parquet")):
        path.unlink()
    assert ".parquet is missing" in program.refusal("check", objects.as_uri())


def test_a_second_backup_says_what_it_has_not_read_and_replaces_a_deleted_file(program):
    fill = "DEFINE TABLE t (k int PRIMARY KEY); INSERT INTO t SELECT value FROM range(3000); FLUSH; WAIT FOR INDEXER"
    program("sql", "--data=own", "-c", fill)
    place = program.folder / "backup"
    back_up = ["backup", "--data=own", place.as_uri()]
    assert "quire check" not in program(*back_up)
    segment = max(place.rglob("*.parquet"), key=lambda path: path.stat().st_size)
    rows = segment.read_bytes()
    segment.write_bytes(rows[:-1])
    assert f"{segment.name} is damaged" in program.refusal(*back_up)
    segment.write_bytes(rows[::-1])
    assert "quire check file://" in program(*back_up)
    assert f"{segment.name} is damaged" in program.refusal("check", place.as_uri())
    segment.unlink()
    program(*back_up)
    assert segment.read_bytes() == rows and "verified" in program("check", place.as_uri())
