"""One way to run a statement through each door, as one user of one database."""

import asyncio
import base64
import json
import os
import re
import subprocess
from pathlib import Path

import psycopg
import pytest
import requests
from mcp import ClientSession
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

from client import Client
from program import PASSWORD, PATIENCE_SECONDS

DOORS = ["flight-sql", "postgres", "http", "grpc", "mcp"]
BOOKS = """
    CREATE TABLE books (id serial PRIMARY KEY, title varchar(80) NOT NULL, price numeric(9,2) DEFAULT 0
        CHECK (price >= 0), tags text[], isbn text UNIQUE, at vector(2));
    CREATE INDEX by_title ON books (title);
    CREATE INDEX by_place ON books USING hnsw (at vector_cosine_ops);
    CREATE VIEW cheap AS SELECT id, title FROM books WHERE price < 10"""


class Refusal(Exception):
    pass


def installed(path):
    """A file that tests/programs installs."""
    found = Path(os.environ.get("CLIENT_PROGRAMS", "missing")) / path
    return found if found.exists() else pytest.skip(f"CLIENT_PROGRAMS has no {path}; see tests/programs")


def run(*command, stdin="", folder=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command,
        input=stdin,
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE_SECONDS,
    )


def output(*command, **how):
    ended = run(*command, **how)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def documents(text):
    """The JSON documents that follow each other in the text."""
    text, found = text.strip(), []
    while text:
        document, end = json.JSONDecoder().raw_decode(text)
        found.append(document)
        text = text[end:].strip()
    return found


def grpc_value(value):
    match value:
        case {"int": digits}:
            return int(digits)
        case {"json": text}:
            return json.loads(text)
        case {"list": row}:
            return grpc_row(row)
        case {"vector": vector}:
            return vector["values"]
    return next(iter(value.values()), None)


def grpc_row(row):
    return [grpc_value(value) for value in row.get("values", [])]


class Doors:
    def __init__(self, node, database="default", user="root", password=PASSWORD):
        self.node, self.database, self.user, self.password = node, database, user, password
        self.host, self.port = node.pg.rsplit(":", 1)
        login = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
        self.headers = {"Authorization": login, "X-Quire-Database": database}

    def of(self, user, password=PASSWORD):
        return Doors(self.node, self.database, user, password)

    def new_user(self, name, clauses=""):
        """Users belong to the cluster, so the name starts with the database's."""
        self.rows("postgres", f"DEFINE USER {self.database}_{name} PASSWORD '{PASSWORD}' {clauses}")
        return self.of(f"{self.database}_{name}")

    @property
    def place(self):
        return {"host": self.host, "port": self.port, "user": self.user, "password": self.password}

    @property
    def variables(self):
        """As libpq and node's pg read them."""
        return {f"PG{name.upper()}": value for name, value in (self.place | {"database": self.database}).items()}

    def postgres(self, **how):
        return psycopg.connect(**self.place | {"dbname": self.database, "autocommit": True} | how)

    def post(self, path, headers=None, **how):
        headers = self.headers | (headers or {})
        return requests.post(self.node.http + path, headers=headers, timeout=PATIENCE_SECONDS, **how)

    def grpcurl(self, method, *flags):
        headers = [f"-H={name}: {value}" for name, value in self.headers.items()]
        address = self.node.url.split("://")[1]
        return [
            installed("bin/grpcurl"),
            *(flags or ["-plaintext"]),
            *headers,
            "-d=@",
            address,
            f"quire.v1.Quire/{method}",
        ]

    def grpc(self, method, *messages, flags=()):
        ended = run(*self.grpcurl(method, *flags), stdin="\n".join(map(json.dumps, messages)))
        if ended.returncode:
            raise Refusal(ended.stderr)
        return documents(ended.stdout)

    def mcp(self, work):
        async def session():
            async with (
                create_mcp_http_client(headers=self.headers) as http,
                streamable_http_client(f"{self.node.http}/mcp", http_client=http) as streams,
                ClientSession(*streams[:2]) as client,
            ):
                await client.initialize()
                return await work(client)

        return asyncio.run(session())

    def tool(self, name, **arguments):
        return answer_of(self.mcp(lambda client: client.call_tool(name, arguments)))

    def rows(self, door, sql, **settings):
        """The statement's rows, as lists."""
        own = self.of(self.user, self.password)
        own.headers = self.headers | {f"x-quire-{name.replace('_', '-')}": value for name, value in settings.items()}
        match door:
            case "flight-sql":
                options = {
                    f"adbc.flight.sql.rpc.call_header.{name}": value for name, value in list(own.headers.items())[2:]
                }
                with Client(
                    self.node.url, self.database, user=self.user, password=self.password, options=options
                ) as db:
                    return [list(row) for row in db.rows(sql)]
            case "postgres":
                with self.postgres(options=" ".join(f"-c {name}={value}" for name, value in settings.items())) as pg:
                    cursor = pg.execute(sql)
                    return [list(row) for row in cursor] if cursor.description else []
            case "http":
                reply = own.post("/v1/sql", json={"sql": sql})
                if not reply.ok:
                    raise Refusal(reply.json()["detail"])
                return reply.json()["rows"]
            case "grpc":
                return [grpc_row(row) for reply in own.grpc("Execute", {"sql": sql}) for row in reply.get("rows", [])]
            case "mcp":
                return own.tool("write", sql=sql)["rows"]

    def answer(self, door, sql):
        """The rows, or the refusal's own words."""
        try:
            return self.rows(door, sql)
        except Exception as refusal:
            return re.search(r"\[\w{5}\] .*", str(refusal))[0].split(" (InvalidArgument")[0]


def answer_of(result):
    [content] = result.content
    if result.is_error:
        raise Refusal(content.text)
    return json.loads(content.text)
