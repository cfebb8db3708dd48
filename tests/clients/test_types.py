"""A value of every type comes back as it was sent."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from client import refused

TYPES = {
    "bool": (pa.bool_(), [True, False]),
    "int": (pa.int64(), [-(2**63), 2**63 - 1]),
    "float": (pa.float64(), [5e-324, -1.7976931348623157e308, math.inf]),
    "decimal(38,4)": (pa.decimal128(38, 4), [Decimal("-0.0001"), Decimal("9" * 34 + ".9999")]),
    "string": (pa.string(), ["", "it's \\ \n 雪 🦉"]),
    "bytes": (pa.binary(), [b"", bytes(range(256))]),
    "date": (pa.date32(), [date.min, date.max]),
    "timestamp": (pa.timestamp("us"), [datetime.min, datetime.max]),
    "timestamptz": (pa.timestamp("us", "UTC"), [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)]),
    "uuid": (pa.string(), ["0f8fad5b-d9cb-469f-a165-70867728950e"]),
    "json": (pa.string(), ['{"a":[1,null,"é"]}', "12345678901234567890123"]),
    "vector(3)": (pa.list_(pa.float32(), 3), [[0.5, -2.0, 1024.0]]),
    "int[]": (pa.list_(pa.int64()), [[1, None, 3], []]),
    "string[]": (pa.list_(pa.string()), [["a,b", "", "NULL"]]),
}


def assert_held_before_and_after_a_flush(db, values):
    for _ in range(2):
        assert db.table("SELECT v FROM t ORDER BY id")["v"].to_pylist() == values
        db.run("FLUSH")


@pytest.mark.parametrize("name", TYPES)
def test_a_parameter_keeps_its_value(db, name):
    values = [*TYPES[name][1], None]
    db.run(f"DEFINE TABLE t (id int PRIMARY KEY, v {name})")
    for row in enumerate(values):
        db.table("INSERT INTO t VALUES ($1, $2)", row)
    assert_held_before_and_after_a_flush(db, values)


@pytest.mark.parametrize("name", TYPES)
def test_an_ingested_column_keeps_its_values(db, name):
    arrow_type, values = TYPES[name][0], [*TYPES[name][1], None]
    db.run(f"DEFINE TABLE t (id int PRIMARY KEY, v {name})")
    db.ingest("t", pa.table({"id": range(len(values)), "v": pa.array(values, arrow_type)}), "append")
    assert_held_before_and_after_a_flush(db, values)


def test_ingest_creates_a_field_of_each_type(db):
    sent = pa.table({name: pa.array([values[0], None], arrow_type) for name, (arrow_type, values) in TYPES.items()})
    db.ingest("t", sent)
    assert db.table('SELECT * FROM t ORDER BY "int"').to_pylist() == sent.to_pylist()


@pytest.mark.parametrize(
    ("sent", "declared"),
    [
        (pa.array([-7], pa.int8()), "int"),
        (pa.array([2**32 - 1], pa.uint32()), "int"),
        (pa.array([0.25], pa.float32()), "float"),
        (pa.array(["x"], pa.large_string()), "string"),
        (pa.array(["x"], pa.string_view()), "string"),
        (pa.array(["x"]).dictionary_encode(), "string"),
        (pa.array([datetime(2020, 2, 29, 12)], pa.timestamp("ns")), "timestamp"),
        (pa.array([datetime(2020, 2, 29, tzinfo=UTC)], pa.timestamp("s", "+09:00")), "timestamptz"),
        (pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)), "vector(2)"),
        (pa.array([[1.0, 2.0]], pa.list_(pa.float64(), 2)), "vector(2)"),
    ],
    ids=lambda case: str(getattr(case, "type", case)),
)
def test_another_arrow_type_becomes_the_nearest_of_quires(db, sent, declared):
    db.ingest("t", pa.table({"v": sent}))
    assert db.table("SELECT v FROM t")["v"].to_pylist() == sent.to_pylist()
    assert declared in db.table("INFO FOR TABLE t")["definition"].to_pylist()


def test_ingested_text_is_parsed_into_a_json_field(db):
    db.run("DEFINE TABLE t (v json)")
    db.ingest("t", pa.table({"v": ['{"bird": {"name": "wren"}}']}), "append")
    assert db.value("SELECT v->'bird'->>'name' FROM t") == "wren"


@pytest.mark.parametrize(
    ("declared", "sent"),
    [
        ("json", pa.array(['{"open": '])),
        ("uuid", pa.array(["not-a-uuid"])),
        ("int", pa.array([2**63], pa.uint64())),
        ("decimal(3,1)", pa.array([Decimal("100.0")])),
        ("vector(3)", pa.array([[1.0, 2.0]])),
        ("date", pa.array([3_000_000], pa.date32())),
    ],
    ids=lambda case: str(getattr(case, "type", case)),
)
def test_a_value_that_its_field_cannot_hold_is_refused(db, declared, sent):
    db.run(f"DEFINE TABLE t (v {declared})")
    with refused("22"):
        db.ingest("t", pa.table({"v": sent}), "append")
    with refused("22"):
        db.table("INSERT INTO t VALUES ($1)", pa.record_batch({"0": sent}))
    assert db.rows("SELECT * FROM t") == []
