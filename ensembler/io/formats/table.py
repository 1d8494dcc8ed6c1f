"""The `Table` type, and conversion of its cells to text or numbers. Importing this does not load Polars."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.errors import InputError, suggest_name
from ensembler.io.formats.name_keywords import normalize_name
from ensembler.utils.messages import format_list

if TYPE_CHECKING:
    import polars as pl

MISSING_TOKENS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-")
"""Lowercase representations of a missing number."""

ColumnKind: TypeAlias = Literal["fraction", "whole", "text"]

_KIND_SAMPLE_ROW_COUNT = 200
_AMBIGUOUS_COMMA_PATTERN = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_THOUSANDS_PATTERNS = (
    (",", r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", r",\d{3}[,.]"),
    (r"\.", r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$", r"\.\d{3}[,.]"),
    (r"\s", r"^[+-]?[1-9]\d{0,2}(\s\d{3})+([.,]\d*)?$", r"\s"),
)
"""A separator, a number grouped by it, and a pattern in which it cannot be a decimal mark."""


def _strip_thousands_separators(text: pl.Series) -> pl.Series:
    """Remove thousands separators if the column identifies them unambiguously."""
    text = text.str.strip_chars().str.replace("\N{MINUS SIGN}", "-", literal=True)
    for separator, grouped_pattern, unambiguous_pattern in _THOUSANDS_PATTERNS:
        matching_cells = text.filter(text.str.contains(separator))
        if (
            matching_cells.str.contains(unambiguous_pattern).any()
            and matching_cells.str.contains(grouped_pattern).all()
        ):
            return text.str.replace_all(separator, "")
    return text


def _parse_numbers(text: pl.Series) -> pl.Series:
    """Parse numbers with a decimal point or a decimal comma. Other cells become null."""
    parsed = text.cast(float, strict=False)
    if parsed.null_count() == text.null_count():
        return parsed
    parsed = text.str.replace(",", ".", literal=True).cast(float, strict=False)
    if parsed.null_count() == text.null_count():
        return parsed
    return _strip_thousands_separators(text).str.replace(",", ".", literal=True).cast(float, strict=False)


def find_number_cells(text: pl.Series) -> Array:
    """Return the mask of the cells that are numbers."""
    return _parse_numbers(text).is_not_null().to_numpy()


def _find_unparsed_rows(text: pl.Series, parsed: pl.Series) -> Array:
    """Return the indices of cells that are neither numbers nor missing values."""
    if parsed.null_count() == text.null_count():
        return np.empty(0, int)
    is_missing = text.str.strip_chars().str.to_lowercase().is_in(MISSING_TOKENS).fill_null(True)
    return (parsed.is_null() & ~is_missing).arg_true().to_numpy()


@dataclass(frozen=True, eq=False)
class Table:
    """Columns are accessed by index, so that Polars never interprets a name as a pattern."""

    origin: str
    """The file or argument name for messages."""
    names: tuple[str, ...]
    """Column numbers from 1 if there is no header."""
    columns: Sequence[pl.Series]
    has_header: bool = True
    index: int | None = None
    """The column that was a pandas index."""
    has_decimal_comma: bool = False
    """Whether the file's dialect implies that a comma in a number is a decimal mark."""
    index_levels: tuple[int, ...] = ()
    """The columns that were the named levels of a pandas MultiIndex."""
    _kinds: dict[int, ColumnKind] = field(default_factory=dict, init=False)

    @property
    def index_columns(self) -> tuple[int, ...]:
        return self.index_levels if self.index is None else (self.index,)

    def __len__(self) -> int:
        return len(self.columns[0])

    def select_rows(self, rows: Array) -> Table:
        """Return the rows at the increasing indices `rows`. A contiguous range is not copied."""
        start, is_contiguous = int(rows[0]), rows[-1] - rows[0] == len(rows) - 1
        columns = [column.slice(start, len(rows)) if is_contiguous else column.gather(rows) for column in self.columns]
        return replace(self, columns=columns)

    def take_rows(self, rows: Array) -> Table:
        """Return the rows at the indices `rows`, in that order."""
        return replace(self, columns=[column.gather(rows) for column in self.columns])

    def select_columns(self, columns: Sequence[int]) -> Table:
        return replace(
            self,
            names=tuple(self.names[index] for index in columns),
            columns=[self.columns[index] for index in columns],
            index=columns.index(self.index) if self.index in columns else None,
            index_levels=tuple(columns.index(index) for index in self.index_levels if index in columns),
        )

    def find_column(self, name: str | None) -> int | None:
        """Return the index of the column `name`. Without an exact match, case and spacing are ignored."""
        if name is None:
            return None
        matches = [column_index for column_index, column_name in enumerate(self.names) if column_name == name]
        matches = matches or [
            column_index
            for column_index, column_name in enumerate(self.names)
            if column_name and normalize_name(column_name) == normalize_name(name)
        ]
        if len(matches) > 1 and not all(
            self.columns[column_index].equals(self.columns[matches[0]]) for column_index in matches
        ):
            raise InputError(f"{self.origin} has {len(matches)} different columns named {name!r}. Keep one.")
        return matches[0] if matches else None

    def require_column(self, name: str, option_name: str) -> int:
        if (column_index := self.find_column(name)) is None:
            raise InputError(
                f"{self.origin} has no column {name!r}, which {format_option(option_name)} names. "
                f"{suggest_name(name, self.names)}"
            )
        return column_index

    def format_columns(self, columns: Sequence[int] | None = None) -> str:
        names = self.names if columns is None else [self.names[column_index] for column_index in columns]
        return format_list([repr(name) for name in names], 8)

    def is_text(self, column_index: int) -> bool:
        dtype = self.columns[column_index].dtype
        return not (dtype.is_numeric() or dtype.is_nested() or dtype.to_python() is bool)

    def is_nested(self, column_index: int) -> bool:
        return self.columns[column_index].dtype.is_nested()

    def infer_kind(self, column_index: int) -> ColumnKind:
        """Infer the majority type of a column, so that one invalid cell is reported and does not hide the column."""
        if column_index not in self._kinds:
            self._kinds[column_index] = self._compute_kind(column_index)
        return self._kinds[column_index]

    def _compute_kind(self, column_index: int) -> ColumnKind:
        column = self.columns[column_index]
        if self.is_nested(column_index):
            inner = getattr(column.dtype, "inner", None)
            return "fraction" if inner and inner.is_float() else "whole" if inner and inner.is_numeric() else "text"
        if self.is_text(column_index):
            head = column.head(_KIND_SAMPLE_ROW_COUNT).cast(str)
            if 2 * len(_find_unparsed_rows(head, _parse_numbers(head))) > len(head):
                return "text"
            if (
                not head.cast(int, strict=False).has_nulls()
                and not column.cast(str).cast(int, strict=False).has_nulls()
            ):
                return "whole"
            column = _parse_numbers(column.cast(str))
        if not column.dtype.is_float() and not column.dtype.is_decimal():
            return "whole"
        if isinstance(first := column[0], float) and first % 1 > 0:
            return "fraction"
        values = column.cast(float).to_numpy()
        values = values[np.isfinite(values)]
        return "whole" if len(values) and np.array_equal(values, np.rint(values)) else "fraction"

    def read_text(self, column_index: int) -> pl.Series:
        if self.is_nested(column_index):
            raise InputError(f"{self._format_location(column_index)} has several values per cell; expected one.")
        return self.columns[column_index].cast(str)

    def read_numbers(self, column_index: int, allow_text: bool = False) -> Array:
        """Return a column as floats, with NaN for missing values, and with `allow_text` for any other text.

        A list column gives a matrix.
        """
        column = self.columns[column_index]
        if column.dtype.is_float():
            return column.to_numpy()
        if self.is_nested(column_index):
            try:
                matrix = column.to_numpy()
                return matrix if matrix.ndim > 1 else np.array(column.to_list(), float)
            except (ValueError, TypeError):
                raise InputError(
                    f"{self._format_location(column_index)} must hold as many numbers in each row."
                ) from None
        if not self.is_text(column_index):
            return column.cast(float).to_numpy()
        text = self.read_text(column_index)
        parsed = text.cast(float, strict=False)
        if parsed.null_count() == text.null_count():
            return parsed.to_numpy()
        parsed = _parse_numbers(text)
        if not allow_text and len(invalid_rows := _find_unparsed_rows(text, parsed)):
            raise InputError(
                f"{self._format_location(column_index)} has {text[int(invalid_rows[0])][:60]!r} "
                f"in row {invalid_rows[0] + 1:,}, which is not a plain number. "
                "Save numbers without units or brackets, and no totals or notes below them."
            )
        comma_cells = text.filter(text.str.contains(",", literal=True)).str.strip_chars()
        if len(comma_cells) and not self.has_decimal_comma and comma_cells.str.contains(_AMBIGUOUS_COMMA_PATTERN).all():
            raise InputError(
                f"{self._format_location(column_index)} has {comma_cells[0]!r}, where the comma may mark decimals or "
                "thousands. Save the numbers with a decimal point and no thousands separator."
            )
        return parsed.to_numpy()

    def read_values(self, column_index: int) -> Array:
        """Return a column as numbers if all cells are numeric, or else as text with None for empty cells."""
        column = self.columns[column_index]
        if self.is_nested(column_index):
            return self.read_numbers(column_index)
        if not self.is_text(column_index):
            return column.to_numpy() if not column.dtype.is_decimal() else self.read_numbers(column_index)
        numbers = self.read_text(column_index).cast(float, strict=False)
        if not numbers.has_nulls() and (numbers.head(_KIND_SAMPLE_ROW_COUNT) % 1 > 0).any():
            return numbers.to_numpy()
        text = self.read_text(column_index).str.strip_chars()
        if (integers := text.cast(int, strict=False)).null_count() == 0:
            return integers.to_numpy()
        parsed = _parse_numbers(text)
        if len(_find_unparsed_rows(text, parsed)) == 0:
            return self.read_numbers(column_index)
        return text.replace("", None).to_numpy()

    def _format_location(self, column_index: int) -> str:
        return f"{self.origin}: column {self.names[column_index]!r}"


TableOrArray: TypeAlias = Table | Array
"""The content of one file, dataframe or array."""


def concatenate_columns(columns: Sequence[pl.Series]) -> pl.Series:
    """Concatenate `columns`, as text if their dtypes differ."""
    if len({column.dtype for column in columns}) > 1:
        columns = [column.cast(str) for column in columns]
    concatenated = columns[0].clone()
    for column in columns[1:]:
        concatenated.append(column)
    return concatenated


def concatenate_tables(tables: Sequence[Table], origin: str) -> Table:
    """Concatenate the rows of tables with the same columns, such as one table per fold."""
    first = tables[0]
    for table in tables[1:]:
        if sorted(map(normalize_name, table.names)) != sorted(map(normalize_name, first.names)):
            raise InputError(
                f"{table.origin} has the columns {table.format_columns()}, but {first.origin}, another fold of the "
                f"same candidate, has {first.format_columns()}."
            )
    columns = [
        concatenate_columns(
            [
                table.columns[column_index if table.names[column_index] == name else table.find_column(name) or 0]
                for table in tables
            ]
        )
        for column_index, name in enumerate(first.names)
    ]
    return replace(first, origin=origin, columns=columns)
