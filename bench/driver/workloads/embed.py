"""Embedding distinct WordNet glosses with `all-MiniLM-L6-v2`, beside ONNX Runtime at full precision.

Both have every core and a loaded model, and both times include tokenizing. Quire's is that of one `quire sql` with
`DEFINE FIELD` and `WAIT FOR INDEXER`, so it includes a login, reading the texts and committing the vectors. ONNX
Runtime gets the fastest of three batch sizes. Every vector of Quire's is compared with ONNX Runtime's.
"""

from functools import partial
from statistics import median

import numpy as np
import pyarrow as pa

from driver import corpora
from driver.errors import BenchError
from driver.measure import alternate, settle, timed
from driver.report import Report
from driver.setup import Setup
from driver.systems import onnx, quire

DEFINE_MODEL = "DEFINE MODEL m FROM 'hf://sentence-transformers/all-MiniLM-L6-v2'"
TEXTS_AT_SCALE_1 = 4000
BATCH_TEXTS = (8, 32, 128)
LEAST_COSINE = 0.999


def run(setup: Setup, report: Report) -> None:
    texts = corpora.distinct_glosses(setup, int(TEXTS_AT_SCALE_1 * min(setup.scale, 1)))
    model = onnx.Model(onnx.FULL_PRECISION)
    expected = model.embed(texts, BATCH_TEXTS[0])

    def peer(batch_texts: int) -> float:
        return timed(lambda: model.embed(texts, batch_texts))[0]

    best = min(BATCH_TEXTS, key=peer)
    with quire.start(setup) as node:
        node.sql(f"{DEFINE_MODEL}; SELECT vector::embed('m', 'This loads the model.')")
        turns = {"Quire": partial(_quire, node, texts, expected), "ONNX Runtime": partial(peer, best)}
        ours, theirs = (median(times) for times in alternate(setup.runs, turns).values())
    report.notes.append(f"ONNX Runtime was fastest with batches of {best} texts.")
    report.time(f"embedding {len(texts):,} glosses", ours, "ONNX Runtime", theirs, at_most=2)


def _quire(node: quire.Quire, texts: list[str], expected: corpora.Vectors) -> float:
    node.sql("CREATE TABLE docs (id int PRIMARY KEY, body string)")
    node.load_rows("docs", pa.table({"id": np.arange(len(texts)), "body": texts}))
    settle()
    seconds, _ = timed(lambda: node.sql("DEFINE FIELD e ON docs EMBED body USING m; WAIT FOR INDEXER"))
    _, answer = node.client.query("SELECT e FROM docs WHERE e IS NOT NULL ORDER BY id")
    if len(answer) != len(texts):
        raise BenchError(f"Quire embedded {len(answer)} of {len(texts)} texts")
    vectors = np.array(answer["e"].to_pylist())
    cosine = ((vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min()
    if not cosine >= LEAST_COSINE:
        raise BenchError(f"an embedding has a cosine of {cosine:.5f} with ONNX Runtime's")
    # Otherwise the next run could reuse these vectors.
    node.sql("DROP TABLE docs; WAIT FOR INDEXER")
    return seconds
