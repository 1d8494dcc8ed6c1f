"""The ordered rules that select the target columns of the label table."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ensembler.data.options import LabelOptions, as_tuple, format_option
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import KeyColumns, find_compound_key, find_label_id_column, list_row_attributes
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray


@dataclass(frozen=True)
class _Context:
    table: Table
    options: LabelOptions
    excluded: Collection[int]
    first_candidate: TableOrArray | None

    @property
    def is_candidate_table(self) -> bool:
        return self.table is self.first_candidate

    @cached_property
    def columns(self) -> list[int]:
        names = enumerate(self.table.names)
        return [index for index, name in names if index not in self.excluded and not name_keywords.is_index(name)]

    @cached_property
    def label_like(self) -> list[int]:
        return [index for index in self.columns if name_keywords.is_label(self.table.names[index])]

    @cached_property
    def value_columns(self) -> list[int]:
        """`columns` without the key. Empty for a candidate's table, where only a name can identify the labels."""
        if self.is_candidate_table:
            return []
        key = self._find_key() if len(self.columns) > 1 else ()
        return [index for index in self.columns if index not in key]

    def _find_key(self) -> KeyColumns:
        table, candidate = self.table, self.first_candidate
        if (id_column := find_label_id_column(table, self.excluded, None)) is not None:
            return (id_column,)
        if not isinstance(candidate, Table) or not (candidate.has_header or candidate.index_levels):
            return ()
        attributes = list_row_attributes(table, ())
        shared = [index for index in attributes if candidate.find_column(table.names[index]) is not None]
        return find_compound_key(table, shared)


def _find_predicted_columns(table: Table, columns: list[int], candidate: TableOrArray | None) -> list[int]:
    """The `columns` that the candidate's float columns are named after, if all of those match one."""
    if not isinstance(candidate, Table) or not candidate.has_header or candidate.origin == table.origin:
        return []
    candidate_columns = {
        table.find_column(name): index
        for index, name in enumerate(candidate.names)
        if candidate.infer_kind(index) == "fraction" and not name_keywords.is_index(name)
    }
    if not set(candidate_columns) <= set(columns):
        return []

    def is_copy(index: int) -> bool:
        values = np.sort(table.read_numbers(index))
        candidate_values = np.sort(candidate.read_numbers(candidate_columns[index]))
        return (
            table.infer_kind(index) == "fraction"
            and len(values) == len(candidate_values)
            and np.allclose(values, candidate_values, equal_nan=True)
        )

    return [index for index in columns if index in candidate_columns and not is_copy(index)]


def _match_target_option(context: _Context) -> list[int]:
    table, target = context.table, context.options.target
    if not target or not (table.has_header or len(table.names) > 2):
        return []
    return [table.require_column(name, "target") for name in as_tuple(target)]


def _match_label_name(context: _Context) -> list[int]:
    """The only column that is named like labels, with any others that the candidate predicts along with it."""
    if len(context.label_like) != 1 or (context.is_candidate_table and len(context.columns) == 1):
        return []
    predicted = _find_predicted_columns(context.table, context.columns, context.first_candidate)
    return predicted if context.label_like[0] in predicted else context.label_like


def _match_predicted_name(context: _Context) -> list[int]:
    return _find_predicted_columns(context.table, context.value_columns, context.first_candidate)


TARGET_COLUMN_RULES: dict[str, Callable[[_Context], list[int]]] = {
    "target_option": _match_target_option,
    "label_name": _match_label_name,
    "only_column": lambda context: context.value_columns if len(context.value_columns) == 1 else [],
    "unnamed_columns": lambda context: [] if context.table.has_header else context.value_columns,
    "predicted_name": _match_predicted_name,
}
"""The first rule that matches any column applies."""


def find_target_columns(
    table: Table, options: LabelOptions, excluded: Collection[int], first_candidate: TableOrArray | None
) -> list[int]:
    """The indices of the label columns. Raises `InputError` if no rule matches."""
    context = _Context(table, options, excluded, first_candidate)
    for rule in TARGET_COLUMN_RULES.values():
        if matches := rule(context):
            return matches
    if context.is_candidate_table:
        raise InputError(
            f"No labels were given, and {table.origin} has {'several columns' if context.label_like else 'no column'} "
            f"named like them among {table.format_columns()}. Give a file with {format_option('labels')}, or name a "
            f"column with {format_option('target')}."
        )
    raise InputError(
        f"{table.origin} has the columns {table.format_columns()}. Name the label column with "
        f"{format_option('target')}."
    )
