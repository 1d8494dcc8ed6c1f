"""Matching the rows of one source to those of another: by key where they share one, and otherwise by position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import KeyColumns
from ensembler.io.alignment.id_index import is_range_index, match_id_formats, normalize_ids, parse_row_numbers
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats import name_keywords

if TYPE_CHECKING:
    import polars as pl

MIN_MOVED_FRACTION = 0.5
"""Of the cells that differ between two columns, the fraction that must occur in other rows to prove a reordering."""


@dataclass(frozen=True)
class RowJoin:
    """A source's rows, matched to a reference's by key."""

    order: Array | None
    """For each row of the reference, its index in the source; None if they are in the same order.

    A row that the source lacks has the index -1.
    """
    source_key: KeyColumns
    reference_key: KeyColumns


def join_rows(source: RowSource, reference: RowSource, allow_absent: bool = False) -> RowJoin | None:
    """Matches by the keys of both, or else by shared columns that are unique together. None if there are neither.

    With `allow_absent`, `source` may lack rows.
    """
    if source.key and len(source.key) == len(reference.key):
        join = _join_on(source, source.key, reference, reference.key, allow_absent)
        if join.order is None and _has_other_shared_attributes(source, reference) and is_row_counter(source):
            check_same_order(source, reference)  # A counter that was written after a shuffle matches any table.
        return join
    return _join_on_shared_columns(source, reference, allow_absent)


def _join_on(
    source: RowSource, source_key: KeyColumns, reference: RowSource, reference_key: KeyColumns, allow_absent: bool
) -> RowJoin:
    order = reference.get_id_index(reference_key).find_order(source.read_ids(source_key), source.origin, allow_absent)
    return RowJoin(order, source_key, reference_key)


def take_aligned_rows(values: Array, order: Array | None) -> Array:
    """Return the float `values` in `order` (see `RowJoin`), with NaN in the absent rows."""
    if order is None:
        return values
    aligned = values.take(order, axis=0)
    if len(values) < len(order):
        aligned[order < 0] = np.nan
    return aligned


def _has_other_shared_attributes(source: RowSource, reference: RowSource) -> bool:
    return any(source.attributes[name] not in source.key for name in _list_shared_attributes(source, reference))


def is_row_counter(source: RowSource) -> bool:
    """Whether the key of `source` is consecutive integers."""
    numbers = parse_row_numbers(source.read_ids(source.key))
    return numbers is not None and is_range_index(numbers - numbers[0])


def _list_shared_attributes(source: RowSource, reference: RowSource) -> list[str]:
    return [name for name in reference.attributes if name in source.attributes]


def _read_attribute(source: RowSource, name: str) -> pl.Series:
    return source.read_ids((source.attributes[name],))


def _join_on_shared_columns(source: RowSource, reference: RowSource, allow_absent: bool) -> RowJoin | None:
    names = {reference.attributes[name]: name for name in _list_shared_attributes(source, reference)}
    if not (reference_key := reference.find_compound_key(tuple(names))):
        return None
    source_key = tuple(source.attributes[names[index]] for index in reference_key)
    try:
        return _join_on(source, source_key, reference, reference_key, allow_absent)
    except InputError:
        # Features that were imputed or encoded in one table are unique together too, without being a key.
        is_named_key = all(map(name_keywords.is_id, reference.get_column_names(reference_key)))
        if is_named_key or source.row_count != reference.row_count:
            raise
        return None


def check_same_order(source: RowSource, reference: RowSource, order: Array | None = None) -> None:
    """Raises `InputError` if a shared column contradicts that `source`, taken in `order`, has `reference`'s rows."""
    for name in _list_shared_attributes(source, reference):
        column = _read_attribute(source, name)
        if _is_reordered(column if order is None else column.gather(order), _read_attribute(reference, name)):
            (column_name,) = source.get_column_names((source.attributes[name],))
            raise InputError(
                f"{source.origin} has the values of {column_name!r} in another order than {reference.origin}, and "
                f"no key to match its rows by. Save both with the columns that identify a row, and name each with "
                f"{format_option('id')}."
            )


def _is_reordered(column: pl.Series, reference_column: pl.Series) -> bool:
    if column.equals(reference_column):
        return False
    column, reference_column = match_id_formats(normalize_ids(column), normalize_ids(reference_column))
    differs = column != reference_column
    if not differs.any():
        return False
    moved = column.filter(differs).is_in(reference_column.filter(differs).implode())
    if moved.sum() >= MIN_MOVED_FRACTION * len(moved):
        return True
    # The columns may encode the same categories differently. In the same order, the codes then map one to one.
    codes, reference_codes = (series.rank("dense").to_numpy().astype(np.int64) for series in (column, reference_column))
    has_same_counts = np.array_equal(np.sort(np.bincount(codes)), np.sort(np.bincount(reference_codes)))
    return has_same_counts and len(np.unique(codes * len(codes) + reference_codes)) > codes.max()


def find_row_number_order(ids: pl.Series) -> Array | None:
    """The order that sorts `ids`, if they are the row numbers from 0 or 1, shuffled."""
    numbers = parse_row_numbers(ids)
    if numbers is None or numbers.min() not in (0, 1) or is_range_index(numbers - numbers.min()):
        return None
    order = np.argsort(numbers)
    return order if is_range_index(numbers[order] - numbers.min()) else None
