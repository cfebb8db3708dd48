"""One module for each workload. To add one, write its `run` and list it here."""

from collections.abc import Callable

from driver.report import Report
from driver.setup import Setup
from driver.workloads import (
    access,
    cluster,
    counter,
    embed,
    graphs,
    growth,
    history,
    inserts,
    large,
    lazy,
    load,
    operations,
    pgbench,
    pgsearch,
    searches,
    steady,
    streams,
    text,
    tiers,
    tpch,
    vectors,
    views,
)

WORKLOADS: dict[str, Callable[[Setup, Report], None]] = {
    "load": load.run,
    "tpch": tpch.run,
    "inserts": inserts.run,
    "growth": growth.run,
    "history": history.run,
    "counter": counter.run,
    "steady": steady.run,
    "access": access.run,
    "vectors": vectors.run,
    "million": vectors.run_million,
    "text": text.run,
    "searches": searches.run,
    "pgbench": pgbench.run,
    "pgsearch": pgsearch.run,
    "kafka": streams.run_kafka,
    "groups": streams.run_groups,
    "lazy": lazy.run,
    "views": views.run,
    "embed": embed.run,
    "graphs": graphs.run,
    "cluster": cluster.run,
    "tiers": tiers.run,
    "large": large.run_tpch,
    "spread": large.run_spread,
    "operations": operations.run,
}
