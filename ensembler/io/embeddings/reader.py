"""Opens a candidate as feature matrices, with the ids of their rows."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple
from ensembler.errors import InputError
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.embeddings.matrices import FeatureMatrix, extract_matrices
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.memory_loader import to_table_or_array
from ensembler.utils.messages import pluralize


def as_optional_path(value: Any) -> Path | None:
    return Path(value).expanduser().absolute() if isinstance(value, str | PathLike) else None


def find_id_files(paths: Sequence[Path]) -> list[Path]:
    """Return the id tables in the directories of `paths`."""
    if not paths:
        return []
    from ensembler.io.embeddings import embed_directory

    return [
        table
        for directory in dict.fromkeys(path.parent for path in paths)
        if (table := embed_directory.find_id_file(directory))
    ]


def _get_archive_array_name(path: Path, data: TableOrArray, is_inference: bool) -> str:
    """The name of an archive's only array. Of several, none may have been dropped for its number of rows."""
    from ensembler.io.formats.file_reader import select_array_keys

    with np.load(path, allow_pickle=False) as archive:
        keys = select_array_keys(archive.files, is_inference)
        if not isinstance(data, Table):
            return keys[0]
        for key in keys:
            if key not in data.names and (
                (array := archive[key]).ndim > 1 or (array.ndim and name_keywords.is_id(key))
            ):
                raise InputError(
                    f"{path}: {key!r} has the shape {array.shape}, but {data.format_columns()} beside it has "
                    f"{pluralize(len(data), 'row')}. Each candidate must be (rows, width), with the same rows."
                )
    return ""


class EmbeddingReader:
    """Opens the candidates of one pool or one set of unlabeled rows."""

    def __init__(self, layout: Layout, reference: RowSource | None, *, is_inference: bool = False) -> None:
        """`reference`, the labels or the sample submission, helps to find a table's key."""
        self._layout, self._reference, self._is_inference = layout, reference, is_inference
        self._row_sources: dict[Path, RowSource | None] = {}

    def read_matrices(self, value: Any, origin: str) -> list[FeatureMatrix]:
        path = as_optional_path(value)
        data = to_table_or_array(path or value, origin, new=self._is_inference)
        if path is None:
            return list(extract_matrices(data, origin, self._layout, self._reference, self._is_inference))
        part = _get_archive_array_name(path, data, self._is_inference) if path.suffix.lower() == ".npz" else ""
        matrices = extract_matrices(data, str(path), self._layout, self._reference, self._is_inference)
        return [
            self._attach_row_ids(replace(matrix, part=matrix.part or part, file=path), path.parent)
            for matrix in matrices
        ]

    def _attach_row_ids(self, matrix: FeatureMatrix, directory: Path) -> FeatureMatrix:
        from ensembler.io.embeddings import embed_directory

        if matrix.row_source.key:
            return matrix
        if directory not in self._row_sources:
            self._row_sources[directory] = embed_directory.read_row_source(directory, as_tuple(self._layout.id))
        if (row_source := self._row_sources[directory]) is None:
            return matrix
        if row_source.row_count != len(matrix.values):
            raise InputError(
                f"{matrix.origin} has {pluralize(len(matrix.values), 'row')}, but {row_source.origin} has "
                f"{row_source.row_count:,}."
            )
        return replace(matrix, row_source=replace(row_source, origin=matrix.origin))
