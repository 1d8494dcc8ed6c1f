"""The row identity of a table or an array: its key, pandas index and attribute columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import RLock
from typing import TYPE_CHECKING

from ensembler.io.alignment.id_columns import (
    KeyColumns,
    find_compound_key,
    find_index_column,
    list_row_attributes,
    read_ids,
)
from ensembler.io.alignment.id_index import IdIndex, is_range_index, parse_row_numbers
from ensembler.io.formats.name_keywords import normalize_name
from ensembler.io.formats.table import Table, TableOrArray

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False)
class RowSource:
    """The rows of the labels, a candidate, a test file or a sample submission. It may be shared between threads."""

    origin: str
    """The name to use in messages."""
    row_count: int
    table: Table | None = None
    key: KeyColumns = ()
    """The columns that are known to identify a row."""
    value_columns: frozenset[int] = frozenset()
    """The columns of labels, predictions or outputs, which do not identify a row."""
    feature_columns: frozenset[int] = frozenset()
    """For embeddings, the columns of features. They can match rows, but are no key for an output on their own."""
    _id_indexes: dict[KeyColumns, IdIndex] = field(default_factory=dict, init=False)
    _compound_keys: dict[tuple[int, ...], KeyColumns] = field(default_factory=dict, init=False)
    _lock: RLock = field(default_factory=RLock, init=False)

    @classmethod
    def from_data(
        cls, data: TableOrArray, origin: str, key: KeyColumns = (), value_columns: frozenset[int] = frozenset()
    ) -> RowSource:
        return cls(origin, len(data), data if isinstance(data, Table) else None, key, value_columns)

    def read_ids(self, key: KeyColumns) -> pl.Series:
        assert self.table is not None
        return read_ids(self.table, key)

    def get_id_index(self, key: KeyColumns) -> IdIndex:
        """The index that matches other rows to these by `key`. Raises `InputError` for an empty or repeated id."""
        with self._lock:
            if key not in self._id_indexes:
                self._id_indexes[key] = IdIndex(self.read_ids(key), self.origin)
        return self._id_indexes[key]

    def find_compound_key(self, columns: tuple[int, ...]) -> KeyColumns:
        """The first few of `columns` that are unique together; empty if there are none."""
        with self._lock:
            if columns not in self._compound_keys:
                self._compound_keys[columns] = () if self.table is None else find_compound_key(self.table, columns)
        return self._compound_keys[columns]

    def get_column_names(self, key: KeyColumns) -> tuple[str, ...]:
        table = self.table
        if table is None:
            return ()
        return tuple(
            ((table.has_header or index in table.index_columns) and table.names[index]) or "id" for index in key
        )

    def find_attributes(self, names: Sequence[str]) -> KeyColumns:
        return tuple(self.attributes[normalize_name(name)] for name in names)

    @cached_property
    def ids(self) -> pl.Series | None:
        return self.read_ids(self.key) if self.key else None

    @property
    def id_index(self) -> IdIndex | None:
        return self.get_id_index(self.key) if self.key else None

    @cached_property
    def attributes(self) -> dict[str, int]:
        """By normalized name, the columns that must agree between two tables of the same rows."""
        if self.table is None:
            return {}
        return {
            normalize_name(self.table.names[index]): index
            for index in list_row_attributes(self.table, self.value_columns)
        }

    @cached_property
    def output_key(self) -> KeyColumns:
        """The columns that identify a row in an output: the key, or else attributes that are unique together."""
        if self.key or self.table is None:
            return self.key
        key = find_compound_key(self.table, list(self.attributes.values()))
        return () if self.feature_columns.issuperset(key) else key

    @cached_property
    def frame_index_key(self) -> KeyColumns:
        """The column of row numbers that pandas or R wrote, if there is one."""
        index = None if self.table is None else find_index_column(self.table)
        return () if index is None else (index,)

    @cached_property
    def has_informative_index(self) -> bool:
        """Whether those row numbers are unique and differ from the default 0, 1, 2, ..."""
        if not self.frame_index_key:
            return False
        index = self.read_ids(self.frame_index_key)
        numbers = parse_row_numbers(index)
        return numbers is not None and not is_range_index(numbers) and not index.is_duplicated().any()
