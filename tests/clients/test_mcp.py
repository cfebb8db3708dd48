"""MCP, with the official Python client: over HTTP, and through `quire mcp`."""

import asyncio

import pytest
import requests
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from client import refused
from doors import answer_of


@pytest.fixture(params=["http", "stdio"])
def session(request, doors, quire, db):
    """Calls a function with a client."""
    db.run(
        """CREATE TABLE "No""tes" (id int PRIMARY KEY, title text, body text, at vector(2))""",
        'DEFINE INDEX words ON "No""tes" FIELDS body SEARCH',
        """INSERT INTO "No""tes" VALUES (1, 'a', 'red fox', [1, 0]), (2, 'b', 'red red wine', [0, 1]),
           (3, 'c', 'sea', [1, 1])""",
    )

    async def over_stdio(work):
        server = StdioServerParameters(command=str(quire.binary), args=["mcp"], env=quire.environment)
        async with stdio_client(server) as streams, ClientSession(*streams) as client:
            await client.initialize()
            return await work(client)

    return doors.mcp if request.param == "http" else lambda work: asyncio.run(over_stdio(work))


@pytest.fixture
def tool(session):
    return lambda name, **arguments: answer_of(session(lambda client: client.call_tool(name, arguments)))


def test_the_tools_teach_time_and_search(session):
    tools = {tool.name: tool for tool in session(lambda client: client.list_tools()).tools}
    assert sorted(tools) == ["describe", "history", "query", "search", "write"]
    assert all(
        words in tools["query"].description for words in ("AS OF", "FOR VALID_TIME", "MATCHES", "search::hybrid")
    )
    assert [name for name, tool in tools.items() if not tool.annotations.read_only_hint] == ["write"]


def test_describe_search_write_and_history(tool):
    table = 'No"tes'
    assert [row[:2] for row in tool("describe")["rows"]] == [["table", table]]
    assert ["index", "words", 'FIELDS ("body") SEARCH'] in tool("describe", table=table)["rows"]
    found = tool("search", table=table, query="red'; DROP TABLE x")
    assert (found["columns"], [row[1] for row in found["rows"]]) == (
        ["_score", "id", "title", "body", "_source"],
        [2, 1],
    )
    assert [row[1] for row in tool("search", table=table, vector=[1, 0.1], limit=2)["rows"]] == [1, 3]
    assert tool("search", table=table, query="wine", vector=[0, 1])["rows"][0][1] == 2
    assert tool("search", table=table, query="red", as_of="2020-01-01")["rows"] == []
    [[count, commit]] = tool("write", sql='UPDATE "No""tes" SET title = $title WHERE id = 1', params={"title": "z"})[
        "rows"
    ]
    for key in (1, {"id": 1}):
        history = tool("history", table=table, key=key)
        versions = [dict(zip(history["columns"], row, strict=True)) for row in history["rows"]]
        assert [version["title"] for version in versions] == ["a", "a", "z"]
    assert (count, versions[-1]["_commit"], versions[-1]["_source"]) == (1, commit, "mcp")


@pytest.mark.parametrize(
    ("sql", "sqlstate"),
    [
        ('DELETE FROM "No""tes"', "25006"),
        ('DROP TABLE "No""tes"', "25006"),
        ("CREATE TABLE t AS SELECT 1", "25006"),
        ("COMPACT", "25006"),
        ("SET default_transaction_read_only = off", "0A000"),
        ("SELECT set_config('branch', 'other', false)", "0A000"),
        ("BEGIN READ WRITE", "0A000"),
        ('SELECT 1; DELETE FROM "No""tes"', "42601"),
    ],
)
def test_query_cannot_write(tool, db, sql, sqlstate):
    with refused(sqlstate):
        tool("query", sql=sql)
    assert (db.tables(), db.value('SELECT count(*) FROM "No""tes"')) == (['No"tes'], 3)


def test_a_result_is_capped_and_says_so(tool):
    assert "cut" not in tool("query", sql="SELECT value FROM generate_series(1, $1)", params=[200])
    endless = tool("query", sql="SELECT value FROM generate_series(1, 100000000000)")
    assert len(endless["rows"]) == 200 and "more than these 200 rows" in endless["cut"]
    wide = tool("query", sql="SELECT repeat('x', 30000) FROM generate_series(1, 3)")
    assert len(wide["rows"]) == 2 and "cut" in wide


def test_neither_a_stranger_nor_a_web_page_may_call(doors):
    ping, accepts = {"jsonrpc": "2.0", "id": 1, "method": "ping"}, {"Accept": "application/json, text/event-stream"}
    assert doors.post("/mcp", accepts, json=ping).status_code == 200
    assert doors.post("/mcp", accepts | {"Origin": "https://page.example"}, json=ping).status_code == 403
    assert requests.post(f"{doors.node.http}/mcp", headers=accepts, json=ping).status_code == 401
