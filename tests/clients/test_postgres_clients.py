"""Real clients of PostgreSQL, unchanged."""

import asyncio
import json
import shutil
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import asyncpg
import numpy
import pandas
import pgvector.asyncpg
import pgvector.psycopg
import pytest
import sqlalchemy as sa
from pgvector.sqlalchemy import VECTOR
from sqlalchemy import orm

from doors import BOOKS, installed, output

HERE = Path(__file__).parent


def psql(doors, *commands, stdin=""):
    flags = ["--no-psqlrc", "--no-align", "--set=ON_ERROR_STOP=1", *(f"--command={command}" for command in commands)]
    return output(installed("bin/psql"), *flags, stdin=stdin, **doors.variables).splitlines()


@pytest.fixture
def engine(doors):
    place = {"username": doors.user, "password": doors.password, "host": doors.host, "port": int(doors.port)}
    made = sa.create_engine(sa.URL.create("postgresql+psycopg", database=doors.database, **place))
    yield made
    made.dispose()


def test_psql_describes(doors, pg):
    pg.execute(BOOKS + "; DEFINE POLICY affordable ON books FOR SELECT USING (price < 100)")
    assert psql(doors, r"\d")[2:-1] == ["public|books|table|root", "public|cheap|view|root"]
    assert psql(doors, r"\dt")[2:-1] == ["public|books|table|root"]
    assert [line.split("|")[1] for line in psql(doors, r"\di")[2:-1]] == [
        "books_isbn_key",
        "books_pkey",
        "by_place",
        "by_title",
    ]
    assert psql(doors, r"\d books")[2:] == [
        "id|bigint||not null|nextval('books_id_seq'::regclass)",
        "title|character varying(80)||not null|",
        "price|numeric(9,2)|||0",
        "tags|text[]|||",
        "isbn|text|||",
        "at|vector(2)|||",
        "Indexes:",
        '    "books_pkey" PRIMARY KEY, btree (id)',
        '    "books_isbn_key" UNIQUE CONSTRAINT, btree (isbn)',
        '    "by_place" hnsw (at vector_cosine_ops)',
        '    "by_title" btree (title)',
        "Check constraints:",
        '    "books_price_check" CHECK (price >= 0)',
        "Policies:",
        '    POLICY "affordable" FOR SELECT',
        "      USING (price < 100)",
    ]
    assert "SELECT id, title FROM books WHERE price < 10;" in psql(doors, r"\d+ cheap")
    assert 'btree, for table "public.books"' in psql(doors, r"\d by_title")
    assert any(line.startswith(f"{doors.database}|root|UTF8|") for line in psql(doors, r"\l"))
    assert "root|Superuser, Create role, Create DB, Bypass RLS" in psql(doors, r"\du")
    assert psql(doors, r"\dn")[2:-1] == ["public|root", "system|root"]
    for command in (r"\d+ books", r"\dt+", r"\dv", r"\du+", r"\df", r"\d system.audit", r"\conninfo"):
        assert psql(doors, command), command


def test_psql_copies_a_file_both_ways(doors, pg, tmp_path):
    pg.execute("CREATE TABLE t (k int PRIMARY KEY, s text)")
    (tmp_path / "in.csv").write_text('k,s\n1,"a, b"\n2,\n')
    copied = psql(
        doors, rf"\copy t FROM '{tmp_path}/in.csv' CSV HEADER", rf"\copy t TO '{tmp_path}/out.csv' CSV HEADER"
    )
    assert copied == ["COPY 2", "COPY 2"]
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "in.csv").read_text()
    assert psql(doors, stdin="COPY t FROM stdin;\n3\tc\n\\.\nSELECT count(*) FROM t;")[:3] == ["COPY 1", "count", "3"]


@pytest.mark.parametrize("mode", ["simple", "extended", "prepared"])
def test_pgbench_fills_its_tables_and_keeps_its_books(doors, pg, mode):
    pgbench = installed("bin/pgbench")
    output(pgbench, "--initialize", "--quiet", **doors.variables)
    report = output(
        pgbench, "--client=2", "--transactions=10", "--max-tries=100", f"--protocol={mode}", **doors.variables
    )
    assert "actually processed: 20/20" in report
    sums = ("abalance) FROM pgbench_accounts", "bbalance) FROM pgbench_branches", "delta) FROM pgbench_history")
    assert len(set(pg.execute("SELECT " + ", ".join(f"(SELECT sum({of})" for of in sums)).fetchone())) == 1
    assert pg.execute("SELECT count(*) FROM pgbench_history").fetchone() == (20,)


def test_asyncpg(doors):
    row = (1, Decimal("12.50"), UUID(int=7), datetime(2024, 1, 1, tzinfo=UTC), [1, None], '{"a": 1}', b"\0", 0.5, True)

    async def work():
        async with asyncpg.create_pool(database=doors.database, min_size=1, **doors.place) as pool:
            await pool.execute("""CREATE TABLE t (k int PRIMARY KEY, d numeric(9,2), u uuid, at timestamptz, ns int[],
                                  j jsonb, y bytea, f float, b bool)""")
            assert await pool.execute("INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)", *row) == "INSERT 0 1"
            assert tuple(await pool.fetchrow("SELECT * FROM t WHERE k = ANY($1) AND d > $2", [1, 2], Decimal(1))) == row
            with pytest.raises(asyncpg.UniqueViolationError):
                await pool.executemany("INSERT INTO t (k) VALUES ($1)", [(2,), (1,)])
            await pool.copy_records_to_table(
                "t", records=[(key, Decimal(key)) for key in range(2, 300)], columns=["k", "d"]
            )
            async with pool.acquire() as held:
                async with held.transaction(isolation="repeatable_read", readonly=True):
                    assert [found["k"] async for found in held.cursor("SELECT k FROM t ORDER BY k")] == [*range(1, 300)]
                assert len(await held.fetchrow("SELECT * FROM t WHERE k = $1", 1)) == 9
                await held.execute("ALTER TABLE t ADD v vector(2) DEFAULT '[1,2]'")
                await pgvector.asyncpg.register_vector(held)
                assert (await held.fetchrow("SELECT * FROM t WHERE k = $1", 1))["v"].to_list() == [1, 2]
                assert await held.fetchval("SELECT v <-> $1 FROM t WHERE k = 1", [4, 6]) == 5

    asyncio.run(work())


def test_sqlalchemy_reflects(engine, pg):
    pg.execute(BOOKS)
    inspector = sa.inspect(engine)
    assert (inspector.get_table_names(), inspector.get_view_names()) == (["books"], ["cheap"])
    assert inspector.has_table("books") and not inspector.has_table("nothing")
    assert "price < 10" in inspector.get_view_definition("cheap")
    books = sa.Table("books", sa.MetaData(), autoload_with=engine)
    assert [(column.name, column.type.compile(engine.dialect), column.nullable) for column in books.columns] == [
        ("id", "BIGINT", False),
        ("title", "VARCHAR(80)", False),
        ("price", "NUMERIC(9, 2)", True),
        ("tags", "TEXT[]", True),
        ("isbn", "TEXT", True),
        ("at", "VECTOR(2)", True),
    ]
    assert books.primary_key.columns.keys() == ["id"] and books.c.id.autoincrement is True
    assert {index.name: index.columns.keys() for index in books.indexes} == {"by_title": ["title"], "by_place": ["at"]}
    assert [unique["column_names"] for unique in inspector.get_unique_constraints("books")] == [["isbn"]]
    assert [check["sqltext"] for check in inspector.get_check_constraints("books")] == ["price >= 0"]


def test_sqlalchemys_orm(engine):
    class Base(orm.DeclarativeBase):
        pass

    class Note(Base):
        __tablename__ = "notes"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        body: orm.Mapped[str] = orm.mapped_column(sa.String(40), index=True)
        made: orm.Mapped[datetime] = orm.mapped_column(server_default=sa.func.now())
        extra: orm.Mapped[dict | None] = orm.mapped_column(sa.JSON)
        at = orm.mapped_column(VECTOR(2))

    for _ in range(2):
        Base.metadata.create_all(engine)
    with orm.Session(engine) as work:
        work.add_all(notes := [Note(body=f"note {n}", extra={"n": n}, at=[n, 1]) for n in range(3)])
        work.commit()
        assert [note.id for note in notes] == [1, 2, 3] and notes[0].made
        notes[0].body = "changed"
        work.delete(notes[1])
        work.commit()
        nearest = work.scalars(sa.select(Note).order_by(Note.at.l2_distance([0, 0])).limit(5))
        assert [(note.body, note.extra) for note in nearest] == [("changed", {"n": 0}), ("note 2", {"n": 2})]
        assert work.scalar(sa.select(sa.exists().where(Note.body.like("note%"))))
    Base.metadata.drop_all(engine)
    assert sa.inspect(engine).get_table_names() == []


def test_pandas(engine):
    frame = pandas.DataFrame(
        {"n": [1, 2], "Name": ["a", None], "x": [0.5, None], "on": pandas.to_datetime(["2024-01-02"] * 2)}
    )
    for how in ({}, {"if_exists": "replace", "method": "multi"}):
        frame.to_sql("frames", engine, index=False, **how)
    read = pandas.read_sql_table("frames", engine).sort_values("n", ignore_index=True)
    pandas.testing.assert_frame_equal(read, frame, check_dtype=False)
    assert pandas.read_sql("SELECT sum(n) AS n FROM frames", engine).n.tolist() == [3]


def test_pgvector(pg):
    pg.execute("CREATE EXTENSION IF NOT EXISTS vector")
    pgvector.psycopg.register_vector(pg)
    pg.execute("CREATE TABLE items (id bigserial PRIMARY KEY, embedding vector(3))")
    pg.execute("CREATE INDEX near ON items USING hnsw (embedding vector_l2_ops) WITH (m = 16, ef_construction = 64)")
    points = numpy.array([[1, 1, 1], [2, 2, 2], [1, 1.5, 1e-7]], dtype=numpy.float32)
    pg.execute("INSERT INTO items (embedding) VALUES (%t), (%b)", list(points[:2]))
    with pg.cursor().copy("COPY items (embedding) FROM STDIN WITH (FORMAT BINARY)") as copy:
        copy.set_types(["vector"])
        copy.write_row([points[2]])
    for binary in (False, True):
        found = pg.execute("SELECT embedding FROM items ORDER BY id", binary=binary)
        assert [vector.to_list() for (vector,) in found] == points.tolist()
    pg.execute("SET hnsw.ef_search = 100; SET approximate = on")
    nearest = "SELECT embedding::text FROM items ORDER BY embedding <-> %s LIMIT 2"
    assert pg.execute(nearest, [points[0]]).fetchall() == [("[1,1,1]",), ("[1,1.5,1e-07]",)]
    assert "vector index near" in str(pg.execute(f"EXPLAIN {nearest}", [points[0]]).fetchall())
    sql = "SELECT '[1,2]'::vector::text, l2_distance('[0,0]', '[3,4]'::vector), vector_dims(embedding) FROM items"
    assert pg.execute(sql).fetchone() == ("[1,2]", 5, 3)


def test_jdbc(doors, pg):
    pg.execute(BOOKS)
    java = shutil.which("java") or pytest.skip("there is no java on PATH")
    command = [
        java,
        "-Duser.timezone=Asia/Tokyo",
        "-Dfile.encoding=UTF-8",
        "-cp",
        installed("postgresql.jar"),
        HERE / "Jdbc.java",
    ]
    assert output(*command, LC_ALL="C.UTF-8", **doors.variables).splitlines() == [
        "tables: books TABLE, cheap VIEW",
        "columns: id bigserial 19 YES, title varchar 80 NO, price numeric 9 NO, tags _text 2147483647 NO, "
        "isbn text 2147483647 NO, at vector 2147483647 NO",
        "key: id 1",
        "indexes: books_isbn_key isbn, books_pkey id, by_place at, by_title title",
        "schemas: information_schema, pg_catalog, public, system",
        "foreign keys: ",
        "batch: 300 rows, last key 300",
        "fetched: 300 rows, 44850.00",
        "values: 2024-02-29 2024-02-29 23:30:00.5 [a, b] [1,2]",
        "rolled back: 23505, 300 rows",
    ]


def test_node(doors):
    node = shutil.which("node") or pytest.skip("there is no node on PATH")
    printed = output(
        node, HERE / "pg.cjs", NODE_PATH=installed("node_modules/pg").parent, TZ="Asia/Tokyo", **doors.variables
    )
    row = {"k": "1", "s": "é'", "at": "2024-01-02T03:04:05.678Z", "plain": "2024-01-02T03:04:05.678Z"}
    row |= {"j": {"a": [1]}, "tags": ["x", None, "y,z"], "y": {"type": "Buffer", "data": [0, 255]}, "b": True}
    assert json.loads(printed) == {"rows": [row], "updated": 1, "code": "23505", "named": ["1", "1"], "several": 2}
