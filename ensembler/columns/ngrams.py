"""The built-in text features: TF-IDF of hashed word and character n-grams, reduced by a truncated SVD."""

from __future__ import annotations

import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO, Self

import numpy as np
import safetensors.numpy
from scipy import sparse

from ensembler.columns.block import Block, ColumnCandidate, SavedBlock
from ensembler.columns.rows import InputRows
from ensembler.data.pool import Array
from ensembler.io.dataset import FileWriter
from ensembler.runtime.progress import Progress, report_progress

WORD_NGRAM_LENGTHS = (1, 2)
CHARACTER_NGRAM_LENGTHS = (2, 3, 4, 5)
BUCKET_BITS = 13
"""Word n-grams are hashed into `2**BUCKET_BITS` buckets, and character n-grams into as many others."""
MAX_WIDTH = 768
MAX_FIT_TEXTS = 10_000
MAX_FIT_CHARACTERS = 1_500_000
"""The IDF and the SVD are fitted on a random sample of the distinct texts, within these two limits."""
MIN_SINGULAR_VALUE_RATIO = 1e-3
"""Components below this fraction of the largest singular value are rounding errors."""
MAX_TEXT_CHARACTERS = 10_000
"""The rest of a longer text is ignored: its n-grams would fill every bucket."""

_TEXTS_PER_BATCH = 512
_TOKEN_PATTERN = re.compile(r"\w+|[^\w\s]")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 divided by the golden ratio, as in Fibonacci hashing. Saved runs depend on the hash function."""


def _count_ngrams(symbols: Array, symbol_counts: Sequence[int], lengths: Sequence[int]) -> sparse.csr_array:
    """Count the n-grams of each row by bucket. `symbols` is the concatenation of the rows' integer sequences."""
    rows = np.repeat(np.arange(len(symbol_counts), dtype=np.int32), symbol_counts)
    hashes, ngram_rows, buckets = np.zeros(len(symbols), np.uint64), [], []
    for length in range(1, max(lengths) + 1):
        last_symbols, last_rows = symbols[length - 1 :], rows[length - 1 :]
        hashes = hashes[: len(last_symbols)]
        hashes = ((hashes >> np.uint64(32)) ^ hashes ^ last_symbols) * _HASH_MULTIPLIER
        if length in lengths:
            is_within_row = rows[: len(last_rows)] == last_rows
            ngram_rows.append(last_rows[is_within_row])
            buckets.append((hashes[is_within_row] >> np.uint64(64 - BUCKET_BITS)).astype(np.int32))
    coordinates = np.concatenate(ngram_rows), np.concatenate(buckets)
    ones = np.ones(len(coordinates[0]), np.float32)
    return sparse.csr_array((ones, coordinates), (len(symbol_counts), 2**BUCKET_BITS))


def count_ngrams(texts: Sequence[str]) -> list[sparse.csr_array]:
    """Return the counts `(rows, buckets)` of word n-grams and of character n-grams, ignoring case and spacing."""
    normalized = [
        " ".join(unicodedata.normalize("NFKC", text[:MAX_TEXT_CHARACTERS]).casefold().split()) for text in texts
    ]
    tokens = list(map(_TOKEN_PATTERN.findall, normalized))
    token_hashes = np.fromiter(map(zlib.crc32, map(str.encode, chain.from_iterable(tokens))), np.uint32)
    padded = [text and f" {text} " for text in normalized]
    code_points = np.frombuffer("".join(padded).encode("utf-32-le"), "<u4")
    return [
        _count_ngrams(token_hashes, list(map(len, tokens)), WORD_NGRAM_LENGTHS),
        _count_ngrams(code_points, list(map(len, padded)), CHARACTER_NGRAM_LENGTHS),
    ]


def compute_tfidf(counts: Sequence[sparse.csr_array], idf: Array) -> sparse.csr_array:
    """Weight `1 + log(count)` by `idf` `(len(counts), buckets)`, and give each of `counts` rows of unit length."""
    blocks = []
    for block, block_idf in zip(counts, idf, strict=True):
        values = (1 + np.log(block.data)) * block_idf[block.indices]
        rows = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
        values /= np.sqrt(np.bincount(rows, values**2))[rows]
        blocks.append(sparse.csr_array((values, block.indices, block.indptr), block.shape))
    return sparse.hstack(blocks, format="csr")


def _sample_texts(texts: Sequence[str], generator: np.random.Generator) -> list[str]:
    """The texts are sorted first, so that the sample does not depend on the order of the rows."""
    distinct = sorted({text for text in texts if text.strip()})
    sample = [distinct[index] for index in generator.permutation(len(distinct))[:MAX_FIT_TEXTS]]
    ends = np.cumsum([min(len(text), MAX_TEXT_CHARACTERS) for text in sample])
    return sample[: max(MAX_WIDTH, int(np.count_nonzero(ends <= MAX_FIT_CHARACTERS)))]


def fit_projection(tfidf: sparse.csr_array, generator: np.random.Generator) -> Array:
    """Return an orthonormal basis `(buckets, width)` of the leading right singular vectors' span, approximately.

    This is a randomized SVD, followed by a random rotation. Heads standardize each feature, which would give the
    weakest singular vector the weight of the strongest. After the rotation all features have nearly equal variance.
    """
    sketch = generator.standard_normal((tfidf.shape[0], min(MAX_WIDTH, tfidf.shape[0])), np.float32)
    basis = tfidf.T @ np.linalg.qr(tfidf @ (tfidf.T @ sketch)).Q
    squared_norms, vectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
    is_kept = squared_norms > MIN_SINGULAR_VALUE_RATIO**2 * squared_norms[-1]
    rotation = np.linalg.qr(generator.standard_normal((int(is_kept.sum()),) * 2)).Q
    return basis @ ((vectors[:, is_kept] / np.sqrt(squared_norms[is_kept])) @ rotation).astype(np.float32)


@dataclass(frozen=True, eq=False)
class NgramBlock(Block):
    kind = "ngrams"
    main_file = "ngrams.safetensors"

    candidates: tuple[ColumnCandidate, ...]
    idf: Array
    projection: Array
    """Float32 values that float16 represents exactly, since it is saved in that type."""

    @classmethod
    def fit_column(cls, name: str, rows: InputRows, column: str, seed: int) -> Self:
        generator = np.random.default_rng(seed)
        sample = _sample_texts(rows.read_texts(column), generator)
        counts = count_ngrams(sample)
        frequencies = np.array([np.bincount(block.indices, minlength=2**BUCKET_BITS) for block in counts])
        idf = (1 + np.log((1 + len(sample)) / (1 + frequencies))).astype(np.float32)
        projection = fit_projection(compute_tfidf(counts, idf), generator).astype(np.float16).astype(np.float32)
        return cls((ColumnCandidate(name=name, columns=(column,), width=projection.shape[1]),), idf, projection)

    def embed_rows(self, rows: InputRows) -> list[Array]:
        texts = rows.read_texts(self.candidates[0].columns[0])
        embeddings = np.empty((len(texts), self.projection.shape[1]), np.float32)
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            batch = slice(start, min(len(texts), start + _TEXTS_PER_BATCH))
            embeddings[batch] = compute_tfidf(count_ngrams(texts[batch]), self.idf) @ self.projection
            if len(texts) > _TEXTS_PER_BATCH:
                report_progress(Progress("embedding", batch.stop, len(texts)))
        return [embeddings]

    def get_file_writers(self) -> dict[str, FileWriter]:
        def write_arrays(file: IO[bytes]) -> None:
            file.write(safetensors.numpy.save({"idf": self.idf, "projection": self.projection.astype(np.float16)}))

        return {self.main_file: write_arrays}

    @classmethod
    def load_block(cls, saved: SavedBlock) -> Self:
        arrays = safetensors.numpy.load(saved.read_verified_bytes())
        return cls(saved.candidates, arrays["idf"], arrays["projection"].astype(np.float32))
