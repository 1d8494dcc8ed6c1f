"""Matching rows by their ids."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.input_errors import NotAPredictionFileError
from ensembler.utils.messages import format_first_items, pluralize

if TYPE_CHECKING:
    import polars as pl

_MAX_EXACT_FLOAT = 2.0**53
_OVERLAP_SAMPLE_SIZE = 50
_PADDING_PATTERN = r"^(?:(-?\d+)[.,]0+|([\d-]{10})[ T]00:00:00(?:\.0+)?|([\d-]{10} [\d:]{8})\.0+)$"
_PADDING_SCREEN_PATTERN = r"^\s|\s$|[.,:]0+$"
"""Every id that normalization changes matches this, which is much faster to test."""
_PATH_PART_PATTERNS = (r"^.*[/\\]", r"\.[A-Za-z]\w{1,4}$", r"^.*[/\\]|\.[A-Za-z]\w{1,4}$")
"""The parts of a file path that one table may omit: the directory, the extension, or both."""
_KEY_SEPARATOR = "\x1f"
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15


def split_ids(ids: pl.Series) -> list[pl.Series]:
    """The columns of ids, which are a struct for a compound key."""
    return ids.struct.unnest().get_columns() if ids.dtype.is_nested() else [ids]


def format_id(row_id: object) -> str:
    """One row's id for a message or a report."""
    return "/".join(map(str, row_id.values())) if isinstance(row_id, dict) else str(row_id)


def _join_columns(columns: Iterable[pl.Series]) -> pl.Series:
    return reduce(lambda left, right: left + _KEY_SEPARATOR + right, (column.cast(str) for column in columns))


def hash_columns(columns: Iterable[pl.Series]) -> pl.Series:
    """A 64-bit hash of each row's cells."""
    return reduce(lambda hashes, other: hashes * _HASH_MULTIPLIER + other, (column.hash() for column in columns))


def _normalize_column(column: pl.Series) -> pl.Series:
    if column.str.contains(_PADDING_SCREEN_PATTERN).any():
        column = column.str.strip_chars().str.replace(_PADDING_PATTERN, "${1}${2}${3}")
    return column.fill_null("") if column.has_nulls() else column


def normalize_columns(ids: pl.Series) -> list[pl.Series]:
    """The columns of ids, without surrounding spaces, an integer's `.0` or a date's `00:00:00`."""
    return [_normalize_column(column) for column in split_ids(ids)]


def normalize_ids(ids: pl.Series) -> pl.Series:
    """Normalized ids as one text column."""
    return _join_columns(normalize_columns(ids))


def _iter_id_variants(left: pl.Series, right: pl.Series) -> Iterator[tuple[pl.Series, pl.Series]]:
    """Two columns of normalized ids: verbatim, then as numbers (`007` is `7e0`), then as file names."""
    yield left, right
    numbers = [ids.str.replace(",", ".", literal=True).cast(float, strict=False) for ids in (left, right)]
    if all(not ids.has_nulls() and (ids.abs() < _MAX_EXACT_FLOAT).all() for ids in numbers):
        yield numbers[0], numbers[1]
    # Only one side is shortened, so that `train/1.jpg` is never `test/1.jpg`.
    for pattern in _PATH_PART_PATTERNS:
        if left.head(1).str.contains(pattern).any():
            yield left.str.replace_all(pattern, ""), right
        if right.head(1).str.contains(pattern).any():
            yield left, right.str.replace_all(pattern, "")


def match_id_formats(left: pl.Series, right: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The first variant of two columns of normalized ids in which they share the most values."""
    return max(_iter_id_variants(left, right), key=lambda pair: pair[1].is_in(pair[0].implode()).sum())


def _sort_hashes(columns: Sequence[pl.Series]) -> tuple[Array, Array]:
    """Return the sorted hashes of the rows, and the row index of each.

    `sort` is several times faster than `argsort`, so the index replaces each hash's low bits. The few hashes that
    share their high bits are then put in order by a stable sort, which takes linear time on nearly sorted values.
    """
    hashes = hash_columns(columns).to_numpy()
    index_mask = np.uint64((1 << len(hashes).bit_length()) - 1)
    packed = hashes & ~index_mask | np.arange(len(hashes), dtype=np.uint64)
    packed.sort()
    order = (packed & index_mask).view(np.int64)
    hashes = hashes[order]
    correction = np.argsort(hashes, kind="stable")
    return hashes[correction], order[correction]


class _HashIndex:
    """Ids by their 64-bit hashes, which sort several times faster than a join matches the ids themselves."""

    def __init__(self, columns: Sequence[pl.Series]) -> None:
        self._sorted_hashes, self._sort_order = _sort_hashes(columns)
        self.is_unique = bool(np.diff(self._sorted_hashes).all())

    def find_order(self, columns: Sequence[pl.Series]) -> Array | None:
        """The index in `columns` of each indexed id, or -1 if it is absent. None if they have repeated or other ids."""
        rows, expected = self._sort_order, self._sorted_hashes
        if len(columns[0]) > len(rows) or not self.is_unique:
            return None
        hashes, sort_order = _sort_hashes(columns)
        if len(hashes) < len(rows):
            positions = np.searchsorted(expected, hashes)
            rows, expected = rows.take(positions, mode="clip"), expected.take(positions, mode="clip")
        if not (np.array_equal(hashes, expected) and np.diff(hashes).all()):
            return None
        order = np.full(len(self._sort_order), -1)
        order[rows] = sort_order
        return order


def _format_id_list(ids: pl.Series) -> str:
    return format_first_items((str(row_id).replace(_KEY_SEPARATOR, "/") for row_id in ids), len(ids))


def hash_id_sequence(ids: pl.Series) -> int:
    hashes = normalize_ids(ids).hash().to_numpy()
    return int((hashes * np.arange(1, 2 * len(ids), 2, dtype=np.uint64)).sum())


def parse_row_numbers(ids: pl.Series) -> Array | None:
    """Ids as integers, if they all are."""
    if normalize_ids(ids.head(1)).cast(int, strict=False).has_nulls():
        return None
    if (numbers := ids.cast(int, strict=False)).has_nulls():
        numbers = normalize_ids(ids).cast(int, strict=False)
    return None if numbers.has_nulls() else numbers.to_numpy()


def is_range_index(numbers: Array) -> bool:
    """Whether `numbers` is the default index 0, 1, 2, ..."""
    return np.array_equal(numbers, np.arange(len(numbers)))


def check_unique_ids(ids: pl.Series, origin: str) -> pl.Series:
    """Return the normalized ids. Raises `InputError` if one is empty or repeated."""
    normalized = normalize_ids(ids)
    if len(empty := (normalized == "").arg_true()):
        raise InputError(
            f"{origin} has no id in {pluralize(len(empty), 'row')}: {_format_id_list(empty + 1)}. "
            "Remove any totals or notes below the table."
        )
    if len(repeated := normalized.filter(normalized.is_duplicated()).unique(maintain_order=True)):
        raise InputError(
            f"{origin} has {pluralize(len(repeated), 'repeated id')}: {_format_id_list(repeated)}. "
            f"Ids must be unique; if other columns identify the rows, name each with {format_option('id')}. "
            f"If it stacks several models' rows, name their column with {format_option('model-column')}; if repeats of "
            "cross-validation, number them in a column `repeat`."
        )
    return normalized


class IdIndex:
    """The ids that other tables are aligned to. It may be shared between threads."""

    def __init__(self, ids: pl.Series, origin: str) -> None:
        self.ids = ids.rechunk()
        self.origin = origin
        self._columns = normalize_columns(self.ids)
        self._hash_index = _HashIndex(self._columns)
        if not self._hash_index.is_unique or (len(self._columns) == 1 and (self._columns[0] == "").any()):
            check_unique_ids(self.ids, origin)
        self._last_match: tuple[pl.Series, Array | None] = (self.ids, None)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _keys(self) -> pl.Series:
        return _join_columns(self._columns)

    def has_overlap(self, ids: pl.Series) -> bool:
        """Whether more than half of the leading `ids` are in this index."""
        pairs = _iter_id_variants(self._keys, normalize_ids(ids.head(_OVERLAP_SAMPLE_SIZE)))
        return any(2 * int(head.is_in(keys.implode()).sum()) > len(head) for keys, head in pairs)

    def find_order(self, ids: pl.Series, origin: str, allow_absent: bool = False) -> Array | None:
        """The indices in `ids` of these rows, or None if they are in order already.

        With `allow_absent`, `ids` may be a subset, and a row that it lacks has the index -1.
        """
        if len(ids) < len(self) and not allow_absent:
            raise self._make_mismatch_error(ids, origin)
        last_ids, order = self._last_match  # Files written by one program usually share a row order.
        if ids[-1] == last_ids[-1] and ids.equals(last_ids):
            return order
        order = self._hash_index.find_order([column.cast(str) for column in split_ids(ids)])
        if order is None:
            order = self._find_normalized_order(ids, origin)
        if np.array_equal(order, np.arange(len(order))):
            order = None
        self._last_match = (ids, order)
        return order

    def _find_normalized_order(self, ids: pl.Series, origin: str) -> Array:
        columns = zip(self._columns, normalize_columns(ids), strict=True)
        expected, actual = zip(*(match_id_formats(*pair) for pair in columns), strict=True)
        if (order := _HashIndex(expected).find_order(actual)) is None:
            raise self._make_mismatch_error(ids, origin)
        return order

    def _make_mismatch_error(self, ids: pl.Series, origin: str) -> InputError:
        normalized = normalize_ids(ids)
        missing = self._keys.filter(~self._keys.is_in(normalized.implode()))
        extra = normalized.filter(~normalized.is_in(self._keys.implode()))
        if len(missing) == len(self):
            return NotAPredictionFileError(
                f"{origin} has no id in common with {self.origin}: it has {pluralize(len(normalized), 'id')} "
                f"({_format_id_list(normalized)}), against {len(self):,} ({_format_id_list(self._keys)}). "
                f"If that is the wrong column, name the right one with {format_option('id')}."
            )
        check_unique_ids(normalized, origin)
        differences = [f"{pluralize(len(missing), 'id')} missing ({_format_id_list(missing)})"] if len(missing) else []
        differences += [f"{pluralize(len(extra), 'extra id')} ({_format_id_list(extra)})"] if len(extra) else []
        return InputError(
            f"{origin} does not have the ids of {self.origin}: {' and '.join(differences)}; "
            f"{pluralize(len(normalized), 'row')} against {len(self):,}."
        )
