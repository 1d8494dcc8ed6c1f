"""Parses and aligns candidate files on several threads, or loads the result from the cache."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import TypeAdapter, ValidationError

from ensembler.cache import array_archive
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import CandidateInfo
from ensembler.io.discovery.fold_files import FileGroup, format_group_origin, open_file_group
from ensembler.io.formats.file_reader import TEXT_SUFFIXES, FileReader
from ensembler.io.formats.table import TableOrArray
from ensembler.io.predictions import AlignedCandidate, Conversions, read_aligned_candidates
from ensembler.io.tabular.label_table import LabelTable

_MAX_FLOAT64_VALUES = 1 << 25
"""With more values than this, class probabilities parsed from text are kept as float32."""
_MAX_PARSING_BYTES = 256 * 1024**2
"""The maximum total size of the files that are parsed concurrently."""
_CANDIDATE_ADAPTER = TypeAdapter(list[CandidateInfo])
_SOURCE_FILES = sorted(
    path for package in ("io", "data", "cache") for path in (Path(__file__).parents[1] / package).rglob("*.py")
)
"""Part of the cache key, so that an upgrade invalidates entries from older parsing rules."""


def _choose_thread_count(paths: Sequence[Path]) -> int:
    max_file_bytes = 1
    for path in paths[:20]:
        with suppress(OSError):
            max_file_bytes = max(max_file_bytes, path.stat().st_size)
    # A thread that parses a table mostly waits for Polars' threads, while one that checks an array holds the GIL.
    thread_count = 2 if paths[0].suffix == ".npy" else min(3 * (os.cpu_count() or 1), 8)
    return max(1, min(thread_count, _MAX_PARSING_BYTES // max_file_bytes))


def _iter_cache_key_parts(
    groups: Sequence[FileGroup], label_table: LabelTable, conversions: Conversions
) -> Iterator[bytes]:
    """Yield everything besides the files that the result depends on. The labels may be in memory only."""
    yield label_table.layout.model_dump_json().encode()
    yield repr(
        (
            label_table.origin,
            conversions,
            [len(group) for group in groups],
            label_table.table and label_table.table.names,
        )
    ).encode()
    columns = (
        [column for column in label_table.table.columns if not column.dtype.is_nested()] if label_table.table else []
    )
    hashes = (column.hash().to_numpy() for column in columns if column.dtype != pl.Object)
    labels = label_table.labels
    for array in (labels.y, labels.folds, labels.probabilities, labels.label_mask, label_table.is_labeled, *hashes):
        yield b"" if array is None else np.ascontiguousarray(array).tobytes()


def parse_candidates(
    groups: Sequence[FileGroup], label_table: LabelTable, conversions: Conversions, reader: FileReader
) -> list[AlignedCandidate]:
    """Return the candidates in each group of files. Their values are memory-mapped from one archive."""
    # The strictest kind of metric finds every issue, so the cache entry is valid for any metric.
    layout, row_count = (
        label_table.layout.model_copy(
            update={"reads": "probabilities", "grades": None, "grade_values": (), "ranked": 1}
        ),
        len(label_table.labels),
    )
    label_table = replace(label_table, layout=layout)
    paths = [path for group in groups for path in group]
    paths += [
        held_out for path in paths if path.name == "oof.csv" and (held_out := path.with_name("held_out.csv")).exists()
    ]
    settings = list(_iter_cache_key_parts(groups, label_table, conversions))
    cache_key = array_archive.compute_cache_key(settings, [*paths, *_SOURCE_FILES])
    with suppress(ValidationError):
        if stored := array_archive.load_archive(cache_key):
            return list(map(AlignedCandidate, _CANDIDATE_ADAPTER.validate_json(stored[0]), stored[1]))
    is_large = (
        layout.is_classification
        and not layout.is_single_output
        and len(groups) * row_count * len(layout.classes) > _MAX_FLOAT64_VALUES
    )
    unreadable: list[FileGroup] = []

    def open_group(group: FileGroup) -> TableOrArray:
        try:
            return open_file_group(group, reader, rows=row_count, label_table=label_table)
        except InputError as error:
            if isinstance(error.__cause__, OSError):  # It may be transient, so the result is not cached.
                unreadable.append(group)
            raise

    def parse_group(
        group: FileGroup, writer: array_archive.ArchiveWriter
    ) -> list[tuple[CandidateInfo, array_archive.ArraySlot | Array | None]]:
        has_labels = str(group[0]) == label_table.origin
        candidates = read_aligned_candidates(
            partial(open_group, group),
            format_group_origin(group),
            replace(label_table, layout=layout.model_copy(update={"own_labels": True})) if has_labels else label_table,
            CandidateInfo(files=group),
            replace(conversions, use_float32=is_large and group[0].name.lower().endswith(TEXT_SUFFIXES)),
        )
        return [
            (aligned.candidate, None if aligned.values is None else writer.write_array(aligned.values))
            for aligned in candidates
        ]

    with array_archive.ArchiveWriter() as writer:
        executor = ThreadPoolExecutor(_choose_thread_count(paths))
        try:
            entries = [
                entry
                for group_entries in executor.map(partial(parse_group, writer=writer), groups)
                for entry in group_entries
            ]
        finally:
            executor.shutdown(cancel_futures=True)
        candidates = [candidate for candidate, _ in entries]
        is_cacheable = (
            not unreadable and array_archive.compute_cache_key(settings, [*paths, *_SOURCE_FILES]) == cache_key
        )
        arrays = writer.commit_archive(
            [slot for _, slot in entries],
            cache_key if is_cacheable else None,
            _CANDIDATE_ADAPTER.dump_json(candidates).decode(),
        )
    return list(map(AlignedCandidate, candidates, arrays))
