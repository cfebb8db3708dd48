"""The queries of catalog_queries.toml."""

import re
import tomllib
from pathlib import Path

import psycopg
import pytest

from doors import BOOKS, Doors

CASES = tomllib.loads((Path(__file__).parent / "catalog_queries.toml").read_text())
SECRETS = re.compile("books|cheap|by_title|by_place|affordable|isbn|price")


@pytest.fixture(scope="module")
def shop(shared_node, root):
    root.run("DEFINE DATABASE shop")
    doors = Doors(shared_node, "shop")
    with doors.postgres() as pg:
        pg.execute(BOOKS + "; DEFINE POLICY affordable ON books FOR SELECT USING (price < 100)")
        yield doors, pg, dict(pg.execute("SELECT '@' || relname, oid FROM pg_class").fetchall())


def answer(pg, oids, case):
    """Each row as a line, or else the SQLSTATE."""
    sql = re.sub(r"@\w+", lambda name: str(oids[name[0]]), case["sql"])
    parameters = [oids.get(value, value) for value in case.get("parameters", [])]
    try:
        rows = psycopg.RawCursor(pg).execute(sql, parameters or None).fetchall()
    except psycopg.Error as refusal:
        return [refusal.sqlstate]
    lines = ["|".join("" if value is None else str(value) for value in row) for row in rows]
    return [line.replace(str(oids["@books"]), "@books") for line in lines]


@pytest.mark.parametrize("name", CASES)
def test_a_clients_query_has_its_answer(shop, name):
    (_, pg, oids), case = shop, CASES[name]
    lines = answer(pg, oids, case)
    assert case["among"] in lines if "among" in case else lines == case["rows"]


def test_a_user_is_told_only_of_what_she_may_use(shop):
    doors, pg, oids = shop
    ada = doors.new_user("ada")
    with ada.postgres() as own:
        told = {name: answer(own, oids, case) for name, case in CASES.items()}
        assert {name: lines for name, lines in told.items() if SECRETS.search(" ".join(lines))} == {}
        pg.execute(f"GRANT SELECT ON books TO {ada.user}")
        for name in (r"psql: \dt", "SQLAlchemy: columns", "JDBC: getIndexInfo"):
            assert told[name] == [] and answer(own, oids, CASES[name]) == CASES[name]["rows"]
        assert answer(own, oids, CASES["SQLAlchemy: a view's query"]) == []
