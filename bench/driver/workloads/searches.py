"""Searches over Flight SQL, by one client, as root and under a policy."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from driver import corpora
from driver.errors import BenchError
from driver.report import Report, Row, duration
from driver.setup import Setup
from driver.systems import kernels, quire
from driver.systems.client import Client, Repeats
from driver.workloads import vectors

SECONDS = 3
NEAREST = "SELECT id FROM docs ORDER BY v <=> $1 LIMIT 10"
BEST = "SELECT id FROM docs WHERE body MATCHES ANY $1 ORDER BY search::score(body, $1) DESC LIMIT 10"
HYBRID = "SELECT id FROM docs ORDER BY search::hybrid(body, $1, v, $2) DESC LIMIT 10 APPROXIMATE"


def vector_column(values: corpora.Vectors) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


class Docs:
    """The glosses as a table, of which a policy shows 100%, 10% or 1%."""

    def __init__(self, setup: Setup) -> None:
        glosses, self.points, self.queries = corpora.embeddings(setup)
        self.texts = [corpora.plain(gloss) for gloss in glosses]
        self.visible = {each: corpora.visible(len(glosses), each) for each in (100, 10, 1)}
        self.share = np.full(len(glosses), 100)
        self.share[self.visible[10]], self.share[self.visible[1]] = 10, 1

    def load(self, node: quire.Quire) -> None:
        node.sql(f"""CREATE TABLE docs (id int PRIMARY KEY, share int, body string, v vector({self.points.shape[1]}));
            DEFINE INDEX by_words ON docs FIELDS body SEARCH; DEFINE INDEX by_meaning ON docs FIELDS v VECTOR cosine;
            DEFINE USER ada PASSWORD '{node.client.password}'; GRANT SELECT ON docs TO ada""")
        ids, points = np.arange(len(self.texts)), vector_column(self.points)
        node.load_rows("docs", pa.table({"id": ids, "share": self.share, "body": self.texts, "v": points}))
        node.sql("FLUSH; WAIT FOR INDEXER")

    def show(self, node: quire.Quire, percent: int) -> str:
        """Returns the user who sees so much."""
        node.sql(f"DEFINE OR REPLACE POLICY part ON docs USING (share <= {percent}); FLUSH; WAIT FOR INDEXER")
        return "root" if percent == 100 else "ada"


def run(setup: Setup, report: Report) -> None:
    docs = Docs(setup)
    points, queries, words = docs.points, docs.queries, corpora.text_queries(docs.texts)
    asked = pa.record_batch({"0": words, "1": vector_column(queries)})

    def measure(work: str, client: Client, statement: str, parameters: list[str]) -> Repeats:
        client.repeat_with(statement, 1, asked.select(parameters))
        result = client.repeat_with(statement, SECONDS, asked.select(parameters))
        report.rows.append(Row(f"over Flight SQL: {work}: p50, p99", f"{duration(result.p50)}, {duration(result.p99)}"))
        return result

    with quire.start(setup) as node, setup.folder("searches") as folder:
        for name, lines in (("texts", docs.texts), ("queries", words)):
            (folder / name).write_text("".join(f"{line}\n" for line in lines))
        docs.load(node)
        measure("a statement that reads no table", node.client, "SELECT length($1)::bigint", ["0"])
        for percent, allowed in docs.visible.items():
            client = replace(node.client, user=docs.show(node, percent))
            limits = vectors.limits(points, queries, allowed)
            for kind, clause, wanted in (("approximate", "APPROXIMATE", 0.95), ("exact", "", 0.999)):
                result = measure(f"{kind} nearest 10, {percent}% visible", client, f"{NEAREST} {clause}", ["1"])
                rows, found = [row for row, _ in result.answers], [answer for _, answer in result.answers]
                if (recall := vectors.recall(points, queries[rows], allowed, limits[rows], found)) < wanted:
                    raise BenchError(f"{kind} search at {percent}% visible found {recall:.1%}")
            files = folder / "texts", folder / "queries", kernels.rows_file(folder, allowed)
            expected = kernels.call(setup, "best", *files)["found"]
            answers = measure(f"BM25 top 10, {percent}% visible", client, BEST, ["0"]).answers
            if any(set(answer) != set(expected[row]) for row, answer in answers):
                raise BenchError(f"at {percent}% visible, the server's best rows are not the kernel's")
            answers = measure(f"hybrid top 10, {percent}% visible", client, HYBRID, ["0", "1"]).answers
            if any(np.isin(answer, allowed).sum() != vectors.COUNT for _, answer in answers):
                raise BenchError(f"at {percent}% visible, a hybrid search lacks ten visible rows")
