"""The ADBC Flight SQL driver, as an application uses it."""

import base64

import pytest
from adbc_driver_flightsql import DatabaseOptions, dbapi

from program import PASSWORD


def basic(password=PASSWORD):
    return "Basic " + base64.b64encode(f"root:{password}".encode()).decode()


def header(name):
    """The driver's option that sends `x-quire-NAME`."""
    return f"{DatabaseOptions.RPC_CALL_HEADER_PREFIX.value}x-quire-{name}"


def refused(sqlstate):
    """Expects an error whose SQLSTATE starts with this."""
    return pytest.raises(Exception, match=rf"\[{sqlstate}\w{{{5 - len(sqlstate)}}}\] ")


class Client:
    def __init__(
        self, url, database=None, *, user="root", password=PASSWORD, handshake=True, options=None, autocommit=True
    ):
        login = {"username": user, "password": password}
        if not handshake:
            login = {DatabaseOptions.AUTHORIZATION_HEADER.value: basic(password)}
        place = {header("database"): database} if database else {}
        self.adbc = dbapi.connect(url, db_kwargs=login | place | (options or {}), autocommit=autocommit)

    def table(self, sql, parameters=None):
        with self.adbc.cursor() as cursor:
            cursor.execute(sql, parameters)
            return cursor.fetch_arrow_table()

    def rows(self, sql, parameters=None):
        return list(zip(*(column.to_pylist() for column in self.table(sql, parameters).columns), strict=True))

    def value(self, sql, parameters=None):
        [(value,)] = self.rows(sql, parameters)
        return value

    def run(self, *statements):
        for sql in statements:
            self.table(sql)

    def ingest(self, table, rows, mode="create"):
        with self.adbc.cursor() as cursor:
            return cursor.adbc_ingest(table, rows, mode)

    def tables(self):
        return sorted(self.table("INFO FOR DATABASE")["name"].to_pylist())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.adbc.close()
