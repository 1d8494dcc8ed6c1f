"""Margins of the true class, and the blend weights at which they change sign. `accuracy` has the derivation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ensembler import Labels
from ensembler.extend import Array
from ensembler_plugins.metrics.base import get_array_namespace

TIE_BREAK_EPSILON = 2.0**-20
"""Added to a margin if the true class wins that tie, and otherwise subtracted. It exceeds float32's rounding error."""
_MAX_EXACT_ROWS = 2000
"""With more rows, the error bound allows for one row whose margin is below `TIE_BREAK_EPSILON`."""


def make_margin_function(labels: Labels, shape: tuple[int, ...]) -> partial[Any]:
    """Return a function from predictions `(rows * columns, candidates)` to margins `(rows, margins, candidates)`.

    Candidates are the last axis, so that SIMD instructions vectorize over them.
    """
    y_true = labels.y.reshape(len(labels), -1)
    if labels.task != "multiclass":
        return partial(_compute_binary_margins, (2 * y_true - 1).astype(np.float32)[..., None])
    margin_indices = np.arange(shape[1] - 1, dtype=np.uint32)[None]
    other_classes = margin_indices + (margin_indices >= y_true)
    row_offsets = np.arange(len(y_true), dtype=np.uint32)[:, None] * shape[1]
    tie_breaks = np.where(other_classes > y_true, TIE_BREAK_EPSILON, -TIE_BREAK_EPSILON).astype(np.float32)[..., None]
    true_indices = row_offsets + y_true.astype(np.uint32)
    return partial(_compute_multiclass_margins, true_indices, row_offsets + other_classes, tie_breaks)


def _compute_binary_margins(signs: Any, y_pred: Any) -> Any:
    return signs * (2 * y_pred.reshape(*signs.shape[:2], -1) - 1 - TIE_BREAK_EPSILON)


def _compute_multiclass_margins(true_indices: Any, other_indices: Any, tie_breaks: Any, y_pred: Any) -> Any:
    return y_pred[true_indices] - y_pred[other_indices] + tie_breaks


def compute_reciprocals(blend_margins: Any) -> Any:
    nonzero_margins = get_array_namespace(blend_margins).where(blend_margins == 0, -TIE_BREAK_EPSILON, blend_margins)
    return (-1 / nonzero_margins).astype(np.float32)


def compute_error_bound(counts: Any) -> Any:
    return 1.001 * counts.max() / counts.sum(dtype=np.int64) if len(counts) > _MAX_EXACT_ROWS else 1e-7


class WeightGrid(NamedTuple):
    """Blend weights spaced by `1 / bins_per_unit`. The methods return flat indices into `(bins, candidates)`.

    `margins` is `(rows, margins, candidates)`. `reciprocals` is -1 / the blend's margins, `(rows, margins, 1)`.
    Only products, minima and maxima apply to `margins`: XLA compiles a select to a branch, which is 3 times slower.
    """

    bins_per_unit: Any
    bin_count: int

    @classmethod
    def from_weights(cls, weights: Any) -> "WeightGrid":
        """The bin count has a minimum, so that most grids share one compiled program."""
        return cls((1 / weights[0]).astype(np.float32), max(len(weights), 100) + 1)

    def find_interval_ends(self, margins: Any, reciprocals: Any) -> Any:
        """Find where the first positive margin of the blend becomes negative."""
        xp = get_array_namespace(margins)
        return self._to_histogram_index((margins * xp.minimum(reciprocals, 0)).max(axis=1))

    def find_interval_starts(self, margins: Any, reciprocals: Any) -> Any:
        """Find where the last negative margin of the blend becomes positive."""
        odds = margins * get_array_namespace(margins).maximum(reciprocals, 0) + (reciprocals < 0) * np.float32(1e30)
        return self._to_histogram_index(odds.min(axis=1))

    def _to_histogram_index(self, odds: Any) -> Any:
        """`odds` is `(1 - weight) / weight`."""
        xp, width = get_array_namespace(odds), odds.shape[1]
        bin_indices = xp.minimum(self.bins_per_unit / (1 + xp.maximum(odds, 0)), self.bin_count - 1)
        return bin_indices.astype(np.int32).astype(np.uint32) * width + xp.arange(width, dtype=np.uint32)[None]


class PoolMargins(Protocol):
    def count_changes(
        self, error_rows: Array, is_correct: Array, reciprocals: Array, counts: Array, grid: WeightGrid
    ) -> Array:
        """Return the change in the count of correct rows at each weight, `(candidates, bins)`.

        Of the rows with nonzero weight, `error_rows` indexes the blend's errors, and `is_correct` masks the rest.
        """


class NumpyPoolMargins:
    """`PoolMargins` for a small pool, as one array."""

    def __init__(self, values: Sequence[Array], margin_function: partial[Any]) -> None:
        self.margins = margin_function(np.stack([y_pred.ravel() for y_pred in values], axis=1, dtype=np.float32))
        self.has_errors = self.margins.min(axis=(1, 2)) <= 0

    def count_changes(
        self, error_rows: Array, is_correct: Array, reciprocals: Array, counts: Array, grid: WeightGrid
    ) -> Array:
        rows = np.r_[error_rows, np.flatnonzero(self.has_errors & is_correct)]
        width, error_count = self.margins.shape[2], len(error_rows)
        margins, reciprocals = self.margins[rows], reciprocals[rows, :, None]
        counts = counts[rows].astype(float).repeat(width)
        ends = grid.find_interval_ends(margins, reciprocals)
        starts = grid.find_interval_starts(margins[:error_count], reciprocals[:error_count])
        start_counts, end_counts = (
            np.bincount(indices.ravel(), counts[: indices.size], grid.bin_count * width)
            for indices in (np.minimum(starts, ends[:error_count]), ends)
        )
        return (start_counts - end_counts).reshape(grid.bin_count, width).T
