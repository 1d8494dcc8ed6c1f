"""The features of tabular columns: piecewise linear encodings of numbers and dates, and indicators of categories."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import TypeAdapter

from ensembler.columns.block import Block, ColumnCandidate, SavedBlock
from ensembler.columns.rows import InputRows
from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import FileWriter
from ensembler.io.formats.table import MISSING_TOKENS
from ensembler.runtime.progress import log
from ensembler.utils.messages import format_list

TabularKind: TypeAlias = Literal["number", "date", "category"]

ROWS_PER_BIN = 200
BIN_COUNT_RANGE = (3, 16)
TAIL_FRACTION = 0.02
"""An outlier is over twice as far from the median as the quantile that cuts off this fraction of the values."""
MIN_CATEGORY_FRACTION, MIN_CATEGORY_ROWS_RANGE = 0.01, (3, 10)
"""A category needs this fraction of the rows, clipped to this range. A rarer one has no indicator, like a new one."""
MAX_CATEGORY_COUNT = 256
MAX_WIDTH = 2048
"""With many columns, each gets fewer bins or categories, so that the features number about this many."""
DATE_PERIOD_DAYS = (1, 7, 365.2425)
_SECONDS_PER_DAY = 86_400


def read_continuous_values(rows: InputRows, column: str, kind: TabularKind) -> Array:
    """Return float64 `(rows,)`, with NaN for the cells that are categories."""
    if kind == "category":
        return np.full(len(rows), np.nan)
    return rows.read_numbers(column) if kind == "number" else rows.read_timestamps(column)


def read_other_cells(rows: InputRows, column: str, values: Array) -> tuple[list[str], Array, Array]:
    """Return the categories of the rows where `values` is NaN, each such row's category index, and those rows."""
    if not len(other_rows := np.flatnonzero(np.isnan(values))):
        return [], other_rows, other_rows
    categories, indices = rows.read_categories(column, other_rows)
    return categories, indices, other_rows


def compute_knots(values: Array, bin_count: int) -> Array:
    """Return increasing bin edges at quantiles of the finite `values`. The outer two exclude outliers.

    A value is weighted by the square root of its count, so that a column of mostly zeros has bins for the others.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= 2:
        return distinct

    def get_quantiles(levels: Array | list[float]) -> Array:
        return np.quantile(distinct, levels, weights=np.sqrt(counts), method="inverted_cdf")

    tail_fraction = max(TAIL_FRACTION, 1.5 / np.sqrt(counts).sum())  # A single outlier is always in the tail.
    low, median, high = get_quantiles([min(tail_fraction, 0.5), 0.5, max(1 - tail_fraction, 0.5)])
    limits = (max(distinct[0], 2 * low - median), min(distinct[-1], 2 * high - median)) if low < high else distinct
    return np.unique([limits[0], *get_quantiles(np.arange(1, bin_count) / bin_count), limits[-1]])


class ColumnEncoding(Options):
    """The features of one column. Any cell that is not a number or a date is a category, even a missing one."""

    column: str
    kind: TabularKind
    knots: tuple[float, ...] = ()
    """The bin edges. A bin's feature rises linearly from 0 to 1 between its two."""
    median: float = 0.0
    """The value in the rows that have none."""
    categories: tuple[str, ...] = ()
    """Those that have an indicator."""
    has_rare_categories: bool = False
    """Whether any others occurred in training, not counting missing values."""

    @classmethod
    def fit_column(cls, rows: InputRows, column: str, kind: TabularKind, max_width: int) -> Self:
        values = read_continuous_values(rows, column, kind)
        categories, indices, _ = read_other_cells(rows, column, values)
        counts = dict(zip(categories, np.bincount(indices).tolist(), strict=True))
        min_count = np.clip(MIN_CATEGORY_FRACTION * len(rows), *MIN_CATEGORY_ROWS_RANGE)
        frequent = sorted(
            (name for name in counts if counts[name] >= min_count), key=lambda name: (-counts[name], name)
        )
        frequent = frequent[: min(MAX_CATEGORY_COUNT, max(max_width, BIN_COUNT_RANGE[1]))]
        finite = values[np.isfinite(values)]
        bin_count = min(max_width, int(np.clip(len(finite) // ROWS_PER_BIN, *BIN_COUNT_RANGE)))
        return cls(
            column=column,
            kind=kind,
            knots=tuple(compute_knots(finite, bin_count).tolist()),
            median=float(np.median(finite)) if len(finite) else 0.0,
            categories=tuple(frequent),
            has_rare_categories=bool(counts.keys() - {*frequent, *MISSING_TOKENS}),
        )

    @property
    def width(self) -> int:
        return len(self.knots[1:]) + 2 * len(DATE_PERIOD_DAYS) * (self.kind == "date") + len(self.categories)

    def encode_rows(self, rows: InputRows) -> Array:
        """Return float32 `(rows, width)`."""
        values, knots = read_continuous_values(rows, self.column, self.kind), np.array(self.knots)
        filled = np.where(np.isnan(values), self.median, values)[:, None]
        features = [np.clip((filled - knots[:-1]) / np.diff(knots), 0, 1)]
        if self.kind == "date":
            angles = 2 * np.pi * (filled / (_SECONDS_PER_DAY * np.array(DATE_PERIOD_DAYS)) % 1)
            features += [np.sin(angles), np.cos(angles)]
        return np.hstack([*features, self._encode_categories(rows, values)], dtype=np.float32)

    def _encode_categories(self, rows: InputRows, values: Array) -> Array:
        categories, indices, other_rows = read_other_cells(rows, self.column, values)
        positions = {name: position for position, name in enumerate(self.categories)}
        # pandas reads `NA` as a missing value, so a spelling that training lacks takes that of training.
        missing_position = next((positions[name] for name in self.categories if name in MISSING_TOKENS), -1)
        positions = dict.fromkeys(MISSING_TOKENS, missing_position) | positions
        if not self.has_rare_categories and (unseen := [name for name in categories if name not in positions]):
            location = f"{rows.table.origin}: column {self.column!r} has {format_list(list(map(repr, unseen)))}"
            if self.kind != "category":
                raise InputError(f"{location}, expected {'an ISO date' if self.kind == 'date' else 'a plain number'}.")
            log.warning("%s, which no training row has. Such a category has no effect.", location)
        indicators = np.zeros((len(rows), len(self.categories) + 1), np.float32)
        indicators[other_rows, np.array([positions.get(name, -1) for name in categories], int)[indices]] = 1
        return indicators[:, :-1]


_ENCODINGS_ADAPTER = TypeAdapter(tuple[ColumnEncoding, ...])


@dataclass(frozen=True, eq=False)
class TabularBlock(Block):
    kind = "tabular"
    main_file = "tabular.json"

    candidates: tuple[ColumnCandidate, ...]
    encodings: tuple[ColumnEncoding, ...]

    @classmethod
    def fit_columns(cls, name: str, rows: InputRows, kinds: Mapping[str, TabularKind]) -> Self:
        max_width = max(1, MAX_WIDTH // len(kinds))
        encodings = tuple(ColumnEncoding.fit_column(rows, column, kind, max_width) for column, kind in kinds.items())
        width = sum(encoding.width for encoding in encodings)
        return cls((ColumnCandidate(name=name, columns=tuple(kinds), width=width),), encodings)

    def embed_rows(self, rows: InputRows) -> list[Array]:
        return [np.hstack([encoding.encode_rows(rows) for encoding in self.encodings])]

    def get_file_writers(self) -> dict[str, FileWriter]:
        return {self.main_file: lambda file: file.write(_ENCODINGS_ADAPTER.dump_json(self.encodings, indent=1))}

    @classmethod
    def load_block(cls, saved: SavedBlock) -> Self:
        return cls(saved.candidates, _ENCODINGS_ADAPTER.validate_json(saved.read_verified_bytes()))
