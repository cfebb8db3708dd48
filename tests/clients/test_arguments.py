"""Where a flag's value comes from, and what the exit status means."""

import re
import socket

import pytest

from program import Node


def test_a_flag_beats_its_variable_which_beats_the_file(quire):
    (quire.folder / "quire.toml").write_text('format = "csv"')
    query = ["sql", "--config=quire.toml", "-c", "SELECT 1 AS n"]
    assert quire(*query) == "n\n1\n"
    assert quire.having(QUIRE_FORMAT="jsonl")(*query) == '{"n":1}\n'
    assert quire.having(QUIRE_FORMAT="jsonl")(*query, "--format=csv") == "n\n1\n"


def test_one_file_configures_a_node_and_its_clients(program):
    (program.folder / "quire.toml").write_text('data = "kept"\ndurability = "async"\nmemory-limit = "256MiB"')
    with Node(program.having(QUIRE_CONFIG="quire.toml")) as node:
        assert node.start().quire.records("SHOW durability") == [{"durability": "async"}]
    assert (program.folder / "kept/wal").is_dir() and not node.data.exists()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('durabilty = "sync"', '"durability"'),
        ('memory-limit = "lots"', "lots"),
        ("data = ", "quire.toml"),
        ('data = ["a", "b"]', "one plain value"),
        ('data = {path = "a"}', "one plain value"),
        ('log-format = "text"\nlog_format = "json"', "twice"),
    ],
)
def test_a_bad_configuration_is_wrong_use(program, text, named):
    (program.folder / "quire.toml").write_text(text)
    assert named in program.refusal("serve", "--config=quire.toml", status=2)
    assert not (program.folder / "quire-data").exists()


@pytest.mark.parametrize(
    "line",
    [
        "",
        "sereve",
        "serve --durability=never",
        "serve --config=missing.toml",
        "serve --tls-cert=cert.pem",
        "serve --tls-ca=ca.pem",
        "serve --oidc-issuer=https://issuer.example",
        "serve --lease=1ms",
        "sql --url=grpc://127.0.0.1:1 --tls-ca=ca.pem",
        "mcp --url=grpc://127.0.0.1:1 --tls-ca=ca.pem",
        "mcp --url=grpc://127.0.0.1:1 --data=folder",
        "sql --url=grpc://ada@127.0.0.1:1",
        "sql --url=grpc://127.0.0.1:1/shop",
        "sql --memory-limit=64MiB",
        "cluster status --acl-budget=1",
        "sql --data=folder --tls-ca=ca.pem",
        "restore file:///missing --data=folder --object-store=file:///missing",
        "sql --format=xml",
        "sql -c FLUSH -f script.sql",
        "sql --param n=unquoted",
        "load rows.csv",
        "load rows.csv --into=t --confidence=2",
        "load rows.csv --into=t --encoding=morse",
    ],
)
def test_wrong_use_exits_2(quire, line):
    assert quire.refusal(*line.split(), status=2)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("sql -c SELEKT", "[42601]"),
        ("sql -c FLUSH --database=nowhere", "nowhere"),
        ("sql -f missing.sql", "missing.sql"),
        ("load missing.csv --into=t --create", "missing.csv"),
    ],
)
def test_a_refusal_exits_1(quire, line, named):
    assert named in quire.refusal(*line.split())


@pytest.mark.parametrize("flag", ["--cache-size", "--memory-limit"])
def test_the_help_gives_the_floor_of_a_size(program, flag):
    floor = re.search(r"at least \w+", program.refusal("serve", f"{flag}=1MiB", status=2))[0]
    described = program("serve", "-h").partition(f"{flag} <SIZE>")[2].partition("[default")[0]
    assert floor in " ".join(described.split())


def test_a_missing_password_is_asked_for_by_its_variable(quire):
    assert "QUIRE_PASSWORD" in quire.having(QUIRE_PASSWORD=None).refusal("sql", "-c", "SELECT 1")


def test_a_server_that_is_not_there_is_named(quire):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"grpc://127.0.0.1:{deaf.getsockname()[1]}"
        assert url in quire.refusal("sql", "--url", url, "-c", "SELECT 1")


def test_a_client_refuses_a_misspelt_variable_and_passes_over_a_node_s(quire):
    assert "QUIRE_DATABASE" in quire.having(QUIRE_DATABSE="d").refusal("sql", "-c", "SELECT 1", status=2)
    assert quire.having(QUIRE_MEMORY_LIMIT="64MiB", QUIRE_BIN="quire").records("SELECT 1 AS n") == [{"n": 1}]


@pytest.mark.parametrize("ending", ["?x=1", "#x"])
def test_a_store_s_url_ends_with_its_path(quire, ending):
    assert "no query or fragment" in quire.refusal("backup", (quire.folder / "copy").as_uri() + ending)
    assert not (quire.folder / "copy").exists()
