"""The 22 queries, written from the specification's definitions with its validation parameters.

Every system gets the same text. Date arithmetic is already done, Q15's view is a CTE, and where the specified order
could tie, a key ends the `ORDER BY`, so that each query has exactly one right answer.
"""

from decimal import Decimal

NET = "l_extendedprice * (1 - l_discount)"


def queries(scale: float) -> dict[str, str]:
    stock_fraction = f"{Decimal('0.0001') / Decimal(str(scale)):.10f}".rstrip("0")
    return {
        "Q1": f"""
            SELECT l_returnflag, l_linestatus, sum(l_quantity) AS quantity, sum(l_extendedprice) AS gross,
                sum({NET}) AS net, sum({NET} * (1 + l_tax)) AS charged,
                avg(l_quantity) AS mean_quantity, avg(l_extendedprice) AS mean_price,
                avg(l_discount) AS mean_discount, count(*) AS items
            FROM lineitem
            WHERE l_shipdate <= DATE '1998-09-02'
            GROUP BY l_returnflag, l_linestatus
            ORDER BY l_returnflag, l_linestatus""",
        "Q2": """
            SELECT s_acctbal, s_name, n_name, p_partkey, p_mfgr, s_address, s_phone, s_comment
            FROM part, supplier, partsupp, nation, region
            WHERE p_partkey = ps_partkey AND s_suppkey = ps_suppkey
                AND s_nationkey = n_nationkey AND n_regionkey = r_regionkey
                AND p_size = 15 AND p_type LIKE '%BRASS' AND r_name = 'EUROPE'
                AND ps_supplycost = (
                    SELECT min(ps_supplycost)
                    FROM partsupp, supplier, nation, region
                    WHERE p_partkey = ps_partkey AND s_suppkey = ps_suppkey
                        AND s_nationkey = n_nationkey AND n_regionkey = r_regionkey AND r_name = 'EUROPE')
            ORDER BY s_acctbal DESC, n_name, s_name, p_partkey
            LIMIT 100""",
        "Q3": f"""
            SELECT l_orderkey, sum({NET}) AS revenue, o_orderdate, o_shippriority
            FROM customer, orders, lineitem
            WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND c_mktsegment = 'BUILDING'
                AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
            GROUP BY l_orderkey, o_orderdate, o_shippriority
            ORDER BY revenue DESC, o_orderdate, l_orderkey
            LIMIT 10""",
        "Q4": """
            SELECT o_orderpriority, count(*) AS late_orders
            FROM orders
            WHERE o_orderdate >= DATE '1993-07-01' AND o_orderdate < DATE '1993-10-01'
                AND EXISTS (SELECT * FROM lineitem WHERE l_orderkey = o_orderkey AND l_commitdate < l_receiptdate)
            GROUP BY o_orderpriority
            ORDER BY o_orderpriority""",
        "Q5": f"""
            SELECT n_name, sum({NET}) AS revenue
            FROM customer, orders, lineitem, supplier, nation, region
            WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND l_suppkey = s_suppkey
                AND c_nationkey = s_nationkey AND s_nationkey = n_nationkey AND n_regionkey = r_regionkey
                AND r_name = 'ASIA' AND o_orderdate >= DATE '1994-01-01' AND o_orderdate < DATE '1995-01-01'
            GROUP BY n_name
            ORDER BY revenue DESC, n_name""",
        "Q6": """
            SELECT sum(l_extendedprice * l_discount) AS forgone
            FROM lineitem
            WHERE l_shipdate >= DATE '1994-01-01' AND l_shipdate < DATE '1995-01-01'
                AND l_discount BETWEEN 0.06 - 0.01 AND 0.06 + 0.01 AND l_quantity < 24""",
        "Q7": f"""
            SELECT seller, buyer, ship_year, sum(net) AS revenue
            FROM (
                SELECT origin.n_name AS seller, destination.n_name AS buyer,
                    extract(year FROM l_shipdate) AS ship_year, {NET} AS net
                FROM supplier, lineitem, orders, customer, nation origin, nation destination
                WHERE s_suppkey = l_suppkey AND o_orderkey = l_orderkey AND c_custkey = o_custkey
                    AND s_nationkey = origin.n_nationkey AND c_nationkey = destination.n_nationkey
                    AND ((origin.n_name = 'FRANCE' AND destination.n_name = 'GERMANY')
                        OR (origin.n_name = 'GERMANY' AND destination.n_name = 'FRANCE'))
                    AND l_shipdate BETWEEN DATE '1995-01-01' AND DATE '1996-12-31') AS trade
            GROUP BY seller, buyer, ship_year
            ORDER BY seller, buyer, ship_year""",
        "Q8": f"""
            SELECT order_year, sum(CASE WHEN seller = 'BRAZIL' THEN net ELSE 0 END) / sum(net) AS market_share
            FROM (
                SELECT extract(year FROM o_orderdate) AS order_year, {NET} AS net, origin.n_name AS seller
                FROM part, supplier, lineitem, orders, customer, nation destination, nation origin, region
                WHERE p_partkey = l_partkey AND s_suppkey = l_suppkey AND l_orderkey = o_orderkey
                    AND o_custkey = c_custkey AND c_nationkey = destination.n_nationkey
                    AND destination.n_regionkey = r_regionkey AND s_nationkey = origin.n_nationkey
                    AND r_name = 'AMERICA' AND p_type = 'ECONOMY ANODIZED STEEL'
                    AND o_orderdate BETWEEN DATE '1995-01-01' AND DATE '1996-12-31') AS market
            GROUP BY order_year
            ORDER BY order_year""",
        "Q9": f"""
            SELECT seller, order_year, sum(margin) AS profit
            FROM (
                SELECT n_name AS seller, extract(year FROM o_orderdate) AS order_year,
                    {NET} - ps_supplycost * l_quantity AS margin
                FROM part, supplier, lineitem, partsupp, orders, nation
                WHERE s_suppkey = l_suppkey AND ps_suppkey = l_suppkey AND ps_partkey = l_partkey
                    AND p_partkey = l_partkey AND o_orderkey = l_orderkey AND s_nationkey = n_nationkey
                    AND p_name LIKE '%green%') AS sales
            GROUP BY seller, order_year
            ORDER BY seller, order_year DESC""",
        "Q10": f"""
            SELECT c_custkey, c_name, sum({NET}) AS lost, c_acctbal, n_name, c_address, c_phone, c_comment
            FROM customer, orders, lineitem, nation
            WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND c_nationkey = n_nationkey
                AND o_orderdate >= DATE '1993-10-01' AND o_orderdate < DATE '1994-01-01' AND l_returnflag = 'R'
            GROUP BY c_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment
            ORDER BY lost DESC, c_custkey
            LIMIT 20""",
        "Q11": f"""
            SELECT ps_partkey, sum(ps_supplycost * ps_availqty) AS worth
            FROM partsupp, supplier, nation
            WHERE ps_suppkey = s_suppkey AND s_nationkey = n_nationkey AND n_name = 'GERMANY'
            GROUP BY ps_partkey
            HAVING sum(ps_supplycost * ps_availqty) > (
                SELECT sum(ps_supplycost * ps_availqty) * {stock_fraction}
                FROM partsupp, supplier, nation
                WHERE ps_suppkey = s_suppkey AND s_nationkey = n_nationkey AND n_name = 'GERMANY')
            ORDER BY worth DESC, ps_partkey""",
        "Q12": """
            SELECT l_shipmode,
                sum(CASE WHEN o_orderpriority = '1-URGENT' OR o_orderpriority = '2-HIGH' THEN 1 ELSE 0 END) AS urgent,
                sum(CASE WHEN o_orderpriority <> '1-URGENT' AND o_orderpriority <> '2-HIGH' THEN 1 ELSE 0 END) AS rest
            FROM orders, lineitem
            WHERE o_orderkey = l_orderkey AND l_shipmode IN ('MAIL', 'SHIP')
                AND l_shipdate < l_commitdate AND l_commitdate < l_receiptdate
                AND l_receiptdate >= DATE '1994-01-01' AND l_receiptdate < DATE '1995-01-01'
            GROUP BY l_shipmode
            ORDER BY l_shipmode""",
        "Q13": """
            SELECT placed, count(*) AS customers
            FROM (
                SELECT c_custkey, count(o_orderkey) AS placed
                FROM customer LEFT JOIN orders ON c_custkey = o_custkey AND o_comment NOT LIKE '%special%requests%'
                GROUP BY c_custkey) AS activity
            GROUP BY placed
            ORDER BY customers DESC, placed DESC""",
        "Q14": f"""
            SELECT 100.00 * sum(CASE WHEN p_type LIKE 'PROMO%' THEN {NET} ELSE 0 END) / sum({NET}) AS promoted_percent
            FROM lineitem, part
            WHERE l_partkey = p_partkey AND l_shipdate >= DATE '1995-09-01' AND l_shipdate < DATE '1995-10-01'""",
        "Q15": f"""
            WITH takings AS (
                SELECT l_suppkey AS seller, sum({NET}) AS revenue
                FROM lineitem
                WHERE l_shipdate >= DATE '1996-01-01' AND l_shipdate < DATE '1996-04-01'
                GROUP BY l_suppkey)
            SELECT s_suppkey, s_name, s_address, s_phone, revenue
            FROM supplier, takings
            WHERE s_suppkey = seller AND revenue = (SELECT max(revenue) FROM takings)
            ORDER BY s_suppkey""",
        "Q16": """
            SELECT p_brand, p_type, p_size, count(DISTINCT ps_suppkey) AS suppliers
            FROM partsupp, part
            WHERE p_partkey = ps_partkey AND p_brand <> 'Brand#45' AND p_type NOT LIKE 'MEDIUM POLISHED%'
                AND p_size IN (49, 14, 23, 45, 19, 3, 36, 9)
                AND ps_suppkey NOT IN (SELECT s_suppkey FROM supplier WHERE s_comment LIKE '%Customer%Complaints%')
            GROUP BY p_brand, p_type, p_size
            ORDER BY suppliers DESC, p_brand, p_type, p_size""",
        "Q17": """
            SELECT sum(l_extendedprice) / 7.0 AS yearly
            FROM lineitem, part
            WHERE p_partkey = l_partkey AND p_brand = 'Brand#23' AND p_container = 'MED BOX'
                AND l_quantity < (SELECT 0.2 * avg(l_quantity) FROM lineitem WHERE l_partkey = p_partkey)""",
        "Q18": """
            SELECT c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, sum(l_quantity) AS quantity
            FROM customer, orders, lineitem
            WHERE c_custkey = o_custkey AND o_orderkey = l_orderkey
                AND o_orderkey IN (SELECT l_orderkey FROM lineitem GROUP BY l_orderkey HAVING sum(l_quantity) > 300)
            GROUP BY c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice
            ORDER BY o_totalprice DESC, o_orderdate, o_orderkey
            LIMIT 100""",
        "Q19": f"""
            SELECT sum({NET}) AS revenue
            FROM lineitem, part
            WHERE {_delivered_by_air("Brand#12", ("SM CASE", "SM BOX", "SM PACK", "SM PKG"), 1, 5)}
                OR {_delivered_by_air("Brand#23", ("MED BAG", "MED BOX", "MED PKG", "MED PACK"), 10, 10)}
                OR {_delivered_by_air("Brand#34", ("LG CASE", "LG BOX", "LG PACK", "LG PKG"), 20, 15)}""",
        "Q20": """
            SELECT s_name, s_address
            FROM supplier, nation
            WHERE s_nationkey = n_nationkey AND n_name = 'CANADA'
                AND s_suppkey IN (
                    SELECT ps_suppkey
                    FROM partsupp
                    WHERE ps_partkey IN (SELECT p_partkey FROM part WHERE p_name LIKE 'forest%')
                        AND ps_availqty > (
                            SELECT 0.5 * sum(l_quantity)
                            FROM lineitem
                            WHERE l_partkey = ps_partkey AND l_suppkey = ps_suppkey
                                AND l_shipdate >= DATE '1994-01-01' AND l_shipdate < DATE '1995-01-01'))
            ORDER BY s_name""",
        "Q21": """
            SELECT s_name, count(*) AS delays
            FROM supplier, lineitem late, orders, nation
            WHERE s_suppkey = late.l_suppkey AND o_orderkey = late.l_orderkey AND s_nationkey = n_nationkey
                AND o_orderstatus = 'F' AND n_name = 'SAUDI ARABIA' AND late.l_receiptdate > late.l_commitdate
                AND EXISTS (
                    SELECT * FROM lineitem sibling
                    WHERE sibling.l_orderkey = late.l_orderkey AND sibling.l_suppkey <> late.l_suppkey)
                AND NOT EXISTS (
                    SELECT * FROM lineitem also_late
                    WHERE also_late.l_orderkey = late.l_orderkey AND also_late.l_suppkey <> late.l_suppkey
                        AND also_late.l_receiptdate > also_late.l_commitdate)
            GROUP BY s_name
            ORDER BY delays DESC, s_name
            LIMIT 100""",
        "Q22": """
            SELECT country, count(*) AS customers, sum(c_acctbal) AS balance
            FROM (
                SELECT substring(c_phone FROM 1 FOR 2) AS country, c_acctbal
                FROM customer
                WHERE substring(c_phone FROM 1 FOR 2) IN ('13', '31', '23', '29', '30', '18', '17')
                    AND c_acctbal > (
                        SELECT avg(c_acctbal)
                        FROM customer
                        WHERE c_acctbal > 0.00
                            AND substring(c_phone FROM 1 FOR 2) IN ('13', '31', '23', '29', '30', '18', '17'))
                    AND NOT EXISTS (SELECT * FROM orders WHERE o_custkey = c_custkey)) AS prospects
            GROUP BY country
            ORDER BY country""",
    }


def _delivered_by_air(brand: str, containers: tuple[str, ...], least_quantity: int, largest_size: int) -> str:
    """One arm of Q19. Each repeats the join, because finding it there is what the query tests."""
    return f"""(p_partkey = l_partkey AND p_brand = '{brand}' AND p_container IN {containers}
        AND l_quantity >= {least_quantity} AND l_quantity <= {least_quantity + 10}
        AND p_size BETWEEN 1 AND {largest_size}
        AND l_shipmode IN ('AIR', 'AIR REG') AND l_shipinstruct = 'DELIVER IN PERSON')"""
