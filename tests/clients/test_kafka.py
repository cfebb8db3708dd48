"""Kafka consumers. They speak to librdkafka's mock cluster, or with KAFKA_BROKERS to real brokers where they can."""

import json
import os
import re
import shutil
import ssl
from datetime import UTC, datetime

import pytest
import requests

from certificates import issue
from client import Client, header, refused
from kafka import PARTITIONS, Front, Kafka
from program import PATIENCE_SECONDS, wait_for
from test_streams import info, running

SALES = "DEFINE TABLE sales (id string PRIMARY KEY, total int)"
INTO = "INTO sales IDENTITY ref MAP price AS total ON FAILURE"
VERSIONS = "SELECT count(*) FROM (SELECT DISTINCT id, _commit FROM sales FOR SYSTEM_TIME ALL FOR VALID_TIME ALL) v"


def sales(numbers):
    return [(f"s{n}", {"ref": f"s{n}", "price": n}) for n in numbers]


def troubled(db, words):
    return wait_for(lambda: words in ((now := info(db, "KAFKA")["running"])["last_error"] or "") and now, words)


@pytest.fixture
def kafka(db):
    db.run(SALES)
    with Kafka() as cluster:
        yield cluster
        db.run("DROP TABLE sales CASCADE")


@pytest.fixture
def mock(db):
    db.run(SALES)
    with Kafka(may_be_real=False) as cluster:
        yield cluster
        db.run("DROP TABLE sales CASCADE")


def test_codecs_tombstones_and_bad_messages(db, kafka):
    for place, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        kafka.send(sales(range(100 * place, 100 * place + 100)), kafka.producer(compression_type=codec))
    bad = [("a", b"{not json"), ("b", b"\xff\xfe"), ("c", b""), (None, None)]
    again = [("s1", None), *sales([1]), *sales([500]), ("s500", None), ("s2", None), ("never seen", None)]
    kafka.send(bad + again)
    kafka.send(sales([501]), partition=2)

    db.run(kafka.definition(f"{INTO} quarantine PARALLELISM 2"))
    now = running(db, "KAFKA", state="running", applied=507, quarantined=4, lag=0, last_error=None)
    assert {total for (total,) in db.rows("SELECT total FROM sales")} == {*range(500), 501} - {2}
    assert db.value("SELECT _source FROM sales WHERE id = 's501'").startswith(f"kafka:{kafka.topic}/2/")
    letters = db.rows("SELECT message_key, payload, topic, group_name FROM system.dead_letters")
    assert {*letters} == {(key and key.encode(), value, kafka.topic, kafka.group) for key, value in bad}
    wait_for(lambda: kafka.committed() == now["positions"], "Kafka to have the positions")

    kafka.send([('{"ref": "s3"}', None), ('"s4"', None)])
    running(db, "KAFKA", applied=509)
    assert db.rows("SELECT total FROM sales WHERE total < 6 ORDER BY 1") == [(0,), (1,), (5,)]


def test_only_committed_transactions_land_and_their_markers_leave_no_lag(db, mock):
    producer = mock.producer(transactional_id=mock.group)
    producer.init_transactions(PATIENCE_SECONDS)
    for number, end in enumerate(["commit", "abort", "commit", "abort"]):
        producer.begin_transaction()
        mock.send(sales([number]), producer, partition=0)
        getattr(producer, f"{end}_transaction")(PATIENCE_SECONDS)
    with Front(mock) as front:
        # Each transaction takes an offset for its message, and one for its marker.
        front.aborted = {(0, 2), (0, 6)}
        db.run(mock.definition(f"{INTO} stop", front.address))
        assert running(db, "KAFKA", applied=2, lag=0)["positions"]["0"] == 8
    assert db.rows("SELECT total FROM sales ORDER BY 1") == [(0,), (2,)]

    # The mock's markers have no checksum, and so pass for damaged batches.
    mock.group += "-checked"
    db.run("DROP KAFKA CONSUMER feed", mock.definition(f"{INTO} quarantine", settings={"check.crcs": "true"}))
    running(db, "KAFKA", state="stopped", applied=1)
    # The positions of one answer may be older than its counts.
    now = info(db, "KAFKA")["running"]
    assert "failed CRC32C check" in now["last_error"] and now["positions"]["0"] == 1


def test_a_tombstone_ends_a_dated_record_and_leaves_its_past(db, kafka):
    kafka.send([("a", {"ref": "a", "price": 1, "ts": "2001-01-01"}), ("a", None)])
    db.run(kafka.definition("INTO sales IDENTITY ref MAP price AS total, ts AS _valid_from ON FAILURE stop"))
    running(db, "KAFKA", applied=2)
    assert db.rows("SELECT total FROM sales") == []
    assert db.rows("SELECT _valid_from FROM sales FOR VALID_TIME ALL") == [(datetime(2001, 1, 1, tzinfo=UTC),)]


def test_stop_halts_at_an_oversized_message_and_quarantine_sets_it_aside(db, mock):
    huge = b'{"ref": "huge", "note": "' + b"x" * 2**26 + b'"}'
    mock.send(
        [*sales([1]), ("huge", huge)], mock.producer(message_max_bytes=2**27, compression_type="zstd"), partition=0
    )
    db.run(mock.definition(f"{INTO} stop"))
    error = running(db, "KAFKA", state="stopped", applied=1, lag=1)["last_error"]
    assert error.startswith(f"[54000] message kafka:{mock.topic}/0/1: the message has {len(huge)} bytes")
    db.run("DROP KAFKA CONSUMER feed", mock.definition(f"{INTO} quarantine"))
    running(db, "KAFKA", state="running", applied=0, quarantined=1, lag=0)
    assert db.rows("SELECT message_offset, left(error, 7) FROM system.dead_letters") == [(1, "[54000]")]


def test_positions_and_stop_outlive_a_kill_whatever_kafka_has_for_the_group(node):
    with Kafka() as kafka:
        kafka.send(sales(range(1000)))
        with Client(node.url) as db:
            db.run(SALES, kafka.definition(f"{INTO} stop"))
            running(db, "KAFKA", applied=1000)
            db.run("ALTER KAFKA CONSUMER feed STOP")
            kafka.send(sales(range(1000, 2000)))
            # Another database's consumer moves the group's offsets in Kafka to the end.
            db.run("DEFINE DATABASE other", "USE DATABASE other", SALES, kafka.definition(f"{INTO} stop"))
            wait_for(lambda: sum(kafka.committed().values()) == 2000, "the other consumer")
            db.run("DROP KAFKA CONSUMER feed")
        node.kill()
        with Client(node.start().url) as db:
            assert info(db, "KAFKA")["declared"]["state"] == "stopped"
            running(db, "KAFKA", state="stopped", applied=0, lag=1000, last_error=None)
            db.run("ALTER KAFKA CONSUMER feed START")
            running(db, "KAFKA", state="running", applied=1000, lag=0)
            assert db.value(VERSIONS) == 2000
        assert node.stop() == 0


def test_the_metrics_show_a_consumers_lag(node):
    def lag():
        return re.search(r"\nquire_consumer_lag_messages (\d+)", requests.get(f"{node.http}/metrics").text)[1]

    with Kafka(may_be_real=False) as kafka, Client(node.url) as db:
        db.run(SALES, "DEFINE FIELD note ON sales TYPE string")
        db.run(kafka.definition("INTO sales IDENTITY ref MAP note AS note ON FAILURE stop"))
        running(db, "KAFKA", positions={str(partition): 0 for partition in range(PARTITIONS)})
        # No segment can be written now, and this message is too large for the WAL.
        shutil.rmtree(node.data / "objects/branches", ignore_errors=True)
        (node.data / "objects/branches").touch()
        large = ("s", {"ref": "s", "price": 1, "note": "x" * 3_000_000})
        kafka.send(
            [large, *sales(range(4))], kafka.producer(message_max_bytes=2**27, compression_type="zstd"), partition=0
        )
        wait_for(lambda: lag() == "5", "the lag to show")
        (node.data / "objects/branches").unlink()
        wait_for(lambda: lag() == "0", "the consumer to catch up")


def test_messages_that_kafka_has_deleted_stop_the_consumer_until_it_is_defined_again(db, mock):
    db.run(mock.definition(f"{INTO} quarantine"))
    running(db, "KAFKA", positions={str(partition): 0 for partition in range(PARTITIONS)})
    db.run("ALTER KAFKA CONSUMER feed STOP")
    # The mock keeps 5 MB of a partition.
    mock.send(((None, {"ref": n, "note": os.urandom(400_000).hex()}) for n in range(10)), partition=1)
    db.run("ALTER KAFKA CONSUMER feed START")
    error = running(db, "KAFKA", state="stopped", applied=0, lag=10)["last_error"]
    assert "Kafka has deleted offsets 0 to 3 of partition 1" in error
    db.run("DROP KAFKA CONSUMER feed", mock.definition(f"{INTO} stop"))
    error = running(db, "KAFKA", state="running", applied=6, quarantined=1, lag=0)["last_error"]
    assert db.rows("SELECT partition_id, payload, error FROM system.dead_letters") == [(1, None, error)]

    with Kafka(may_be_real=False) as other:
        other.topic, other.group = mock.topic, mock.group
        other.send(sales(range(100)))
        db.run("DROP KAFKA CONSUMER feed", other.definition(f"{INTO} stop"))
        assert "another Kafka cluster" in running(db, "KAFKA", state="stopped", applied=0)["last_error"]


def test_an_outage_shows_and_passes_and_new_partitions_are_read(db, mock):
    for partition in range(PARTITIONS):
        mock.send(sales([partition]), partition=partition)
    with Front(mock) as front:
        front.is_up, front.partitions = False, 1
        db.run(mock.definition(f"{INTO} stop", front.address, {"topic.metadata.refresh.interval.ms": 200}))
        now = troubled(db, front.address)
        assert (now["state"], now["lag"]) == ("running", None)
        front.is_up = True
        running(db, "KAFKA", applied=1, positions={"0": 1}, lag=0, last_error=None)
        front.partitions = PARTITIONS
        running(db, "KAFKA", applied=PARTITIONS, lag=0)
        front.is_up = False
        troubled(db, front.address)
        mock.send(sales([9]))
        front.is_up = True
        running(db, "KAFKA", applied=PARTITIONS + 1, last_error=None)
        assert db.value(VERSIONS) == PARTITIONS + 1


def test_tls_and_sasl_work_and_their_secrets_appear_nowhere(node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    ca = issue(folder, "ca", "the CA")
    for name, signer in ("broker", ca), ("client", ca), ("stranger", None):
        issue(folder, name, name, signer)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.pem")
    tls.load_cert_chain(folder / "broker.pem", folder / "broker.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    key = (folder / "client.key").read_text()
    sound = {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "PLAIN",
        "sasl.username": "hunter1",
        "sasl.password": "hunter2",
        "ssl.ca.pem": (folder / "ca.pem").read_text(),
        "ssl.certificate.pem": (folder / "client.pem").read_text(),
        "ssl.key.pem": key,
    }
    wrong = [
        ({"ssl.ca.pem": (folder / "stranger.pem").read_text()}, "certificate verify failed"),
        ({"sasl.password": "hunter3"}, "authentication"),
    ]
    told = []
    with Kafka(may_be_real=False) as mock, Front(mock, tls, ("hunter1", "hunter2")) as front, Client(node.url) as db:
        mock.send(sales(range(10)))
        db.run(SALES)
        for change in {"ssl.key.pem": "hunter4"}, {"sasl.pasword": "hunter5"}, {"fetch.min.bytes": "many"}:
            with refused("22023") as refusal:
                db.run(mock.definition(f"{INTO} stop", front.address, sound | change))
            told.append(str(refusal.value))
        for change, words in wrong:
            db.run(mock.definition(f"{INTO} stop", front.address, sound | change))
            told.append(troubled(db, words))
            db.run("DROP KAFKA CONSUMER feed")
        db.run(mock.definition(f"{INTO} stop", front.address, sound))
        running(db, "KAFKA", applied=10, lag=0, last_error=None)
        assert info(db, "KAFKA")["declared"]["with"]["sasl.password"] == "***"
        queries = ["INFO FOR KAFKA CONSUMERS", "INFO FOR DATABASE", "SELECT statement FROM system.audit"]
        told += [db.rows(query) for query in [*queries, "SELECT statement FROM system.definitions"]]
    node.kill()
    everything = json.dumps(told).encode() + b"".join(
        f.read_bytes() for f in node.program.folder.rglob("*") if f.is_file()
    )
    assert b"SASL_SSL" in everything and b"hunter" not in everything and key.split("\n")[1].encode() not in everything


@pytest.mark.parametrize(
    "setting",
    [
        {"plugin.library.paths": "x"},
        {"sasl.kerberos.kinit.cmd": "x"},
        {"ssl.engine.location": "x"},
        {"ssl.providers": "x"},
        {"ssl.ca.location": "ca.pem"},
        {"isolation.level": "read_uncommitted"},
        {"auto.offset.reset": "latest"},
        {"bootstrap.servers": "127.0.0.1:1"},
        {"sasl.mechanism": "GSSAPI"},
        {"security.protocol": "SASL_PLAINTEXT"},
        {"security.protocol": "SSSL"},
    ],
    ids=str,
)
def test_a_setting_that_loads_runs_or_changes_what_is_read_is_refused(db, mock, setting):
    with refused("22023"):
        db.run(mock.definition(f"{INTO} stop", settings=setting))


def test_brokers_topics_and_rivals_are_checked_and_only_an_admin_is_told(db, mock, doors, connect):
    for brokers in "no port", "ada:hunter2@127.0.0.1:1", "127.0.0.1:0":
        with refused("22023") as refusal:
            db.run(mock.definition(f"{INTO} stop", brokers))
        assert "hunter2" not in str(refusal.value)
    db.run(mock.definition(f"{INTO} stop"))
    with refused("55006"):
        db.run(mock.definition(f"{INTO} stop", "127.0.0.1:1", name="of_other_brokers"))
    db.run("DEFINE BRANCH b")
    with refused("55006"):
        connect(options={header("branch"): "b"}).run(mock.definition(f"{INTO} stop"))
    mock.topic = "^.*"
    with refused("42602"):
        db.run(mock.definition(f"{INTO} stop", name="pattern"))
    user = doors.new_user("ada")
    for statement in "INFO FOR KAFKA CONSUMERS", "ALTER KAFKA CONSUMER feed STOP":
        assert user.answer("http", statement).startswith("[42501]")
