"""Embeds text columns with an `Encoder`: each distinct text once, in batches of similar length."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ensembler.cache.resumable_array import CacheEntry, VisionCache, check_disk_space
from ensembler.columns.block import (
    Block,
    ColumnCandidate,
    FittedBlock,
    SavedBlock,
    gather_embeddings,
    index_distinct_inputs,
    measure_cost,
)
from ensembler.columns.rows import InputRows
from ensembler.data.pool import Array
from ensembler.errors import PluginError
from ensembler.io.dataset import FileWriter
from ensembler.runtime.progress import Progress, report_progress
from ensembler.utils import hashing
from ensembler.utils.messages import pluralize
from ensembler.utils.once_cache import OnceCache
from ensembler.vision.encoder import Encoder
from ensembler.vision.encoder_files import load_encoder, serialize_encoder
from ensembler.vision.onnx_graph import TextFunction

_CACHE_VERSION = 1
_TEXTS_PER_BATCH = 256
_CHARACTERS_PER_TEXT_RANGE = (16, 2000)
"""For progress, an encoder's time is taken to be proportional to a text's length within this range."""


def _list_distinct_texts(texts: Sequence[str]) -> list[str]:
    """Return the distinct texts that are not blank, longest first, so that a lack of memory shows early."""
    return sorted({text for text in texts if text.strip()}, key=lambda text: (-len(text), text))


@dataclass(frozen=True, eq=False)
class TextEncoderBlock(Block):
    """One encoder, with a candidate for each text column. A blank text has an embedding of zeros."""

    kind = "text_encoder"
    main_file = "encoder.zip"

    candidates: tuple[ColumnCandidate, ...]
    encoder: Encoder
    function_cache: OnceCache[None, TextFunction] = field(default_factory=OnceCache)

    def embed_texts(self, texts: Sequence[str], width: int | None = None) -> Array:
        """Call the encoder, and validate its output."""
        embeddings = np.asarray(self.function_cache.get_value(None, self.encoder.load_text_function)(list(texts)))
        prefix = f"The text backbone {self.encoder.get_name_prefix()} returns"
        is_matrix = embeddings.ndim == 2 and embeddings.size and embeddings.dtype.kind in "biuf"
        if not is_matrix or embeddings.shape != (len(texts), width or embeddings.shape[1]):
            raise PluginError(
                f"{prefix} {embeddings.dtype} of shape {embeddings.shape}, expected numbers of shape "
                f"({len(texts)}, {width or 'features'})."
            )
        if not (is_finite := np.isfinite(embeddings := embeddings.astype(np.float32)).all(axis=1)).all():
            raise PluginError(f"{prefix} NaN or infinity for the text {texts[int(is_finite.argmin())]!r:.80}.")
        return embeddings

    def iterate_batches(self, texts: Sequence[str], width: int, first_row: int = 0) -> Iterator[tuple[int, Array]]:
        """Yield the start index and the embeddings of each batch of `texts[first_row:]`, and report progress."""
        work = np.cumsum(np.clip(list(map(len, texts[first_row:])), *_CHARACTERS_PER_TEXT_RANGE))
        for start in range(first_row, len(texts), _TEXTS_PER_BATCH):
            batch = texts[start : start + _TEXTS_PER_BATCH]
            yield start, self.embed_texts(batch, width)
            report_progress(Progress("embedding", int(work[start - first_row + len(batch) - 1]), int(work[-1])))

    def embed_rows(self, rows: InputRows) -> list[Array]:
        def embed_column(candidate: ColumnCandidate) -> Array:
            distinct = _list_distinct_texts(texts := rows.read_texts(candidate.columns[0]))
            batches = [embeddings for _, embeddings in self.iterate_batches(distinct, candidate.width)]
            embeddings = np.concatenate(batches or [np.empty((0, candidate.width))])
            return gather_embeddings(embeddings, index_distinct_inputs(texts, distinct))

        return list(map(embed_column, self.candidates))

    def select_candidates(self, names: Collection[str]) -> Self:
        return replace(self, candidates=tuple(candidate for candidate in self.candidates if candidate.name in names))

    def get_file_writers(self) -> dict[str, FileWriter]:
        return {self.main_file: lambda file: file.write(serialize_encoder(self.encoder))}

    @classmethod
    def load_block(cls, saved: SavedBlock) -> Self:
        return cls(saved.candidates, load_encoder(saved.path, saved.digest, saved.registry, saved.trust))


def _fill_cache_entry(block: TextEncoderBlock, name: str, texts: Sequence[str], cache: VisionCache) -> CacheEntry:
    """Return the entry with the embeddings of `texts`. An interrupted run resumes after its last batch."""
    entry = cache.get_entry(hashing.hash_json("text", _CACHE_VERSION, block.encoder.fingerprint(), texts), len(texts))
    if entry.get_width() is None:
        report_progress(Progress("building", plan=f"{name}: {pluralize(len(texts), 'distinct text')} to embed."))
        width = block.embed_texts(texts[-1:]).shape[1]
        byte_count = np.dtype(np.float32).itemsize * width * len(texts)
        cache.evict_entries(byte_count)
        check_disk_space([(cache.directory, byte_count)], "The embeddings")
        first_row = min(entry.count_written_rows(width), len(texts) - 1)  # Writing the last row completes the entry.
        for start, embeddings in block.iterate_batches(texts, width, first_row):
            entry.write_rows(start, embeddings)
    return entry


def _get_cached_cost(block: TextEncoderBlock, texts: Sequence[str], entry: CacheEntry) -> float:
    path = entry.path.with_suffix(".cost")
    with suppress(OSError, ValueError):
        return float(path.read_text())
    cost = measure_cost(lambda row: block.embed_texts([texts[row]]), len(texts))
    with suppress(OSError):
        path.write_text(str(cost))
    return cost


def embed_text_columns(encoder: Encoder, columns_by_name: Mapping[str, str], rows: InputRows) -> FittedBlock:
    """Embed the training rows through the cache. `columns_by_name` has each candidate's column."""
    block, cache = TextEncoderBlock((), encoder), VisionCache()
    candidates, values, costs = [], [], []
    for name, column in columns_by_name.items():
        distinct = _list_distinct_texts(texts := rows.read_texts(column))
        entry = _fill_cache_entry(block, name, distinct, cache)
        values.append(gather_embeddings(entry.read_array(), index_distinct_inputs(texts, distinct)))
        costs.append(_get_cached_cost(block, distinct, entry))
        candidates.append(ColumnCandidate(name=name, columns=(column,), width=values[-1].shape[1]))
    return FittedBlock(replace(block, candidates=tuple(candidates)), values, costs)
