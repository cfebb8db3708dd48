"""Metrics, traces and logs, and the settings that stop a node at its start."""

import hmac
import json
import re
import secrets
import socket
from pathlib import Path

import grpc
import pytest
import requests
import yaml
from adbc_driver_flightsql import DatabaseOptions

from client import Client, refused
from cluster import Cluster
from collector import Collector
from doors import Doors, installed, output
from program import Node, wait_for

ROOT = Path(__file__).parents[2]
FILES = ROOT / "deploy/helm/quire/files"
PARENT = "b7ad6b7169203331"
PRIVATE = "a_private_word"


def samples(node):
    lines = requests.get(f"{node.http}/metrics").text.splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def test_metrics_count_what_happens_and_are_those_that_the_chart_and_the_docs_name(node, tmp_path):
    with Client(node.url) as db:
        db.run(
            f"DEFINE TABLE {PRIVATE} (id int PRIMARY KEY)",
            "DEFINE TOPIC events",
            """INSERT INTO events (payload) VALUES ('{"id": 1}'), ('{"id": "bad"}'), ('{"id": 3}')""",
            f"DEFINE TOPIC CONSUMER c FROM events GROUP 'g' INTO {PRIVATE} IDENTITY id MAP id AS id ON FAILURE stop",
            "FLUSH",
        )
        with refused("42P01"):
            db.run("DROP TABLE nothing")
    for _ in range(3):
        Doors(node).rows("http", "SELECT count(*) FROM events")
    wait_for(lambda: samples(node)['quire_consumers{state="halted"}'] == 1, "the consumer to halt")
    found, text = samples(node), requests.get(f"{node.http}/metrics").text
    assert found['quire_requests_total{door="http"}'] == found['quire_request_seconds_count{door="http"}'] == 3
    assert found['quire_errors_total{door="flight-sql",sqlstate="42P01"}'] == 1
    assert found["quire_commit_seconds_count"] >= 2 and found["quire_fsync_seconds_count"] >= 2
    assert (
        found['quire_store_calls_total{operation="put",outcome="ok"}'] > 0 and found["quire_consumer_lag_messages"] >= 2
    )
    assert found["quire_ready"] == found["quire_raft_leader"] == found["quire_lease_held"] == 1
    assert PRIVATE not in text and all(name.startswith("quire_") for name in found)

    promtool, dashboard = installed("promtool"), json.loads((FILES / "dashboard.json").read_text())
    output(promtool, "check", "metrics", stdin=text)
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in dashboard["panels"] for target in panel["targets"]
    ]
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    output(promtool, "check", "rules", FILES / "alerts.yaml", tmp_path / "panels.yaml")
    alerts = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
    named = re.findall(r"quire_\w+", " ".join(queries + [alert["expr"] for alert in alerts]))
    assert set(named) <= {name.split("{")[0] for name in found}
    assert all(f"| `{alert['alert']}` |" in (ROOT / "docs/operations.md").read_text() for alert in alerts)
    documented = set(re.findall(r"`(\w+)[`{]", (ROOT / "docs/monitoring.md").read_text()))
    assert set(re.findall(r"# TYPE quire_(\w+)", text)) <= documented


def through(door, node, traceparent, sql):
    if door == "flight-sql":
        with Client(
            node.url, options={f"{DatabaseOptions.RPC_CALL_HEADER_PREFIX.value}traceparent": traceparent}
        ) as db:
            db.run(sql)
    elif door == "http":
        Doors(node).post("/v1/sql", {"traceparent": traceparent}, json={"sql": sql}).raise_for_status()
    else:
        with Doors(node).postgres() as connection:
            connection.execute(f"{sql} /*traceparent='{traceparent}'*/")


def test_a_clients_trace_goes_through_the_reader_and_the_writer_and_holds_no_value(program):
    with (
        Collector() as collector,
        Cluster(program, QUIRE_LEASE="20s", OTEL_TRACES_SAMPLER="parentbased_always_off") as cluster,
    ):
        cluster.start("coordinator,writer,indexer", OTEL_SERVICE_NAME="writer", **collector.variables("grpc"))
        logged = "quire=info,quire_reader::trail=debug"
        reader = cluster.node("reader", QUIRE_LOG=logged, **collector.variables("http/protobuf")).start()
        reader.quire("sql", "-c", f"DEFINE TABLE {PRIVATE} (body string)")
        through("http", reader, f"00-{secrets.token_hex(16)}-{PARENT}-00", "SELECT 1")
        through("http", reader, "not a traceparent", "SELECT 1")
        traces = {door: secrets.token_hex(16) for door in ["flight-sql", "http", "postgres"]}
        for door, trace in traces.items():
            through(door, reader, f"00-{trace}-{PARENT}-01", f"INSERT INTO {PRIVATE} VALUES ('{PRIVATE}')")
            names = {"statement", "quire.Writer/Commit", "commit", "fsync", "store frame", "store"}
            wait_for(lambda: names <= {span.name for _, span in collector.spans(trace)}, "the spans")  # noqa: B023
            by_id = {span.span_id: (service, span) for service, span in collector.spans(trace)}
            [(service, span)] = [(service, span) for service, span in by_id.values() if span.name == "fsync"]
            way = []
            while span:
                way.append((service, span.name))
                last, (service, span) = span, by_id.get(span.parent_span_id, (None, None))
            assert way == [
                ("writer", "fsync"),
                ("writer", "commit"),
                ("writer", "quire.Writer/Commit"),
                ("quire", "statement"),
            ]
            assert last.parent_span_id.hex() == PARENT and f'"{door}"' in str(last.attributes)
            assert re.search(f"trace_id={trace}.*a statement has ended", reader.log.read_text())
        reader.quire("sql", "-c", "FLUSH")
        traces["failed"] = failed = secrets.token_hex(16)
        with refused("22P02"):
            through("flight-sql", reader, f"00-{failed}-{PARENT}-01", f"SELECT body::int FROM {PRIVATE}")
        wait_for(
            lambda: {"store", "22P02"} <= {span.status.message or span.name for _, span in collector.spans(failed)},
            "the read",
        )
        assert {span.trace_id.hex() for _, span in collector.spans()} == set(traces.values())
        assert PRIVATE.encode() not in b"".join(collector.bodies) + reader.log.read_bytes()


def test_a_silent_collector_holds_nothing_up_and_logs_can_be_json(program):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": 3_600_000,
            "OTEL_BSP_MAX_QUEUE_SIZE": 4,
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 2,
            "QUIRE_LOG": "warn,quire=info,openraft=off,quire_reader::trail=debug",
        }
        with Node(program.having(**variables), "--log-format=json") as node:

            def lines():
                return [json.loads(line) for line in node.log.read_text().split("\n")[:-1]]

            node.launch()
            [ready] = wait_for(
                lambda: [line for line in lines() if line.get("message") == "ready"], "the node to start"
            )
            program.having(QUIRE_URL=f"grpc://{ready['flight']}")("sql", "-c", "SELECT 1;" * 50)
            assert node.stop() == 0
            assert len({line["span"]["trace_id"] for line in lines() if line.get("door")}) == 50


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("QUIRE_MEMORY_LIMT", "1GiB"),
        ("QUIRE_LOG", "quire=loud"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_TRACES_SAMPLER_ARG", "1%"),
    ],
)
def test_a_wrong_setting_stops_the_node_and_is_named(program, name, value):
    given = program.having(OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:1", **{name: value})
    assert name in given.refusal("serve", status=2 if name.startswith("QUIRE_") else 1)


def test_a_newer_peer_is_refused(program):
    with Cluster(program) as cluster, grpc.insecure_channel(cluster.start()[0].name) as channel:
        token = hmac.digest(cluster.variables["QUIRE_CLUSTER_SECRET"].encode(), b"x-quire-peer", "sha256").hex()
        survey = channel.unary_unary("/quire.Coordinator/Survey")
        assert survey(b"", metadata=[("x-quire-peer", token), ("x-quire-peer-version", "1")])
        with pytest.raises(grpc.RpcError) as refusal:
            survey(b"", metadata=[("x-quire-peer", token), ("x-quire-peer-version", "2")])
        assert b"version 2 of the peer protocol" in dict(refusal.value.trailing_metadata())["grpc-status-details-bin"]
