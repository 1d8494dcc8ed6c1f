"""Accuracy at every blend weight in one pass. This module does not import JAX.

A row is correct if its true class outscores every other class: `(1 - weight) * b + weight * c > 0`, for the blend's
margin `b` and the candidate's margin `c`. With `z = (1 - weight) / weight`, that is `z > -c / b` where `b > 0`, and
`z < -c / b` where `b < 0`. So each row is correct on one interval of weights, and the cumulative sum of a histogram
of the interval endpoints is the number of correct rows at each weight.

A row on which both the blend and the candidate are correct is correct at every weight, and is skipped.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ensembler import Estimates, Labels, Trials
from ensembler.extend import (
    SCORE_RELATIVE_TOLERANCE,
    Array,
    BatchSweep,
    DeviceKernel,
    compute_candidate_means,
    should_use_numpy,
)
from ensembler_plugins.metrics.confusion import to_decisions
from ensembler_plugins.sweeps.accuracy_margins import (
    NumpyPoolMargins,
    PoolMargins,
    WeightGrid,
    compute_error_bound,
    compute_reciprocals,
    make_margin_function,
)

_QUANTIZED_WEIGHT_TOTAL = 2**30
_MAX_TRANSPOSED_CLASSES = 16
"""NumPy's argmax is slow on short rows, so up to this many classes are compared column by column."""


class AccuracySweep(BatchSweep):
    """Weighted accuracy. `reweight_rows` transforms the sample weights first."""

    def __init__(
        self, values: Sequence[Array], labels: Labels, reweight_rows: Callable[[Array], Array] = lambda weights: weights
    ) -> None:
        self.values, self.labels, self.reweight_rows, self.is_on_host = values, labels, reweight_rows, True

    @cached_property
    def margin_function(self) -> partial[Any]:
        return make_margin_function(self.labels, self.values[0].shape)

    @cached_property
    def pool_margins(self) -> PoolMargins:
        if should_use_numpy(self.values):
            return NumpyPoolMargins(self.values, self.margin_function)
        from ensembler_plugins.sweeps.accuracy_jax import JaxPoolMargins

        self.is_on_host = False
        return JaxPoolMargins(self.values, self.margin_function)

    def make_device_kernel(self) -> DeviceKernel:
        from ensembler_plugins.sweeps.accuracy_jax import make_accuracy_kernel

        return make_accuracy_kernel(self.margin_function, partial(_compute_row_counts, self.reweight_rows))

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        y_true, weights = self.labels.y, list(map(self.reweight_rows, sample_weights))
        true_indices = np.arange(y_true.size) + len(y_true) * y_true.ravel().astype(np.intp)

        def find_correct_rows(y_pred: Array) -> Array:
            if y_true.ndim < y_pred.ndim and y_pred.shape[1] <= _MAX_TRANSPOSED_CLASSES:
                columns = np.ascontiguousarray(y_pred.T)
                is_maximum = columns == columns.max(axis=0)[None]
                if np.count_nonzero(is_maximum) == len(y_true):  # No row has a tie.
                    return is_maximum.take(true_indices)
            return (to_decisions(y_true, y_pred) == y_true).reshape(len(y_true), -1).all(axis=1)

        all_scores = compute_candidate_means(self.values, find_correct_rows, weights)
        return [Estimates(scores, SCORE_RELATIVE_TOLERANCE) for scores in all_scores]

    def score_trials(self, trials: Trials) -> Estimates:
        blend_margins, weights = self.margin_function(trials.blend.reshape(-1, 1))[..., 0], trials.weights
        counts = _compute_row_counts(self.reweight_rows, trials.sample_weight)
        has_weight, is_error = counts > 0, ~(blend_margins > 0).all(axis=1)
        reciprocals, grid = compute_reciprocals(blend_margins), WeightGrid.from_weights(weights)
        changes = self.pool_margins.count_changes(
            np.flatnonzero(is_error & has_weight), has_weight & ~is_error, reciprocals, counts, grid
        )
        total = counts.sum(dtype=np.int64)
        correct_counts = (counts * ~is_error).sum(dtype=np.int64) + changes[:, : len(weights)].cumsum(axis=1)
        return Estimates(correct_counts / total, compute_error_bound(counts))


def _compute_row_counts(reweight_rows: Callable[[Array], Array], sample_weight: Array) -> Array:
    """Scale to int32, so that sums are exact in any order and on any device."""
    sample_weight = reweight_rows(sample_weight)
    if sample_weight.sum() < _QUANTIZED_WEIGHT_TOTAL and np.array_equal(sample_weight, np.rint(sample_weight)):
        return sample_weight.astype(np.int32)
    return np.rint(sample_weight * (_QUANTIZED_WEIGHT_TOTAL / sample_weight.sum())).astype(np.int32)
