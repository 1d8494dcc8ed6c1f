"""Weighted histograms of predictions, from which the rank metrics are computed in NumPy or JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ensembler_plugins.metrics.base import compute_weighted_bincount, get_array_namespace

Histogram = Callable[[Any], Any]
"""Maps row weights to bin totals, in ascending order of prediction."""

FINE_BIN_COUNT, FINE_BIN_PADDING = 4096, 1e-6
COARSE_BIN_COUNT, COARSE_BIN_PADDING = 128, 1e-2
MAX_PAIRWISE_ROWS = 100
"""In JAX, this few values, as in one group of `per_group`, are ranked exactly by comparing all pairs."""


def _compute_bin_positions(values: Any, bin_count: int, relative_padding: float) -> Any:
    """Map values to `[0, bin_count - 1]` on a logit scale, which resolves those near the ends of their range."""
    from jax.lax import stop_gradient

    xp, low, high = get_array_namespace(values), stop_gradient(values.min()), stop_gradient(values.max())
    padding = relative_padding * (high - low) + 1e-30
    max_logit = float(np.log(1 / relative_padding + 1))
    logits = xp.log((values - low + padding) / (high - values + padding))
    return xp.clip((logits + max_logit) * ((bin_count - 1) / (2 * max_logit)), 0, bin_count - 1)


def assign_bins(values: Any) -> tuple[Any, int]:
    """Return each value's bin index, and the bin count."""
    if isinstance(values, np.ndarray):
        unique_values, bin_indices = np.unique(values, return_inverse=True)
        return bin_indices, len(unique_values)
    if len(values) <= MAX_PAIRWISE_ROWS:
        return (values[:, None] > values[None]).sum(axis=1), len(values)
    positions = _compute_bin_positions(values, FINE_BIN_COUNT, FINE_BIN_PADDING)
    return positions.astype(np.int32).astype(np.uint32), FINE_BIN_COUNT


def make_hard_histogram(y_pred: Any) -> Histogram:
    bin_indices, bin_count = assign_bins(y_pred)
    return lambda weights: compute_weighted_bincount(bin_indices, weights, bin_count)


def make_soft_histogram(
    y_pred: Any,
    bin_count: int = COARSE_BIN_COUNT,
    bin_padding: float = COARSE_BIN_PADDING,
    strata: Any = 0,
    stratum_count: int = 1,
) -> Histogram:
    """Divide each row between its two nearest bins. With `strata` `(rows,)`, concatenate one histogram for each."""
    positions = _compute_bin_positions(y_pred, bin_count, bin_padding)
    fractions = positions - positions.astype(np.int32)
    bin_indices, total_count = strata * (bin_count + 1) + positions.astype(np.int32), stratum_count * (bin_count + 1)
    return lambda weights: (
        compute_weighted_bincount(bin_indices, weights * (1 - fractions), total_count)
        + compute_weighted_bincount(bin_indices + 1, weights * fractions, total_count)
    )


def compute_midranks(counts: Any) -> Any:
    return counts.cumsum(axis=-1) - counts / 2
