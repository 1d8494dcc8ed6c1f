"""The order of the rows within each group (query), by descending prediction, and its discounted gains.

Rows are sorted by group and then by prediction, so the position and discount at each sorted index do not depend on
the predictions. The same code runs in NumPy, and in JAX with fixed shapes.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field

from ensembler.extend import Array
from ensembler_plugins.metrics.base import (
    compute_safe_ratio,
    compute_weighted_bincount,
    get_array_namespace,
    sum_weighted_rows,
)
from ensembler_plugins.metrics.group_mean import GroupMeanMetric

MAX_SWAP_DISTANCE = 6
"""The gradient considers swaps of rows up to this many positions apart."""
KERNEL_WIDTH_IN_GAPS = 2.0
"""The half-width of the gradient's kernel, in mean differences between adjacent predictions."""
MIN_VALUE_RANGE = 1e-200
"""Keeps the scale of the quantization finite for constant predictions."""


def _make_group_sorter(groups: Any) -> Callable[[Any], tuple[Any, Any]]:
    """Return a function from values to the row indices by ascending group and descending value.

    Its second result is the mask of sorted rows whose value differs from the previous one, or None if no rows tie.
    """
    if not isinstance(groups, np.ndarray):

        def sort_traced(values: Any) -> tuple[Any, Any]:
            order = get_array_namespace(values).lexsort((-values, groups))
            return order, _find_changes(values[order])

        return sort_traced

    # NumPy sorts integers with SIMD, much faster than `lexsort`, so pack (group, quantized value, row) into one.
    row_bits = len(groups).bit_length()
    value_bits = 63 - row_bits - int(groups.max()).bit_length()
    constant_bits = groups.astype(np.int64) << (value_bits + row_bits) | np.arange(len(groups))

    def sort_packed(values: Array) -> tuple[Array, Array | None]:
        distances = values.max() - values
        distances *= 2.0 ** (value_bits - 1) / max(distances.max(), MIN_VALUE_RANGE)
        keys = distances.astype(np.int64)
        keys <<= row_bits
        keys |= constant_bits
        keys.sort()
        order = keys & (2**row_bits - 1)
        keys >>= row_bits
        if not (is_tied := keys[1:] == keys[:-1]).any():
            return order, None
        sorted_values = values[order]
        if (is_tied & (sorted_values[1:] > sorted_values[:-1])).any():  # Quantization has merged distinct values.
            # Complex numbers sort lexicographically, and a stable sort is fast on nearly sorted input.
            order = order[np.argsort(groups[order] - 1j * sorted_values, kind="stable")]
            sorted_values = values[order]
        return order, _find_changes(sorted_values)

    return sort_packed


def _compute_run_indices(is_start: Any) -> tuple[Any, int]:
    """Return each element's run index, and a bound on the run count that is static in JAX."""
    runs = is_start.cumsum() - 1
    return runs, int(runs[-1]) + 1 if isinstance(runs, np.ndarray) else len(runs)


def _find_changes(values: Any) -> Any:
    """Return the mask of elements that differ from their predecessor. The first one does."""
    xp = get_array_namespace(values)
    return xp.concatenate([xp.ones(1, bool), values[1:] != values[:-1]])


class QueryLayout:
    """The terms of a `DiscountedGainMetric` that do not depend on the predictions. Most are indexed in sorted order."""

    def __init__(self, metric: "DiscountedGainMetric", y: Any, sample_weight: Any) -> None:
        xp, has_weight = get_array_namespace(sample_weight), sample_weight > 0
        relevance, groups = metric.split_targets(y)
        # JAX cannot drop the rows with zero weight, so there they form one last group, of zero weight.
        self.metric, self.rows = metric, slice(None) if xp is not np or has_weight.all() else np.flatnonzero(has_weight)
        groups = xp.where(has_weight, groups, groups.max() + 1)[self.rows]
        self.sort_rows = _make_group_sorter(groups)
        self.gains = metric.compute_gains(relevance[self.rows]).astype(y.dtype)
        ideal_order, _ = self.sort_rows(self.gains)
        self.sorted_groups = groups[ideal_order]
        self.is_first = _find_changes(self.sorted_groups)
        self.queries, self.query_count = _compute_run_indices(self.is_first)
        sizes = self.sum_queries(xp.ones_like(self.gains))
        self.first_indices = (sizes.astype(np.int32).cumsum() - sizes.astype(np.int32))[self.queries]
        self.positions = (xp.arange(len(self.gains)) - self.first_indices + 1).astype(y.dtype)
        self.discounts = metric.compute_discounts(self.positions) * (self.positions <= (metric.k or np.inf))
        self.query_weights = compute_safe_ratio(self.sum_queries(sample_weight[self.rows][ideal_order]), sizes)
        self.ideal_scores = self.sum_queries(self.gains[ideal_order] * self.discounts)
        self.coefficients = compute_safe_ratio(self.query_weights / self.query_weights.sum(), self.ideal_scores)[
            self.queries
        ]

    def sum_queries(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return np.add.reduceat(values, np.flatnonzero(self.is_first))
        return compute_weighted_bincount(self.queries, values, self.query_count)

    def accumulate_queries(self, values: Any) -> Any:
        """Return the cumulative sum of `values`, restarted for each query."""
        sums = values.cumsum()
        return sums - (sums - values)[self.first_indices]

    def compute_credits(self, y_pred: Any) -> Any:
        """Return each sorted row's term of its query's unnormalized score. `y_pred` holds only `self.rows`."""
        order, is_changed = self.sort_rows(y_pred)
        gains = self.gains.take(order)
        if is_changed is None:
            return self.metric.scale_gains(self, gains, slice(None)) * self.discounts
        runs, run_count = _compute_run_indices(self.is_first | is_changed)
        run_sizes = compute_weighted_bincount(runs, get_array_namespace(gains).ones_like(gains), run_count)
        run_discounts = compute_safe_ratio(compute_weighted_bincount(runs, self.discounts, run_count), run_sizes)
        last_indices = (run_sizes.astype(np.int32).cumsum() - 1)[runs]
        return self.metric.scale_gains(self, gains, last_indices) * run_discounts[runs]

    def compute_score(self, y_pred: Any) -> Any:
        return sum_weighted_rows(self.compute_credits(y_pred), self.coefficients)

    def score_queries(self, y_pred: Any) -> Any:
        return compute_safe_ratio(self.sum_queries(self.compute_credits(y_pred)), self.ideal_scores)

    def compute_gradient(self, y_pred: Any) -> Any:
        """Return the gradient of the smoothed score, as in LambdaRank. `y_pred` holds only `self.rows`.

        The score changes only when two rows swap. So each pair adds the gain of its swap, times a kernel estimate of
        the density of its difference at 0.
        """
        xp, order = get_array_namespace(y_pred), self.sort_rows(y_pred)[0]
        values, gains = y_pred[order], self.gains[order]
        is_last = xp.roll(self.is_first, -1)
        slopes = self.metric.compute_swap_slopes(self, gains) * self.coefficients * ~is_last
        mean_gap = compute_safe_ratio((slopes * (values - xp.roll(values, -1))).sum(), slopes.sum())
        inverse_width = compute_safe_ratio(1.0, KERNEL_WIDTH_IN_GAPS * mean_gap)
        gradient, slope_sums, is_paired = xp.zeros_like(values), xp.zeros_like(values), ~is_last
        for distance in range(1, MAX_SWAP_DISTANCE + 1):
            is_paired &= ~xp.roll(is_last, 1 - distance)
            slope_sums += xp.roll(slopes, 1 - distance)
            kernel = xp.maximum(1 - (values - xp.roll(values, -distance)) * inverse_width, 0) * is_paired
            terms = (gains - xp.roll(gains, -distance)) * slope_sums * kernel * (inverse_width / distance)
            gradient += terms - xp.roll(terms, distance)
        # Smoothing rewards a larger scale, which the score ignores, so project that direction out.
        sizes = self.sum_queries(xp.ones_like(values))
        centered = values - compute_safe_ratio(self.sum_queries(values), sizes)[self.queries]
        direction = centered * self.query_weights[self.queries]
        gradient -= direction * compute_safe_ratio((gradient * centered).sum(), (direction * centered).sum())
        return compute_weighted_bincount(order, gradient, len(order))


class DiscountedGainMetric(GroupMeanMetric):
    """The gains and discounts that a `QueryLayout` needs of its metric."""

    k: int | None = Field(None, ge=1)
    """The number of top positions that count. By default all."""

    @abstractmethod
    def compute_gains(self, relevance: Any) -> Any: ...

    @abstractmethod
    def compute_discounts(self, positions: Any) -> Any:
        """Return the weight of each position, which counts from 1, before the cutoff at `k`."""

    @abstractmethod
    def compute_swap_slopes(self, layout: QueryLayout, gains: Any) -> Any:
        """Return the loss from moving one unit of the sorted `gains` from each position to the next."""

    def scale_gains(self, layout: QueryLayout, gains: Any, last_indices: Any) -> Any:
        """Return the sorted `gains` times any factor of the order. `last_indices` points to each row's last tie."""
        return gains

    def get_groups(self, y: Array) -> Array:
        return self.split_targets(y)[1]
