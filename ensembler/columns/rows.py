"""The rows of a table of raw inputs, and the conversion of a column to texts, images, numbers or categories."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from ensembler.data.pool import Array
from ensembler.errors import InputError, suggest_name
from ensembler.io.formats.dataframes import as_table
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import MISSING_TOKENS, Table
from ensembler.io.memory_loader import is_frame

T = TypeVar("T", bound=Hashable)

_EPOCH = datetime(1970, 1, 1)
_INTEGER_PATTERN = re.compile(r"0*(\d+)(?:\.0+)?")
_BOOLEAN_CATEGORIES = {"true": "1", "false": "0"}


def factorize_values(values: Sequence[T]) -> tuple[list[T], Array]:
    """Return the distinct `values` in order of appearance, and each value's index among them."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return list(indices), np.fromiter(map(indices.__getitem__, values), np.intp, len(values))


def _normalize_category(cell: str) -> str:
    """A CSV file and a data frame write one category differently: `007`, `7` and `7.0`, or `TRUE` and `true`."""
    category = cell.strip().casefold()
    return match[1] if (match := _INTEGER_PATTERN.fullmatch(category)) else _BOOLEAN_CATEGORIES.get(category, category)


def parse_timestamp(cell: str) -> float:
    """Return the local time of an ISO 8601 date in seconds since 1970, or NaN if `cell` is not one."""
    try:
        return (datetime.fromisoformat(cell.strip().replace("/", "-")).replace(tzinfo=None) - _EPOCH).total_seconds()
    except ValueError:
        return np.nan


@dataclass(frozen=True)
class InputRows:
    """A table whose columns are read by name."""

    table: Table
    file: Path | None = None
    objects: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    """By index, the columns that hold Python objects, such as images. They are null in `table`."""

    def __len__(self) -> int:
        return len(self.table)

    def take_rows(self, rows: Array) -> InputRows:
        objects = {index: [cells[row] for row in rows] for index, cells in self.objects.items()}
        return replace(self, table=self.table.take_rows(rows), objects=objects)

    @cached_property
    def _indices(self) -> dict[str, int]:
        """The index of each name that only one column has."""
        counts = Counter(self.table.names)
        return {name: index for index, name in enumerate(self.table.names) if counts[name] == 1}

    def get_column_index(self, column: str) -> int:
        if (index := self._indices.get(column)) is None and (index := self.table.find_column(column)) is None:
            raise InputError(f"{self.table.origin} has no column {column!r}. {suggest_name(column, self.table.names)}")
        return index

    def _get_scalar_index(self, column: str) -> int:
        if (index := self.get_column_index(column)) in self.objects or self.table.is_nested(index):
            raise InputError(f"{self.table.origin}: column {column!r} must hold one string or number in each row.")
        return index

    def _read_strings(self, column: str) -> pl.Series:
        """A call to Polars costs more than the rest of one row's encoding, so a needless cast is avoided."""
        cells = self.table.columns[self._get_scalar_index(column)]
        return cells if cells.dtype == pl.String else cells.cast(str)

    def read_texts(self, column: str) -> list[str]:
        """Return the cells unchanged, with an empty string for a missing one."""
        return [cell or "" for cell in self._read_strings(column).to_list()]

    def read_categories(self, column: str, rows: Array | slice = slice(None)) -> tuple[list[str], Array]:
        """Return the distinct normalized cells of `rows`, and each such row's index among them."""
        cells, cell_indices = factorize_values(np.array(self.read_texts(column), object)[rows].tolist())
        categories, indices = factorize_values(list(map(_normalize_category, cells)))
        return categories, indices[cell_indices]

    def read_numbers(self, column: str) -> Array:
        """Return float64 `(rows,)`, with NaN for a cell that is not a number."""
        return self.table.read_numbers(self._get_scalar_index(column), allow_text=True).astype(np.float64)

    def read_timestamps(self, column: str) -> Array:
        cells, indices = factorize_values(self.read_texts(column))
        return np.array(list(map(parse_timestamp, cells)))[indices]

    def read_images(self, column: str) -> list[Any]:
        """Return each row's absolute path or in-memory image, or None if it is missing.

        Relative paths start from the table's directory, unless they exist only in the working directory.
        """
        index = self.get_column_index(column)
        cells = [_to_image(cell) for cell in self.objects.get(index) or self.read_texts(column)]
        paths = [cell for cell in cells if isinstance(cell, Path) and not cell.is_absolute()]
        directories = [*([self.file.parent] if self.file else []), Path.cwd()]
        directory = next((root for root in directories if any(is_file(root / path) for path in paths)), directories[0])
        return [directory / cell if isinstance(cell, Path) else cell for cell in cells]


def is_file(path: str | PathLike[str]) -> bool:
    """Unlike `Path.is_file`, this accepts any text, such as one that is too long to be a path."""
    return os.path.isfile(path)  # noqa: PTH113


def _to_image(cell: Any) -> Any:
    if not isinstance(cell, str | PathLike):
        return cell
    path = os.fspath(cell).strip().replace("\\", "/")
    return None if path.lower() in MISSING_TOKENS else Path(os.path.expanduser(path))  # noqa: PTH111


def open_rows(data: Any, origin: str, expected_names: Collection[str] = ()) -> InputRows:
    """Read a table file or a data frame, which `origin` names. Rows to predict have `expected_names`."""
    if is_frame(data):
        return InputRows(as_table(data, origin))
    path = Path(data).expanduser().absolute()
    return InputRows(FileReader().read_named_columns(path, expected_names), path)
