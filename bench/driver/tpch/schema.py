"""The eight tables, in types that every system reads alike: Quire's `int` has 64 bits, so all get `bigint`."""

from dataclasses import dataclass

INT, DECIMAL, DATE, TEXT = "bigint", "decimal(15,2)", "date", "text"


@dataclass(frozen=True)
class Table:
    name: str
    key: str
    columns: dict[str, str]

    def create(self, with_key: bool = True) -> str:
        parts = [f"{name} {kind} NOT NULL" for name, kind in self.columns.items()]
        if with_key:
            parts.append(f"PRIMARY KEY ({self.key})")
        return f"CREATE TABLE {self.name} ({', '.join(parts)})"

    def copy(self) -> str:
        return f"COPY {self.name} FROM STDIN (FORMAT csv, HEADER, FREEZE)"

    def add_key(self) -> str:
        return f"ALTER TABLE {self.name} ADD PRIMARY KEY ({self.key})"


REGION = Table("region", "r_regionkey", {"r_regionkey": INT, "r_name": TEXT, "r_comment": TEXT})
NATION = Table("nation", "n_nationkey", {"n_nationkey": INT, "n_name": TEXT, "n_regionkey": INT, "n_comment": TEXT})
SUPPLIER = Table(
    "supplier",
    "s_suppkey",
    {
        "s_suppkey": INT,
        "s_name": TEXT,
        "s_address": TEXT,
        "s_nationkey": INT,
        "s_phone": TEXT,
        "s_acctbal": DECIMAL,
        "s_comment": TEXT,
    },
)
CUSTOMER = Table(
    "customer",
    "c_custkey",
    {
        "c_custkey": INT,
        "c_name": TEXT,
        "c_address": TEXT,
        "c_nationkey": INT,
        "c_phone": TEXT,
        "c_acctbal": DECIMAL,
        "c_mktsegment": TEXT,
        "c_comment": TEXT,
    },
)
PART = Table(
    "part",
    "p_partkey",
    {
        "p_partkey": INT,
        "p_name": TEXT,
        "p_mfgr": TEXT,
        "p_brand": TEXT,
        "p_type": TEXT,
        "p_size": INT,
        "p_container": TEXT,
        "p_retailprice": DECIMAL,
        "p_comment": TEXT,
    },
)
PARTSUPP = Table(
    "partsupp",
    "ps_partkey, ps_suppkey",
    {"ps_partkey": INT, "ps_suppkey": INT, "ps_availqty": INT, "ps_supplycost": DECIMAL, "ps_comment": TEXT},
)
ORDERS = Table(
    "orders",
    "o_orderkey",
    {
        "o_orderkey": INT,
        "o_custkey": INT,
        "o_orderstatus": TEXT,
        "o_totalprice": DECIMAL,
        "o_orderdate": DATE,
        "o_orderpriority": TEXT,
        "o_clerk": TEXT,
        "o_shippriority": INT,
        "o_comment": TEXT,
    },
)
LINEITEM = Table(
    "lineitem",
    "l_orderkey, l_linenumber",
    {
        "l_orderkey": INT,
        "l_partkey": INT,
        "l_suppkey": INT,
        "l_linenumber": INT,
        "l_quantity": DECIMAL,
        "l_extendedprice": DECIMAL,
        "l_discount": DECIMAL,
        "l_tax": DECIMAL,
        "l_returnflag": TEXT,
        "l_linestatus": TEXT,
        "l_shipdate": DATE,
        "l_commitdate": DATE,
        "l_receiptdate": DATE,
        "l_shipinstruct": TEXT,
        "l_shipmode": TEXT,
        "l_comment": TEXT,
    },
)

TABLES = [REGION, NATION, SUPPLIER, CUSTOMER, PART, PARTSUPP, ORDERS, LINEITEM]
