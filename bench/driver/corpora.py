"""Texts and vectors to search: WordNet 3.0 (Princeton) and GCIDE, from their Debian packages."""

import gzip
import random
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from driver import process
from driver.setup import Setup
from driver.systems import onnx

Vectors: TypeAlias = NDArray[np.float32]
Rows: TypeAlias = NDArray[np.int64]

QUERIES = 1000
LONG_WORDS = 300


def _package(setup: Setup, name: str) -> Path:
    unpacked = setup.cache / "data" / name
    if not unpacked.exists():
        unpacked.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=unpacked.parent) as partial:
            process.output(["apt-get", "download", name], cwd=partial)
            process.output(["dpkg", "-x", next(Path(partial).glob("*.deb")), "files"], cwd=partial)
            (Path(partial) / "files").rename(unpacked)
    return unpacked / "usr/share"


def glosses(setup: Setup) -> list[str]:
    files = sorted((_package(setup, "wordnet-base") / "wordnet").glob("data.*"))
    lines = (line for file in files for line in file.read_text().splitlines() if not line.startswith(" "))
    return [line.partition("|")[2].strip() for line in lines]


def plain(text: str) -> str:
    """Words on which any two tokenizers agree."""
    return " ".join(re.findall("[a-z]{1,30}", text.lower()))


def long_texts(setup: Setup) -> list[str]:
    packed = _package(setup, "dict-gcide") / "dictd/gcide.dict.dz"
    words, chance = plain(gzip.decompress(packed.read_bytes()).decode("latin-1")).split(), random.Random(1)
    ends = sorted(chance.sample(range(len(words)), len(words) // LONG_WORDS))
    return [" ".join(words[start:end]) for start, end in zip(ends, ends[1:], strict=False)]


def text_queries(texts: list[str], without_commonest: int = 0) -> list[str]:
    """Three words that follow each other somewhere, once the commonest words are left out."""
    counts = Counter(word for text in texts for word in text.split())
    common = {word for word, _ in counts.most_common(without_commonest)}
    kept = ([word for word in text.split() if word not in common] for text in texts)
    chance = random.Random(2)
    chosen = chance.choices([words for words in kept if len(words) >= 3], k=QUERIES)
    return [" ".join(words[(start := chance.randrange(len(words) - 2)) : start + 3]) for words in chosen]


def distinct_glosses(setup: Setup, count: int) -> list[str]:
    return random.Random(3).sample(sorted(set(glosses(setup))), count)


def embeddings(setup: Setup) -> tuple[list[str], Vectors, Vectors]:
    """The glosses and their vectors, less some whose vectors are the queries."""
    texts, path = glosses(setup), setup.cache / "data/glosses-minilm.npy"
    if not path.exists():
        np.save(path.with_stem("partial"), onnx.Model(onnx.QUANTIZED).embed(texts, batch_texts=64))
        path.with_stem("partial").rename(path)
    vectors, order = np.load(path), np.random.default_rng(1).permutation(len(texts))
    kept = np.sort(order[QUERIES:][: int(len(texts) * setup.scale)])
    return [texts[row] for row in kept], vectors[kept], vectors[order[:QUERIES]]


def visible(rows: int, percent: float) -> Rows:
    return np.flatnonzero(np.random.default_rng(2).random(rows) * 100 < percent)
