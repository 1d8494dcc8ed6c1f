"""Selection of the columns that identify a table's rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ensembler.io.alignment.id_index import IdIndex, hash_columns, parse_row_numbers
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table

if TYPE_CHECKING:
    import polars as pl

KeyColumns: TypeAlias = tuple[int, ...]
"""The indices of the columns that together identify a row."""

_MIN_UNIQUENESS_ROWS = 20
"""With fewer rows, a column's values may all differ by chance."""
_MIN_DISTINCT_FRACTION = 0.9
"""A column with more distinct values per row is an id column, whose repeats are an error."""
_MAX_GROUPING_FRACTION = 0.5
"""A column with fewer distinct values per row groups the rows."""
_DUPLICATE_SCREENING_ROWS = 100
_MODEL_SPECIFIC_WORDS = (
    name_keywords.PREDICTION
    | name_keywords.FOLD
    | name_keywords.REPEAT
    | {"model", "epoch", "score", "confidence", "rank", "decile", "quantile", "percentile", "bin", "error", "correct"}
)
"""Words for columns that may differ between two models' tables of the same rows."""


def read_ids(table: Table, key: KeyColumns) -> pl.Series:
    """The key's column as text, or for several, a struct of them."""
    if len(key) == 1:
        return table.read_text(key[0])
    first, *others = (table.read_text(index).alias(str(position)) for position, index in enumerate(key))
    return first.to_frame().hstack(others).to_struct("")


def hash_rows(table: Table, columns: Sequence[int]) -> pl.Series:
    """A 64-bit hash of each row's cells in `columns`."""
    return hash_columns(table.columns[index] for index in columns)


def list_row_attributes(table: Table, value_columns: Collection[int]) -> list[int]:
    """The named columns that do not depend on the model, such as keys and features."""
    is_y_coordinate = "x" in map(name_keywords.normalize_name, table.names)
    return [
        index
        for index, name in enumerate(table.names)
        if index not in value_columns
        and (table.has_header or index in table.index_columns)
        and not (
            name_keywords.is_index(name)
            or name_keywords.has_word(name, _MODEL_SPECIFIC_WORDS)
            or table.is_nested(index)
        )
        and (not name_keywords.is_label(name) or (is_y_coordinate and name_keywords.normalize_name(name) == "y"))
    ]


def find_compound_key(table: Table, columns: Sequence[int]) -> KeyColumns:
    """The first few of `columns` that are unique together, preferring those named like ids; empty if there are none."""
    key: list[int] = []
    unique_count = 1
    for index in sorted(columns, key=lambda index: not name_keywords.is_id(table.names[index])):
        if table.infer_kind(index) == "fraction" and not name_keywords.is_id(table.names[index]):
            continue
        extended = hash_rows(table, [*key, index]).to_numpy()
        if (extended_count := 1 + np.count_nonzero(np.diff(np.sort(extended)))) > unique_count:
            key, unique_count = [*key, index], int(extended_count)
            if unique_count == len(table):
                return tuple(sorted(key))
    return ()


def find_named_key(table: Table, names: Sequence[str]) -> KeyColumns:
    """The columns with these names; empty unless the table has all of them."""
    key = tuple(index for name in names if (index := table.find_column(name)) is not None)
    return key if len(key) == len(names) else ()


def _is_unique_column(table: Table, index: int) -> bool:
    column = table.columns[index]
    if table.is_nested(index) or column.head(_DUPLICATE_SCREENING_ROWS).is_duplicated().any():
        return False
    return table.infer_kind(index) != "fraction" and column.n_unique() == len(column)


def _is_mostly_distinct(table: Table, index: int) -> bool:
    return table.columns[index].n_unique() > _MIN_DISTINCT_FRACTION * len(table)


def _is_grouping_column(table: Table, index: int) -> bool:
    """A few repeated ids are an error to report. Many, or a compound key, mean that the column groups rows."""
    non_null = table.columns[index].drop_nulls().drop_nans()
    if len(non_null) < len(table):  # Missing ids are an error too.
        return len(non_null) >= _MIN_UNIQUENESS_ROWS and non_null.n_unique() < _MAX_GROUPING_FRACTION * len(non_null)
    if (unique_count := non_null.n_unique()) == len(table):
        return False
    is_key_part = len(find_compound_key(table, list_row_attributes(table, ()))) > 1
    return is_key_part or (len(table) >= _MIN_UNIQUENESS_ROWS and unique_count < _MAX_GROUPING_FRACTION * len(table))


def _is_index_column(table: Table, index: int) -> bool:
    return (table.has_header or index == table.index) and name_keywords.is_index(table.names[index])


def find_index_column(table: Table) -> int | None:
    """The column of row numbers that pandas or R writes by default."""
    columns = (
        index for index in range(len(table.names)) if _is_index_column(table, index) and not table.is_nested(index)
    )
    return next((index for index in columns if parse_row_numbers(table.read_text(index)) is not None), None)


def _list_key_candidates(table: Table, excluded: Collection[int]) -> list[int]:
    index_column = find_index_column(table)
    row_number_columns = [
        index for index in range(len(table.names)) if index_column is not None and _is_index_column(table, index)
    ]
    skipped = {
        *excluded,
        *table.index_levels,
        *(index for index in row_number_columns if table.infer_kind(index) != "text"),
    }
    return [index for index in range(len(table.names)) if index not in skipped and not table.is_nested(index)]


def _find_column_by_ids(table: Table, columns: list[int], id_index: IdIndex) -> int | None:
    """The column that holds these ids, whatever its name."""
    non_float = (index for index in columns if table.infer_kind(index) != "fraction")
    mostly_distinct = (index for index in non_float if _is_mostly_distinct(table, index))
    return next((index for index in mostly_distinct if id_index.has_overlap(table.read_text(index))), None)


@dataclass(frozen=True)
class _Context:
    """The `columns` of `table` that the id rules choose from."""

    table: Table
    columns: list[int]
    candidate: Table | None = None
    """For the labels, a table of predictions to compare them with. It may be `table` itself."""

    def has_plain_id_name(self, index: int) -> bool:
        return name_keywords.has_only_words(self.table.names[index], name_keywords.ID)

    @cached_property
    def shared(self) -> list[int]:
        """The columns whose names `candidate` also has."""
        if self.candidate is None or not self.candidate.has_header:
            return []
        return [index for index in self.columns if self.candidate.find_column(self.table.names[index]) is not None]

    @cached_property
    def id_named(self) -> list[int]:
        """The pandas index and the columns with an id word, unless they group rows. Shared and plain names go first."""
        table = self.table
        columns = [index for index in self.columns if name_keywords.is_id(table.names[index]) or index == table.index]
        columns = [index for index in columns if not _is_grouping_column(table, index)]
        return sorted(columns, key=lambda index: (index not in self.shared, not self.has_plain_id_name(index)))

    @cached_property
    def default_id(self) -> int | None:
        return _apply_rules(ID_COLUMN_RULES, self)


_Rule: TypeAlias = Callable[[_Context], int | None]


def _apply_rules(rules: dict[str, _Rule], context: _Context) -> int | None:
    return next((index for rule in rules.values() if (index := rule(context)) is not None), None)


def _match_id_name(context: _Context) -> int | None:
    """A plain id name, the pandas index, or unique values under a name with an id word."""
    for index in context.id_named:
        if context.has_plain_id_name(index) or index == context.table.index or _is_unique_column(context.table, index):
            return index
    return None


def _match_id_name_with_repeats(context: _Context) -> int | None:
    matches = (
        index for index in context.id_named if index in context.shared or _is_mostly_distinct(context.table, index)
    )
    return next(matches, None)


def _match_leading_text(context: _Context) -> int | None:
    table = context.table
    if not context.columns or len(table.names) <= 1 or table.infer_kind(index := context.columns[0]) != "text":
        return None
    return index if _is_mostly_distinct(table, index) and not _is_grouping_column(table, index) else None


def _match_shared_id(context: _Context) -> int | None:
    index = context.default_id
    if index is None or index not in context.shared:
        return None
    return index if _is_unique_column(context.table, index) or context.has_plain_id_name(index) else None


def _match_shared_unique_column(context: _Context) -> int | None:
    """A table shares every column with itself, so in that case only its first column counts."""
    table, columns = context.table, context.shared
    if context.candidate is table:
        columns = [index for index in columns if index == context.columns[0] and len(table) >= _MIN_UNIQUENESS_ROWS]
    return next((index for index in columns if _is_unique_column(table, index)), None)


def _match_shared_values(context: _Context) -> int | None:
    """A unique column whose values the candidate has under any name."""
    table, candidate = context.table, context.candidate
    if candidate is None or candidate is table or len(table) < _MIN_UNIQUENESS_ROWS:
        return None
    for index in context.columns:
        if _is_unique_column(table, index):
            id_index = IdIndex(table.read_text(index), table.origin)
            if _find_column_by_ids(candidate, _list_key_candidates(candidate, ()), id_index) is not None:
                return index
    return None


ID_COLUMN_RULES: dict[str, _Rule] = {
    "id_name": _match_id_name,
    "id_name_with_repeats": _match_id_name_with_repeats,
    "leading_text": _match_leading_text,
}
"""For any table. The first rule that matches applies."""

LABEL_ID_COLUMN_RULES: dict[str, _Rule] = {
    "shared_id": _match_shared_id,
    "shared_unique_column": _match_shared_unique_column,
    "default_id": lambda context: context.default_id,
    "shared_values": _match_shared_values,
}
"""For the labels, where a column that a candidate also has takes priority over `ID_COLUMN_RULES`."""


def find_label_id_column(table: Table, excluded: Collection[int], candidate: Table | None) -> int | None:
    """The id column of the labels, given a table of predictions to compare them with."""
    if not table.has_header and len(table.names) == 2 and table.index is None:
        return 0 if _is_unique_column(table, 0) else None
    return _apply_rules(LABEL_ID_COLUMN_RULES, _Context(table, _list_key_candidates(table, excluded), candidate))


def find_key(
    table: Table,
    known_keys: Sequence[Sequence[str]],
    id_index: IdIndex | None,
    excluded: Collection[int],
    *,
    new: bool = False,
) -> KeyColumns:
    """The key of a candidate or a sample submission. `known_keys` and `id_index` come from the other tables.

    `new` marks unlabeled rows, in which a compound key that was inferred in training need not be unique.
    """
    for names in known_keys:
        key = find_named_key(table, names)
        if key and not (new and len(key) > 1 and read_ids(table, key).is_duplicated().any()):
            return key
    if len(table.names) == 1:
        return ()
    columns = _list_key_candidates(table, excluded)
    id_column = (
        None if id_index is None or id_index.ids.dtype.is_nested() else _find_column_by_ids(table, columns, id_index)
    )
    id_column = _Context(table, columns).default_id if id_column is None else id_column
    return () if id_column is None else (id_column,)


def find_leading_key(table: Table, excluded: Collection[int]) -> KeyColumns:
    """The fallback for unlabeled rows: the first column, if its values are unique."""
    columns = _list_key_candidates(table, ())
    return (columns[0],) if columns and columns[0] not in excluded and _is_unique_column(table, columns[0]) else ()
