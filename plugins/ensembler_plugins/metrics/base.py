"""Base classes and helpers of the built-in metrics. They accept NumPy arrays and, in a sweep, JAX arrays."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ensembler import Labels, Metric
from ensembler.extend import Array, Task, TrainingLoss, map_row_chunks

CLASSIFICATION_TASKS: frozenset[Task] = frozenset({"binary", "multiclass", "multilabel"})
SINGLE_LABEL_TASKS: frozenset[Task] = frozenset({"binary", "multiclass"})
REGRESSION_TASKS: frozenset[Task] = frozenset({"regression", "multitarget"})
LOG_LOSS_EPSILON = 2.0**-52
"""Log loss clips probabilities to this distance from 0 and 1, as scikit-learn does in float64."""


class PrecomputedMetric(Metric):
    """A metric whose `scorer` precomputes everything that is independent of the sample weights."""

    @abstractmethod
    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]: ...

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return TrainingLoss("squared" if task in REGRESSION_TASKS else "log")

    def score(self, y: Any, p: Any, w: Any) -> Any:
        return self.scorer(y, p)(w)


class RowMeanMetric(PrecomputedMetric):
    """The weighted mean of per-row scores, averaged over the output columns."""

    @abstractmethod
    def score_rows(self, y_true: Any, y_pred: Any) -> Any: ...

    def transform_means(self, means: Any) -> Any:
        """Map each column's mean to its score."""
        return means

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        row_scores = self._compute_row_scores(y, p)
        return lambda sample_weight: self.transform_means(compute_weighted_mean(row_scores, sample_weight)).mean()

    def bundled(self, y: Array, p: Array, w: Array, bundles: Array) -> Callable[[Array], Any]:
        columns = self._compute_row_scores(y, p).reshape(len(y), -1).T
        block_sums = np.array([np.bincount(bundles, w * column) for column in columns]).T
        block_weights = np.bincount(bundles, w)
        return lambda counts: self.transform_means(
            sum_weighted_rows(block_sums, counts) / sum_weighted_rows(block_weights, counts)
        ).mean()

    def _compute_row_scores(self, y_true: Any, y_pred: Any) -> Any:
        def score_chunk(y_pred: Any, y_true: Any) -> Any:
            return self.score_rows(y_true, y_pred).astype(y_pred.dtype, copy=False)

        if isinstance(y_pred, np.ndarray):
            return map_row_chunks(score_chunk, y_pred, y_true)
        return score_chunk(y_pred, y_true)


def get_array_namespace(array: Any) -> Any:
    """Return `numpy` or `jax.numpy`."""
    return array.__array_namespace__()


def sum_weighted_rows(values: Any, sample_weight: Any) -> Any:
    # Unlike `@`, `einsum` leaves no BLAS thread busy-waiting on a core.
    return get_array_namespace(sample_weight).einsum("i,i...->...", sample_weight, values)


def compute_weighted_mean(values: Any, sample_weight: Any) -> Any:
    return sum_weighted_rows(values, sample_weight) / sample_weight.sum()


def compute_weighted_bincount(bin_indices: Any, weights: Any, bin_count: int) -> Any:
    if isinstance(weights, np.ndarray):
        return np.bincount(bin_indices, weights, bin_count)
    zeros = get_array_namespace(weights).zeros(bin_count, weights.dtype)
    return zeros.at[bin_indices].add(weights, mode="promise_in_bounds")


def compute_safe_ratio(numerator: Any, denominator: Any) -> Any:
    """Return 0 where `denominator` is not positive, like scikit-learn's `zero_division=0`."""
    xp = get_array_namespace(denominator)
    return xp.where(denominator > 0, numerator / xp.where(denominator > 0, denominator, 1), 0)


def make_likelihood_getter(y_true: Any, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    """Return a function from predictions of this `shape` to the probability of each true label."""
    if y_true.ndim < len(shape):
        flat_indices = get_array_namespace(y_true).arange(len(y_true)) * shape[1] + y_true
        return lambda y_pred: y_pred.reshape(-1).take(flat_indices)
    is_negative = (1 - y_true).astype(np.float32)
    return lambda y_pred: abs(y_pred - is_negative)


def to_one_hot(y_true: Any, y_pred: Any) -> Any:
    """Encode `y_true` with the shape and dtype of `y_pred`."""
    if y_true.ndim < y_pred.ndim:
        y_true = y_true[:, None] == get_array_namespace(y_pred).arange(y_pred.shape[1])[None]
    return y_true.astype(y_pred.dtype)


def describe_constant_labels(labels: Labels, sample_weight: Array) -> str | None:
    """Return a message for `Metric.undefined` if a label column is constant on the rows with nonzero weight."""
    y_true = labels.y[sample_weight > 0].reshape(np.count_nonzero(sample_weight), -1)
    constant_columns = np.flatnonzero((y_true == y_true[:1]).all(axis=0))
    if not len(constant_columns):
        return None
    value = y_true[0, constant_columns[0]]
    if labels.task in SINGLE_LABEL_TASKS:
        counts = np.bincount(labels.y, minlength=len(labels.classes))
        absent_class = int(np.argmax(np.where(np.arange(len(counts)) == value, -1, counts)))
        return (
            f"they contain only class {labels.classes[value]!r} "
            f"(class {labels.classes[absent_class]!r} has {counts[absent_class]} rows in total)"
        )
    column = f" for {labels.classes[constant_columns[0]]!r}" if labels.classes else ""
    return f"they all have the label {value:g}{column}"
