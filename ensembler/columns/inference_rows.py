"""Converts the argument of `predict` to rows: a table file, a data frame, columns, records or texts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ensembler.columns.rows import InputRows, is_file, open_rows
from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import find_named_key, read_ids
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.alignment.unlabeled_alignment import RowAligner
from ensembler.io.dataset import InferenceInputs
from ensembler.io.formats.file_reader import SUPPORTED_SUFFIXES, UNSUPPORTED_SUFFIXES
from ensembler.io.formats.table import Table
from ensembler.io.inference_loader import load_optional_template
from ensembler.io.memory_loader import as_path_list, is_frame
from ensembler.io.tabular.submission_template import SubmissionTemplate
from ensembler.runtime.progress import log
from ensembler.utils.messages import format_list

_ORIGIN = "The input"
_PANDAS_MISSING_TYPES = ("NAType", "NaTType")
_IMAGE_BATCH_DIMENSIONS = 4


def _has_table_suffix(name: str | PathLike[str]) -> bool:
    return os.fspath(name).lower().endswith((*SUPPORTED_SUFFIXES, *UNSUPPORTED_SUFFIXES))


def _is_data_frame(value: Any) -> bool:
    return is_frame(value) and hasattr(type(value), "columns")


def _is_column(value: Any) -> bool:
    """Whether `value` holds several cells. An array of 2 or 3 dimensions is one image."""
    if isinstance(value, np.ndarray):
        return value.ndim in (1, _IMAGE_BATCH_DIMENSIONS)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in _PANDAS_MISSING_TYPES or (isinstance(cell, float) and np.isnan(cell))


def is_table_input(inputs: Any) -> bool:
    """Whether `inputs` has named columns, or is the path of a table."""
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
    if isinstance(first, str | PathLike):
        return _has_table_suffix(first)
    return isinstance(first, Mapping) or _is_data_frame(inputs)


def _build_rows(columns: Mapping[Any, Sequence[Any]]) -> InputRows:
    """Cells become text, as in a CSV file, so that one row is read as it is among others."""
    if len(lengths := {len(cells) for cells in columns.values()}) > 1:
        raise InputError(f"{_ORIGIN} has columns of different lengths: {format_list(sorted(lengths))}.")
    if not any(lengths):
        raise InputError(f"{_ORIGIN} has no rows.")
    series, objects = [], {}
    for index, column in enumerate(columns.values()):
        cells = [None if _is_missing(cell) else cell for cell in column]
        if not all(isinstance(cell, str | Number | np.generic | date | None) for cell in cells):
            objects[index], cells = cells, [None] * len(cells)
        # A lone surrogate, which JSON allows, has no UTF-8 encoding.
        texts = [None if cell is None else str(cell).encode(errors="replace").decode() for cell in cells]
        series.append(pl.Series(texts, dtype=pl.String))
    return InputRows(Table(_ORIGIN, tuple(str(name).strip() for name in columns), series), objects=objects)


def _convert_records(records: Sequence[Mapping[Any, Any]], required: Sequence[str]) -> InputRows:
    """A key that only some records have is dropped, or rejected if it is one of the `required` columns."""
    keys = dict.fromkeys(key for record in records for key in record)
    for key in (key for key in keys if key in required):
        if absent := [index for index, record in enumerate(records) if key not in record]:
            raise InputError(f"The record at index {absent[0]} lacks the key {key!r}. For a missing value, pass None.")
    shared_keys = [key for key in keys if all(key in record for record in records)]
    return _build_rows({key: [record[key] for record in records] for key in shared_keys})


def _convert_mapping(mapping: Mapping[Any, Any], required: Sequence[str]) -> InputRows:
    """The `required` columns decide whether it is one record or maps names to columns."""
    if not any(_is_column(mapping[key]) for key in [key for key in mapping if key in required] or mapping):
        return _convert_records([mapping], required)
    if scalar_keys := [repr(key) for key in mapping if key in required and not _is_column(mapping[key])]:
        raise InputError(f"{_ORIGIN} has lists of cells, but one value for {format_list(scalar_keys)}. Pass a list.")
    return _build_rows({key: list(cells) for key, cells in mapping.items() if _is_column(cells)})


def _is_file_name(text: str) -> bool:
    """Whether a single string names a table. One that only looks like a table's path is rejected as ambiguous."""
    if not _has_table_suffix(text):
        return False
    if is_file(os.path.expanduser(text)):  # noqa: PTH111
        return True
    if len(text.split()) == 1 or os.path.isdir(os.path.dirname(text)):  # noqa: PTH112, PTH120
        raise InputError(f"There is no file {text!r}. If that is a text to predict, pass it in a list.")
    return False


def _is_existing_table(cell: Any) -> bool:
    return isinstance(cell, str) and _has_table_suffix(cell) and is_file(cell)


def to_input_rows(inputs: Any, columns: Sequence[str], accepts_texts: bool) -> InputRows:
    """Convert `inputs`, which must have `columns`. With `accepts_texts`, strings are cells of the only column.

    A string in a list is then always a text, so a server that passes its clients' text never opens a file.
    """
    if _is_data_frame(inputs):
        return open_rows(inputs, "The data frame")
    if is_frame(inputs) and all(column in getattr(inputs, "index", ()) for column in columns):
        inputs = inputs.to_dict()  # A row of a pandas data frame.
    if isinstance(inputs, Mapping):
        return _convert_mapping(inputs, columns)
    cells = list(inputs) if _is_column(inputs) else [inputs]
    if not cells:
        raise InputError(f"{_ORIGIN} has no rows.")
    if all(isinstance(cell, Mapping) for cell in cells):
        return _convert_records(cells, columns)
    is_text = accepts_texts and all(isinstance(cell, str) or _is_missing(cell) for cell in cells)
    if is_text and not (isinstance(inputs, str) and _is_file_name(inputs)):
        if all(map(_is_existing_table, cells)):
            log.warning("%r is predicted as a text. To read that file, pass its path without a list.", cells[0])
        return _build_rows({columns[0]: cells})
    if (paths := as_path_list(cells)) and (isinstance(cells[0], PathLike) or _has_table_suffix(paths[0])):
        if len(paths) > 1:
            raise InputError(f"Expected one table; found {format_list(paths)}. Predict each separately.")
        return open_rows(paths[0], paths[0], columns)
    raise InputError(
        f"Expected {'strings, ' if accepts_texts else ''}a table file, a data frame, a mapping or records with the "
        f"columns {format_list(list(map(repr, columns)), 8)}; found {cells[0]!r:.80}."
    )


@dataclass(frozen=True)
class InferenceRows:
    """Unlabeled rows in the order of the output."""

    rows: InputRows
    ids: pl.Series | None
    id_name: str | tuple[str, ...] | None
    template: SubmissionTemplate | None = None

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return tuple(filter(None, [self.rows.file, Path(self.template.table.origin) if self.template else None]))

    def with_values(self, values: list[Array]) -> InferenceInputs:
        return InferenceInputs(values, self.ids, self.id_name, self.template, self.input_paths)


def order_rows(rows: InputRows, layout: Layout, sample_submission: str | None) -> InferenceRows:
    """Attach the ids of `rows`, and put them in the order of any sample submission."""
    table, template = rows.table, load_optional_template(sample_submission, layout)
    key = find_named_key(table, as_tuple(layout.id))
    if template is None:
        return InferenceRows(rows, read_ids(table, key) if key else None, layout.id)
    source = RowSource(table.origin, len(table), table, find_named_key(table, as_tuple(template.id_name)) or key)
    aligner = RowAligner([source], template.row_source)
    order = aligner.reorder_rows(np.arange(len(table), dtype=np.float64), source).astype(np.intp)
    aligner.check_positional_sources()
    return InferenceRows(rows.take_rows(order), aligner.ids, template.id_name or layout.id, template)
