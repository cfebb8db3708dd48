"""The HTTP API."""

import gzip
import io
import json
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import requests

from doors import Doors, output
from program import wait_for
from test_postgres import SLOW

CSV = {"Content-Type": "text/csv"}
ROWS = "/v1/tables/t/rows"


def sql(doors, text, params=None, **headers):
    return doors.post("/v1/sql", headers, json={"sql": text, "params": params})


def problem(reply):
    assert reply.headers["Content-Type"] == "application/problem+json"
    found = reply.json()
    assert found["status"] == reply.status_code and found["detail"].startswith(f"[{found['sqlstate']}] ")
    return reply.status_code, found["sqlstate"]


def parquet(columns):
    pyarrow.parquet.write_table(pa.table(columns), written := io.BytesIO())
    return written.getvalue()


@pytest.fixture
def table(db):
    db.run("CREATE TABLE t (k int PRIMARY KEY, s text)")


def test_every_type_makes_the_round_trip(doors, db):
    db.run("""CREATE TABLE t (i int, f float, d decimal(30,10), s text, y bytes, at timestamptz, u uuid, j json,
              v vector(2), ns int[])""")
    row = (
        '[-9223372036854775808,0.1,12345678901234567890.0123456789,"é\\n","\\\\x00ff","2024-01-02 03:04:05.600+00:00",'
    )
    row += '"00000000-0000-0000-0000-000000000007",{"a":[1]},[1.5,2],[1,null]]'
    body = f'{{"sql": "INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", "params": {row}}}'
    assert doors.post("/v1/sql", {"Content-Type": "application/json"}, data=body.encode()).json()["columns"] == [
        "count",
        "commit_id",
    ]
    assert sql(doors, "SELECT * FROM t WHERE i < $low", {"low": 0}).text.endswith(f'"rows":[{row}]}}\n')


def test_accept_picks_the_format_and_text_stays_text(doors):
    asked = 'SELECT $1 AS "=a", 2 AS b', ['=HYPERLINK("x")\n<script>']
    assert sql(doors, *asked, Accept="text/csv").text == '\'=a,b\n"\'=HYPERLINK(""x"")\n<script>",2\n'
    assert json.loads(sql(doors, *asked, Accept="application/x-ndjson").text) == {"=a": asked[1][0], "b": 2}
    arrow = sql(doors, *asked, Accept="application/vnd.apache.arrow.stream")
    assert pa.ipc.open_stream(arrow.content).read_all().to_pylist() == [{"=a": asked[1][0], "b": 2}]
    assert arrow.headers["X-Content-Type-Options"] == "nosniff"
    assert problem(sql(doors, *asked, Accept="text/html")) == (406, "0A000")


def test_a_result_is_streamed_and_a_late_error_leaves_it_unfinished(doors):
    endless = doors.post("/v1/sql", json={"sql": "SELECT value FROM generate_series(1, 100000000000)"}, stream=True)
    assert next(endless.iter_content(32)).startswith(b'{"columns":["value"],"rows":[[')
    endless.close()
    assert len(sql(doors, "SELECT value FROM generate_series(1, 100000)").json()["rows"]) == 100_000
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        sql(doors, "SELECT 1 / (value - 900000) FROM generate_series(1, 900000)")


def test_each_refusal_is_a_problem_with_the_fitting_status(doors, table):
    sql(doors, "INSERT INTO t VALUES (1)")
    statements = {
        "SELEC 1": (400, "42601"),
        "SELECT 1 / (k - 1) FROM t": (400, "22012"),
        "SELECT $1": (400, "42P02"),
        "BEGIN": (400, "0A000"),
        "SET source = 'x'": (400, "0A000"),
        "COPY t FROM STDIN": (400, "0A000"),
        "INSERT INTO t VALUES (1)": (409, "23505"),
        "SELECT " + " " * (16 << 20): (413, "54000"),
    }
    assert [problem(sql(doors, text)) for text in statements] == list(statements.values())
    assert problem(sql(doors.new_user("ada"), "SELECT * FROM t")) == (403, "42501")
    assert problem(sql(doors.of("root", "wrong"), "SELECT 1")) == (401, "28P01")
    assert problem(sql(doors, SLOW, **{"X-Quire-Statement-Timeout": "50ms"})) == (504, "57014")
    assert problem(doors.post("/v1/sql", json={"query": "SELECT 1"})) == (400, "08P01")
    assert problem(doors.post("/v1/sql", data={"sql": "SELECT 1"})) == (415, "0A000")
    assert problem(doors.post("/v1/tables/none/rows", CSV, data="k\n1")) == (404, "42P01")
    assert problem(doors.post(f"{ROWS}?upsrt=true", CSV, data="k\n1")) == (400, "22023")
    assert problem(doors.post("/v2")) == (404, "08P01")
    anonymous = requests.post(f"{doors.node.http}/v1/sql", json={"sql": "SELECT 1"})
    assert problem(anonymous) == (401, "28P01") and anonymous.headers["WWW-Authenticate"].startswith("Basic")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/csv", "Stock\n\n K ;S\r\n1;é\r\n2;\r\n".encode()),
        ("text/csv; charset=windows-1252", "k,s\n1,é\n2,\n".encode("cp1252")),
        ("text/tab-separated-values", "k\ts\n1\té\n2\t\n".encode("utf-16")),
        ("application/json", '[{"k": 1, "s": "é"}, {"k": 2}]'.encode()),
        ("application/x-ndjson", '{"k": 1, "s": "é"}\n{"k": 2}\n'.encode()),
        ("application/vnd.apache.parquet", parquet({"k": [1, 2], "s": ["é", None]})),
    ],
)
@pytest.mark.parametrize("packing", [None, "encoding", "file"])
def test_an_upload_takes_what_load_does(doors, db, table, kind, body, packing):
    headers = {"Content-Type": kind} | ({"Content-Encoding": "gzip"} if packing == "encoding" else {})
    body = gzip.compress(body) if packing else body
    reply = doors.post(ROWS, headers, data=iter([body[:9], body[9:]])).json()
    assert db.rows("SELECT k, s, _commit, _source FROM t ORDER BY k") == [
        (1, "é", reply["commit_id"], "http"),
        (2, None, reply["commit_id"], "http"),
    ]
    assert reply["count"] == 2


def test_an_upload_creates_upserts_and_repeats_once(doors, db):
    days = "K,day\n1,01/02/2024\n"
    assert "--date-format" in doors.post(f"{ROWS}?create=true", CSV, data=days).json()["detail"]
    once = CSV | {"X-Quire-Idempotency-Key": "once"}
    first, again = (doors.post(f"{ROWS}?create=true&key=k&date-format=dmy", once, data=days).json() for _ in range(2))
    assert first == again
    assert doors.post(f"{ROWS}?upsert=true", json=[{"k": 1, "day": "2025-01-01"}, {"k": 2}]).json()["count"] == 2
    assert db.rows("SELECT k, day::text FROM t ORDER BY k") == [(1, "2025-01-01"), (2, None)]


def test_a_refused_upload_names_its_line_and_loads_nothing(doors, db, table):
    assert 'line 3: field "k"' in doors.post(ROWS, CSV, data="k,s\n1,a\nx,b\n").json()["detail"]
    assert problem(doors.post(ROWS, CSV, data=gzip.compress(b"k\n1\n2\n")[:-3])) == (400, "22P04")
    assert problem(doors.post(ROWS, CSV, data=gzip.compress(gzip.compress(b"k\n1\n")))) == (400, "22P04")
    head = "".join(f"{name}: {value}\r\n" for name, value in (doors.headers | CSV).items())
    for length, status in [(1000, b"400"), (2**40, b"413")]:
        with socket.create_connection(doors.node.http.removeprefix("http://").split(":")) as raw:
            raw.sendall(f"POST {ROWS} HTTP/1.1\r\nHost: x\r\n{head}Content-Length: {length}\r\n\r\nk\n1\n".encode())
            if length == 1000:
                raw.shutdown(socket.SHUT_WR)
            assert raw.recv(12)[9:] in (status, b"" if length == 1000 else status)
    assert db.value("SELECT count(*) FROM t") == 0


def test_a_packed_body_is_limited_by_its_unpacked_size(doors):
    packed = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    assert doors.post("/v1/sql", packed, data=gzip.compress(b'{"sql": "SELECT 1"}')).json()["rows"] == [[1]]
    assert problem(doors.post("/v1/sql", packed, data=gzip.compress(b" " * (1 << 20)) * 129)) == (413, "54000")


def test_a_client_that_leaves_cancels_its_query(doors, db):
    entry = "SELECT sqlstate FROM system.audit WHERE statement = ? AND database_name = current_database()"
    with closing(HTTPConnection(doors.node.http.removeprefix("http://"))) as link:
        link.request("POST", "/v1/sql", json.dumps({"sql": SLOW}), doors.headers | {"Content-Type": "application/json"})
        wait_for(lambda: db.rows(entry, [SLOW]) == [(None,)], "the query to start")
    wait_for(lambda: db.rows(entry, [SLOW]) == [("57014",)], "the query to be cancelled")


def test_the_api_keeps_to_its_openapi_document(node, tmp_path):
    doors = Doors(node)
    sql(doors, "DEFINE COLLECTION t")
    (tmp_path / "settings.toml").write_text('[parameters]\n"path.table" = "t"\n')
    # The schema cannot say which texts are statements or files, and each wrong login would be kept waiting.
    report = output(
        Path(sys.executable).with_name("schemathesis"),
        f"--config-file={tmp_path}/settings.toml",
        "run",
        f"{node.http}/openapi.json",
        f"--header=Authorization: {doors.headers['Authorization']}",
        "--exclude-checks=positive_data_acceptance,ignored_auth",
        "--max-examples=40",
        "--seed=1",
        "--generation-database=none",
        folder=tmp_path,
    )
    assert "Tested: 5" in report


def test_an_upload_is_checked_before_its_body_and_a_bad_body_is_audited(doors, db):
    ada, csv = doors.new_user("ada"), {"Content-Type": "text/csv"}
    db.run("CREATE TABLE t (k int)", f"GRANT SELECT ON t TO {ada.user}")
    for caller, path, status in ((ada, "t/rows", 403), (ada, "u/rows?create=true", 403), (doors, "t/rows", 400)):
        assert caller.post(f"/v1/tables/{path}", csv, data=b"\x1f\x8b broken").status_code == status
    entries = "SELECT count(*) FROM system.audit WHERE statement LIKE 'COPY%' AND database_name = current_database()"
    assert db.rows(entries) == [(3,)]


def test_surplus_parameters_are_only_counted(doors):
    refusal = doors.post("/v1/sql", json={"sql": "SELECT $1", "params": [1] * 1_000_000}).json()
    assert refusal["detail"] == "[42P02] the statement has 1 parameters, and 1000000 were given"


def test_an_upload_with_a_refused_setting_is_audited_once(doors, db):
    db.run("DEFINE TABLE t (n int)")
    ada = doors.new_user("ada")
    assert ada.post("/v1/tables/t/rows", {"x-quire-act-as": "root"}, json=[{"n": 1}]).status_code == 403
    entries = db.rows("SELECT statement, sqlstate FROM system.audit WHERE principal = ?", [ada.user])
    assert entries == [('COPY "t" FROM STDIN', "42501")]


def test_what_a_request_gives_is_used_or_refused(doors):
    for path in ("/v1/sql?database=other", "/mcp?database=other"):
        assert problem(doors.post(path, json={"sql": "SELECT 1"})) == (400, "22023")
    assert problem(sql(doors, "SELECT $a", {"a": 1, "b": 2})) == (400, "42P02")


def test_the_usual_idempotency_header_makes_a_repeat_write_once(doors, db):
    db.run("CREATE TABLE t (k int)")
    first, again = (sql(doors, "INSERT INTO t VALUES (1)", **{"Idempotency-Key": "once"}).json() for _ in range(2))
    assert first == again and db.value("SELECT count(*) FROM t") == 1
