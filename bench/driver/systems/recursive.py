"""Graph searches as recursive queries, for PostgreSQL, on a table `links` with a covering index in each direction."""

import pyarrow as pa
import pyarrow.csv

from driver.setup import Setup
from driver.systems.client import Client
from driver.systems.postgresql import PostgreSQL

SETTINGS = {"work_mem": "256MB", "jit": "off", "random_page_cost": 1.1, "enable_seqscan": "off"}

REACHED = {
    "a row for each node": """(WITH RECURSIVE walk (node, hops) AS (
            SELECT $1::bigint, 0
            UNION
            SELECT dst, hops + 1 FROM walk JOIN links ON src = node WHERE hops < 3
        ) SELECT node, min(hops) AS hops FROM walk GROUP BY node)""",
    "an array for each level": """(WITH RECURSIVE walk (hops, front, seen) AS (
            SELECT 0, ARRAY[$1::bigint], ARRAY[]::bigint[]
            UNION ALL
            SELECT hops + 1, ARRAY(SELECT dst FROM links WHERE src = ANY (front) EXCEPT SELECT unnest(seen || front)),
                seen || front
            FROM walk WHERE hops < 3
        ) SELECT unnest(front) AS node, hops FROM walk)""",
}
"""Two spellings of the `node` and `hops` within three hops of `$1`."""

# `OFFSET 0` has each level worked out once, and not for each use.
DISTANCE = """SELECT hops FROM (WITH RECURSIVE search (hops, ahead, behind, seen_ahead, seen_behind, met) AS (
        SELECT 0::bigint, ARRAY[$1::bigint], ARRAY[$2::bigint], ARRAY[$1], ARRAY[$2], $1 = $2
        UNION ALL
        SELECT hops + 1,
            CASE WHEN onward THEN found ELSE ahead END,
            CASE WHEN onward THEN behind ELSE found END,
            CASE WHEN onward THEN seen_ahead || found ELSE seen_ahead END,
            CASE WHEN onward THEN seen_behind ELSE seen_behind || found END,
            EXISTS (SELECT unnest(found) INTERSECT SELECT unnest(CASE WHEN onward THEN behind ELSE ahead END))
        FROM search,
            LATERAL (SELECT cardinality(ahead) <= cardinality(behind) AS onward),
            LATERAL (SELECT CASE WHEN onward
                THEN ARRAY(SELECT dst FROM links WHERE src = ANY (ahead) EXCEPT SELECT unnest(seen_ahead))
                ELSE ARRAY(SELECT src FROM links WHERE dst = ANY (behind) EXCEPT SELECT unnest(seen_behind))
            END AS found OFFSET 0)
        WHERE NOT met AND cardinality(ahead) > 0 AND cardinality(behind) > 0
    ) SELECT hops FROM search WHERE met)"""
"""The fewest hops from `$1` to `$2`, or no row. It searches from both ends, and always widens the smaller front."""


def load(setup: Setup, peer: PostgreSQL, links: pa.Table) -> Client:
    """Returns the client to search with."""
    with setup.folder("links") as folder:
        pyarrow.csv.write_csv(links, folder / "links.csv")
        with (folder / "links.csv").open("rb") as rows:
            peer.sql(
                "CREATE TABLE links (src bigint NOT NULL, dst bigint NOT NULL)",
                "COPY links FROM STDIN (FORMAT csv, HEADER, FREEZE)",
                "CREATE INDEX ON links (src, dst); CREATE INDEX ON links (dst, src)",
                stdin=rows,
            )
    peer.alone("VACUUM (FREEZE, ANALYZE)")
    return peer.client.with_settings(SETTINGS)
