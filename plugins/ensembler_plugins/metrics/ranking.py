"""Metrics of the order of the rows by prediction.

Each is a function of weighted histograms of the predictions, and is exact with one bin per distinct value. XLA
sorts slowly, so a sweep uses fixed bins, and the gradient interpolates each row linearly between two coarse bins.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from pydantic import Field

from ensembler import Labels, Sweep
from ensembler.extend import Array, Task, TrainingLoss, map_row_chunks
from ensembler_plugins.metrics.base import (
    CLASSIFICATION_TASKS,
    REGRESSION_TASKS,
    PrecomputedMetric,
    compute_safe_ratio,
    compute_weighted_bincount,
    compute_weighted_mean,
    describe_constant_labels,
    to_one_hot,
)
from ensembler_plugins.metrics.histograms import (
    Histogram,
    assign_bins,
    compute_midranks,
    make_hard_histogram,
    make_soft_histogram,
)
from ensembler_plugins.metrics.missing_labels import LabelwiseMetric

MIN_LINEARIZED_ROWS = 5000
"""From here on, the variance that DeLong's approximation omits, which falls with the rows, is negligible."""

ColumnScorer = Callable[[Any], tuple[Any, Any]]
"""Maps sample weights to one column's score and whether that score is defined."""


def _compute_doubled_ranks(sorted_values: Array, values: Array) -> Array:
    """Count each smaller element of `sorted_values` twice, and each equal one once."""
    return sorted_values.searchsorted(values, "left") + sorted_values.searchsorted(values, "right")


def _compute_fractions_below(sorted_values: Array, weights: Array, values: Array) -> Array:
    """Return the weighted fraction of `sorted_values` below each of `values`, in which an equal one counts half."""
    totals = np.r_[0, weights.cumsum()]
    lower, upper = (totals[sorted_values.searchsorted(values, side)] for side in ("left", "right"))
    return compute_safe_ratio(lower + upper, 2 * totals[-1:])


class RankMetric(PrecomputedMetric):
    """With several columns, the one-vs-rest mean over the columns whose score is defined."""

    reads = "scores"
    smooth = True

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return None

    @abstractmethod
    def make_column_scorer(self, y_true: Any, histogram: Histogram) -> ColumnScorer: ...

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        if not isinstance(p, np.ndarray):
            return lambda sample_weight: self._compute_traced_score(y, p, sample_weight, make_hard_histogram)
        scorers = [
            self.make_column_scorer(y_true, make_hard_histogram(y_pred))
            for y_true, y_pred in zip(*_split_columns(y, p), strict=True)
        ]
        return lambda sample_weight: _average_defined_scores(*np.array([scorer(sample_weight) for scorer in scorers]).T)

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        return self._compute_traced_score(y, p, w, make_soft_histogram)

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        return 0.5 / row_count + 1e-5

    def undefined(self, labels: Labels, w: Array) -> str | None:
        return describe_constant_labels(labels, w)

    def _compute_traced_score(
        self, y_true: Any, y_pred: Any, sample_weight: Any, make_histogram: Callable[[Any], Histogram]
    ) -> Any:
        from jax import lax

        def score_column(pair: tuple[Any, Any]) -> tuple[Any, Any]:
            return self.make_column_scorer(pair[0], make_histogram(pair[1]))(sample_weight)

        return _average_defined_scores(*lax.map(score_column, _split_columns(y_true, y_pred)))


def _split_columns(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    return to_one_hot(y_true, y_pred).reshape(len(y_pred), -1).T, y_pred.reshape(len(y_pred), -1).T


def _average_defined_scores(scores: Any, is_defined: Any) -> Any:
    return (scores * is_defined).sum() / is_defined.sum()


class RocAuc(LabelwiseMetric, RankMetric):
    """The area under the ROC curve. With several classes or labels, the one-vs-rest macro average."""

    name = "roc_auc"
    tasks = CLASSIFICATION_TASKS

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return TrainingLoss("pairwise") if task == "binary" else None

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        """With uniform weights, sorting each class separately is several times faster than ranking all rows."""
        get_histogram_scorer = cache(partial(super().scorer, y, p))

        def score_with_weights(sample_weight: Any) -> Any:
            if not (
                isinstance(p, np.ndarray)
                and p.ndim == 1
                and ((has_weight := sample_weight > 0) == (sample_weight == sample_weight.max())).all()
            ):
                return get_histogram_scorer()(sample_weight)
            negatives, positives = (np.sort(p.compress(has_weight & (y == label))) for label in (0, 1))
            doubled_ranks = map_row_chunks(partial(_compute_doubled_ranks, negatives), positives)
            return doubled_ranks.sum() / np.float64(2 * len(negatives) * len(positives))

        return score_with_weights

    def bundled(self, y: Array, p: Array, w: Array, blocks: Array) -> Callable[[Array], Any]:
        """With many rows of a binary task, a resample's AUC is DeLong's linear approximation.

        A row's placement is the fraction of the other class that it is ordered correctly with. Its mean over either
        class is the AUC, and a resample changes the AUC by the sum of the changes of those two means.
        """
        if p.ndim > 1 or np.count_nonzero(w) < MIN_LINEARIZED_ROWS:
            return super().bundled(y, p, w, blocks)
        negatives, positives = (np.flatnonzero((y == label) & (w > 0)) for label in (0, 1))
        negatives, positives = (rows[p[rows].argsort()] for rows in (negatives, positives))

        def sum_by_block(rows: Array, values: Array | float) -> Array:
            return np.bincount(blocks[rows], w[rows] * values, blocks.max() + 1)

        placement_sums = np.array(
            [
                sum_by_block(positives, _compute_fractions_below(p[negatives], w[negatives], p[positives])),
                sum_by_block(negatives, 1 - _compute_fractions_below(p[positives], w[positives], p[negatives])),
            ]
        )
        class_weights = np.array([sum_by_block(rows, 1.0) for rows in (positives, negatives)])

        def compute_means(counts: Array) -> Any:
            return np.vecdot(placement_sums, counts) / np.vecdot(class_weights, counts)

        means = compute_means(np.ones(class_weights.shape[1]))
        return lambda counts: means[0] + (compute_means(counts) - means).sum()

    def sweep(self, values: Sequence[Array], labels: Labels) -> Sweep | None:
        from ensembler_plugins.sweeps.binary_auc import BinaryAucSweep

        return BinaryAucSweep(self, values, labels) if labels.task == "binary" else None

    def make_column_scorer(self, y_true: Any, histogram: Histogram) -> ColumnScorer:
        def score_column(sample_weight: Any) -> tuple[Any, Any]:
            positives, negatives = histogram(sample_weight * y_true), histogram(sample_weight * (1 - y_true))
            pair_count = positives.sum() * negatives.sum()
            return compute_safe_ratio((positives * compute_midranks(negatives)).sum(), pair_count), pair_count > 0

        return score_column


class PartialAuc(LabelwiseMetric, RankMetric):
    """The area under the ROC curve up to `max_fpr`, standardized so that chance scores 0.5 (McClish)."""

    name = "partial_auc"
    tasks = CLASSIFICATION_TASKS

    max_fpr: float = Field(0.1, gt=0, le=1)
    """The highest false positive rate that counts."""

    def make_column_scorer(self, y_true: Any, histogram: Histogram) -> ColumnScorer:
        def score_column(sample_weight: Any) -> tuple[Any, Any]:
            positives, negatives = (histogram(sample_weight * mask)[::-1] for mask in (y_true, 1 - y_true))
            pair_count, min_area = positives.sum() * negatives.sum(), self.max_fpr**2 / 2
            # Each bin is one segment of the curve, of which the part below `max_fpr` is a trapezoid.
            widths = (self.max_fpr * negatives.sum() - (negatives.cumsum() - negatives)).clip(0, negatives)
            heights = positives.cumsum() - positives * (1 - compute_safe_ratio(widths, negatives) / 2)
            area = compute_safe_ratio((widths * heights).sum(), pair_count)
            return (1 + (area - min_area) / (self.max_fpr - min_area)) / 2, pair_count > 0

        return score_column

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        return super().get_estimate_tolerance(score, row_count) / self.max_fpr**0.5


class NormalizedGini(RankMetric):
    """The Gini coefficient of the labels in predicted order, over that in their own order. If binary, `2 * AUC - 1`."""

    name = "normalized_gini"
    tasks = frozenset({"binary", "regression"})

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return TrainingLoss("pairwise") if task == "binary" else None

    def make_column_scorer(self, y_true: Any, histogram: Histogram) -> ColumnScorer:
        label_histogram = make_hard_histogram(y_true)

        def score_column(sample_weight: Any) -> tuple[Any, Any]:
            weights = sample_weight / sample_weight.sum()
            deviations = weights * (y_true - compute_weighted_mean(y_true, weights))
            # The area between a Lorenz curve and the diagonal is proportional to the covariance of label and rank.
            actual, ideal = (
                (get_totals(deviations) * (compute_midranks(get_totals(weights)) - 0.5)).sum()
                for get_totals in (histogram, label_histogram)
            )
            return compute_safe_ratio(actual, ideal), ideal > 0

        return score_column

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        return 2 * super().get_estimate_tolerance(score, row_count)


class AveragePrecision(LabelwiseMetric, RankMetric):
    """The area under the precision-recall curve. With several classes or labels, the macro average."""

    name = "average_precision"
    tasks = CLASSIFICATION_TASKS

    def make_column_scorer(self, y_true: Any, histogram: Histogram) -> ColumnScorer:
        def score_column(sample_weight: Any) -> tuple[Any, Any]:
            positives, totals = histogram(sample_weight * y_true)[::-1], histogram(sample_weight)[::-1]
            precision = compute_safe_ratio(positives.cumsum(), totals.cumsum())
            return compute_safe_ratio((positives * precision).sum(), positives.sum()), positives.sum() > 0

        return score_column


class Spearman(RankMetric):
    """Spearman's rank correlation. A row of weight 2 counts as two identical rows."""

    name = "spearman"
    tasks = REGRESSION_TASKS

    def make_column_scorer(self, y_true: Any, histogram: Histogram) -> ColumnScorer:
        label_bins, bin_count = assign_bins(y_true)

        def score_column(sample_weight: Any) -> tuple[Any, Any]:
            weights = sample_weight / sample_weight.sum()
            true_ranks = compute_midranks(compute_weighted_bincount(label_bins, weights, bin_count))[label_bins] - 0.5
            totals = histogram(weights)
            predicted_ranks = compute_midranks(totals) - 0.5
            variance_product = compute_weighted_mean(true_ranks**2, weights) * (totals * predicted_ranks**2).sum()
            covariance = (histogram(weights * true_ranks) * predicted_ranks).sum()
            return compute_safe_ratio(covariance, variance_product**0.5 * (variance_product > 1e-20)), weights.sum() > 0

        return score_column
