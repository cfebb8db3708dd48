"""The cache's tiers in real processes. What each does with a bad block is checked in `common/cache`."""

from client import Client
from cluster import Cluster
from program import Node

FILL = "CREATE TABLE t AS SELECT value AS k, md5(value::string) AS s FROM range(60000)"
SCAN = "SELECT count(*) FROM t WHERE s LIKE '%abc%'"


def scan(node):
    """The answer, and each tier's hits since the node started."""
    with Client(node.url) as db:
        return db.value(SCAN), dict(db.rows("SELECT tier, hits FROM system.cache"))


def test_a_restarted_node_reads_its_disk_and_a_damaged_one_the_store(program):
    with Node(program, f"--object-store={(program.folder / 'store').as_uri()}", "--cache-size=64MiB") as node:
        node.start().quire("sql", "-c", f"{FILL}; FLUSH")
        answer, cold = scan(node)
        assert answer > 0 and cold["l3"] > 0 and node.stop() == 0
        before = scan(node.start())[1]["l3"]
        assert node.stop() == 0
        again, warm = scan(node.start())
        assert (again, warm["l3"] < cold["l3"], warm["l3"] <= before) == (answer, True, True)
        assert node.stop() == 0
        regions = list((node.data / "cache/blocks").iterdir())
        assert sum(region.stat().st_size for region in regions) <= 64 << 20
        for region in regions:
            with region.open("r+b") as file:
                for place in range(5000, 16 << 20, 50_000):
                    file.seek(place)
                    file.write(b"damage")
        again, damaged = scan(node.start())
        assert again == answer and damaged["l3"] > warm["l3"]
    assert "at least 64MiB" in program.refusal("serve", "--cache-size=1MiB", status=2)


def test_a_new_reader_takes_its_blocks_from_a_peer_and_does_without_a_dead_one(program):
    with Cluster(program, QUIRE_LEASE="20s") as cluster:
        cluster.start("coordinator,writer,indexer")
        first = cluster.node("reader").start()
        first.quire("sql", "-c", f"{FILL}; FLUSH")
        answer, _ = scan(first)
        second = cluster.node("reader").start()
        found, hits = scan(second)
        assert found == answer and hits["l2"] > hits["l3"]
        first.kill()
        second.kill()
        found, hits = scan(cluster.node("reader").start())
        assert found == answer and hits["l2"] == 0 < hits["l3"]


def test_the_disk_cache_of_an_embedded_node_prints_nothing(program):
    cached = program.having(QUIRE_OBJECT_STORE=(program.folder / "store").as_uri(), QUIRE_CACHE_SIZE="64MiB")
    assert cached("sql", "--data=own", "--format=csv", "-c", "SELECT 1 AS n") == "n\n1\n"
    assert (program.folder / "own/cache/blocks").exists()


def test_a_store_in_the_nodes_own_folder_is_not_copied_to_the_disk_cache(program):
    program("sql", "--data=own", "--cache-size=64MiB", "-c", f"{FILL}; FLUSH; {SCAN}")
    assert not (program.folder / "own/cache/blocks").exists()


def test_a_column_that_is_scanned_again_stays_decoded_and_obeys_deletes_policies_and_time(node):
    total, rows = "SELECT sum(k), count(s), count(*) FILTER (WHERE s = md5(k::string)) FROM t", range(30_000)
    with Client(node.url) as db, Client(node.url) as ada:
        db.run("CREATE TABLE t AS SELECT value AS k, md5(value::string) AS s FROM range(30000)", "FLUSH")
        db.run("WAIT FOR INDEXER", "SET result_cache = off", "DEFINE USER ada", "GRANT SELECT ON t TO ada")
        before = db.value("SELECT max(commit_id) FROM system.commits")

        def hits_of_a_scan():
            first = db.value("SELECT hits FROM system.cache WHERE tier = 'l1'")
            assert db.rows(total) == [(sum(rows), len(rows), len(rows))]
            return db.value("SELECT hits FROM system.cache WHERE tier = 'l1'") - first

        # Its text lies in several blocks, and decoded, each column is one hit.
        _, from_blocks, decoded = (hits_of_a_scan() for _ in range(3))
        assert from_blocks > decoded == 2
        db.run("DELETE FROM t WHERE k BETWEEN 8000 AND 17000 OR k = 29999", "DEFINE POLICY p ON t USING (k % 3 = 0)")
        ada.run("SET act_as = 'ada'")
        left = [k for k in rows if not 8000 <= k <= 17000 and k != 29999]
        past = f"{total} FOR SYSTEM_TIME AS OF COMMIT {before}"
        for client, query, kept in [(db, total, left), (ada, total, [k for k in left if k % 3 == 0]), (db, past, rows)]:
            assert client.rows(query) == [(sum(kept), len(kept), len(kept))]
