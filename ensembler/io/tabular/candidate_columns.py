"""Extraction of each candidate's predictions and row ids from a table or an array."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple, format_option
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import find_key, find_leading_key
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.input_errors import NotAPredictionFileError
from ensembler.io.tabular.array_candidates import split_array
from ensembler.io.tabular.class_votes import VOTE_RULE, encode_votes, has_class_values
from ensembler.io.tabular.prediction_columns import ColumnSelection, find_prediction_columns
from ensembler.io.tabular.stacked_rows import ColumnNames, find_stacked_rows


@dataclass(frozen=True, eq=False)
class CandidateColumns:
    """One candidate's columns. Values are parsed lazily, so an invalid cell in an unused column has no effect."""

    origin: str
    data: TableOrArray
    selection: ColumnSelection
    row_source: RowSource
    layout: Layout

    def __len__(self) -> int:
        return len(self.data)

    @property
    def table(self) -> Table | None:
        return self.data if isinstance(self.data, Table) else None

    @property
    def column_names(self) -> tuple[str, ...]:
        has_names = self.table is not None and self.table.has_header
        return tuple(self.table.names[index] for index in self.selection.columns) if self.table and has_names else ()

    def find_column_order(self, layout: Layout) -> tuple[str, ...]:
        """The classes or targets in the order of its named columns, if that is not `layout.order`."""
        if (
            not self.column_names
            or len(columns := self.selection.replicates[0]) < 2
            or list(columns) == sorted(columns)
        ):
            return ()
        return tuple(name for _, name in sorted(zip(columns, layout.order, strict=True)))

    def read_values(self, *, new: bool = False, narrow: bool = False) -> Array:
        """The predictions, with replicates merged.

        `new` marks unlabeled rows. `narrow` stores multi-column values as float32.
        """
        table = self.data
        if self.selection.rule == VOTE_RULE:
            cells = table.read_text(self.selection.columns[0]).to_numpy() if isinstance(table, Table) else table
            return encode_votes(cells, self.origin, self.layout)
        if not isinstance(table, Table):
            return table
        replicates = [_stack_columns(table, columns, narrow) for columns in self.selection.replicates]
        if len(replicates) == 1:
            return replicates[0]
        stacked = np.stack(replicates).astype(np.float64)
        if new or not any(name_keywords.has_word(name, name_keywords.FOLD) for name in self.column_names):
            return stacked.mean(axis=0)
        is_filled = np.nan_to_num(stacked).reshape(len(replicates), len(table), -1).any(axis=2)
        if (is_filled.sum(axis=0) > 1).any():
            raise InputError(
                f"{self.origin} has predictions from several folds for one row "
                f"({table.format_columns(self.selection.columns)}), so they cannot all be out of fold. Name the "
                f"out-of-fold column with {format_option('pred')}."
            )
        return np.where(np.isnan(stacked).all(axis=0), np.nan, np.nansum(stacked, axis=0))


def _stack_columns(table: Table, columns: tuple[int, ...], use_float32: bool) -> Array:
    arrays = [table.read_numbers(index) for index in columns]
    if len(arrays) == 1:
        return arrays[0]
    with np.errstate(over="ignore"):
        return np.stack(arrays, axis=1, dtype=np.float32 if use_float32 else None)


def _is_vote_array(array: Array, layout: Layout) -> bool:
    is_column = array.ndim == 1 or array.shape[1:] == (1,)
    if layout.task not in ("binary", "multiclass") or not (is_column and array.size):
        return False
    return not (array.dtype.kind == "f" and array.flat[0] % 1 > 0) and has_class_values(array.flat, layout)


def _extract_array_candidates(array: Array, origin: str, layout: Layout) -> list[CandidateColumns]:
    if not _is_vote_array(array, layout) and (array.dtype.kind not in "biuf" or array.size == 0 or array.ndim == 0):
        raise NotAPredictionFileError(
            f"{origin} must be an array of numbers, but it has the dtype {array.dtype} and the shape {array.shape}."
        )
    parts = split_array(array, layout)
    row_source = RowSource(origin, len(parts[0]))
    candidates = []
    for index, values in enumerate(parts):
        name = str(index) if layout.wide and values.shape != array.shape else ""
        values, rule = (values.ravel(), VOTE_RULE) if _is_vote_array(values, layout) else (values, "")
        part_origin = f"{origin} [{name}]" if name else origin
        candidates.append(CandidateColumns(part_origin, values, ColumnSelection((), name, rule), row_source, layout))
    return candidates


def extract_candidates(
    data: TableOrArray, origin: str, layout: Layout, reference: RowSource | None, *, new: bool = False
) -> list[CandidateColumns]:
    """The candidates in `data`. `reference` (the labels or the sample submission) helps to find the key."""
    if not isinstance(data, Table):
        return _extract_array_candidates(data, origin, layout)
    non_key_columns = [
        index
        for index, name in enumerate(data.names)
        if name in (*layout.target, *layout.pred)
        or name_keywords.is_label(name)
        or name_keywords.has_word(name, name_keywords.FOLD)
    ]
    known_keys = [reference.get_column_names(reference.key) if reference and new else (), as_tuple(layout.id)]
    key = find_key(data, known_keys, reference.id_index if reference else None, non_key_columns, new=new)
    selections = find_prediction_columns(data, key, layout, new)
    value_columns = {index for selection in selections for index in selection.columns}
    if new and not key:
        key = find_leading_key(data, value_columns)
    value_columns |= {index for index, name in enumerate(data.names) if name in layout.target}
    row_source = RowSource(origin, len(data), data, key, frozenset(value_columns))
    if len(selections) == 1:
        return [CandidateColumns(origin, data, selections[0], row_source, layout)]
    return [
        CandidateColumns(f"{origin} [{selection.part}]", data, selection, row_source, layout)
        for selection in selections
    ]


@dataclass(frozen=True)
class ModelColumns:
    """One candidate in a table or an array."""

    repeats: list[CandidateColumns]
    """One entry, or one for each repeat of cross-validation."""
    model_columns: tuple[str, ...] = ()
    """The columns that name it, if the table is long."""
    is_last: bool = True
    """Whether it has the table's last row, so that truncation would remove its rows."""

    @property
    def name(self) -> str:
        return self.repeats[0].selection.part


def extract_models(
    data: TableOrArray, origin: str, layout: Layout, reference: RowSource | None, *, new: bool = False
) -> list[ModelColumns]:
    """Like `extract_candidates`, but also for a table that stacks models or repeats."""
    names = ColumnNames(as_tuple(layout.id), layout.model_columns, layout.target)
    if (stacked := find_stacked_rows(data, names, reference, new)) is None:
        return [ModelColumns([columns]) for columns in extract_candidates(data, origin, layout, reference, new=new)]
    models = []
    for model, blocks in stacked.blocks.items():
        model_origin = f"{origin} [{model}]" if model else origin
        tables = [replace(stacked.table.select_rows(rows), origin=model_origin) for rows in blocks]
        column_sets = [extract_candidates(table, model_origin, layout, reference, new=new) for table in tables]
        for repeats in zip(*column_sets, strict=False):
            name = "/".join(filter(None, (model, repeats[0].selection.part if len(column_sets[0]) > 1 else "")))
            named = [replace(columns, selection=replace(columns.selection, part=name)) for columns in repeats]
            models.append(ModelColumns(named, stacked.model_columns, any(rows[-1] == len(data) - 1 for rows in blocks)))
    return models
