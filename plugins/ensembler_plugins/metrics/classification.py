"""Metrics of predicted classes: the argmax, or each label whose probability exceeds 0.5."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from ensembler import Labels
from ensembler.extend import Array, MetricRequirements, find_nearest_grade
from ensembler_plugins.metrics.base import (
    CLASSIFICATION_TASKS,
    SINGLE_LABEL_TASKS,
    PrecomputedMetric,
    RowMeanMetric,
    compute_safe_ratio,
    compute_weighted_bincount,
    compute_weighted_mean,
    describe_constant_labels,
    get_array_namespace,
)
from ensembler_plugins.metrics.confusion import (
    ConfusionMetric,
    make_confusion_counter,
    select_confusion_sweep,
    to_decisions,
)
from ensembler_plugins.sweeps.accuracy import AccuracySweep

if TYPE_CHECKING:
    from ensembler import Sweep


class Accuracy(RowMeanMetric):
    """The fraction of rows classified correctly. In a multi-label task, every label must match."""

    name = "accuracy"
    tasks = CLASSIFICATION_TASKS
    reads = "decisions"

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        is_correct = to_decisions(y_true, y_pred) == y_true
        return is_correct.all(axis=1) if is_correct.ndim > 1 else is_correct

    def score_counts(self, true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
        return true_positives.sum(-1) / true_counts.sum(-1)

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep | None":
        return select_confusion_sweep(self, values, labels, partial(AccuracySweep, values, labels))


class BalancedAccuracy(ConfusionMetric):
    """The mean of the per-class recalls."""

    name = "balanced_accuracy"
    tasks = SINGLE_LABEL_TASKS

    def score_counts(self, true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
        return compute_safe_ratio(true_positives, true_counts).sum(-1) / (true_counts > 0).sum(-1)

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep | None":
        def reweight_by_class(sample_weight: Array) -> Array:
            class_totals = compute_weighted_bincount(labels.y, sample_weight, len(labels.classes))
            return sample_weight * compute_safe_ratio(1, class_totals)[labels.y]

        return select_confusion_sweep(self, values, labels, partial(AccuracySweep, values, labels, reweight_by_class))


class F1(ConfusionMetric):
    """The harmonic mean of precision and recall."""

    name = "f1"
    tasks = CLASSIFICATION_TASKS

    average: Literal["binary", "macro", "micro"] | None = None
    """By default `binary` (the positive class only) in a binary task, and otherwise `macro`."""

    def _compute_f_scores(self, true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
        beta_squared = getattr(self, "beta", 1.0) ** 2
        return compute_safe_ratio((1 + beta_squared) * true_positives, beta_squared * true_counts + predicted_counts)

    def score_counts(self, true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
        if self.average == "micro":
            return self._compute_f_scores(true_positives.sum(-1), predicted_counts.sum(-1), true_counts.sum(-1))
        # As in scikit-learn, the mean excludes a class that is neither present nor predicted, but not such a label.
        f_scores = self._compute_f_scores(true_positives, predicted_counts, true_counts)
        return compute_safe_ratio(f_scores.sum(-1), (true_counts + predicted_counts > 0).sum(-1))

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        compute_counts = make_confusion_counter(y, p, include_negative=self.average in ("macro", "micro"))
        if self.average == "micro" or y.ndim < p.ndim or (y.ndim == 1 and self.average == "macro"):
            return lambda sample_weight: self.score_counts(*compute_counts(sample_weight))
        return lambda sample_weight: self._compute_f_scores(*compute_counts(sample_weight)).mean()

    def undefined(self, labels: Labels, w: Array) -> str | None:
        if labels.task != "binary":
            return f"average is 'binary', but the task is {labels.task}" if self.average == "binary" else None
        if self.average in (None, "binary") and not (w * labels.y).any():
            return describe_constant_labels(labels, w)
        return None


class F1Macro(F1):
    """F1, averaged over the classes or labels."""

    name = "f1_macro"
    average: Literal["macro"] = "macro"


class F1Micro(F1):
    """F1 of the counts summed over all classes or labels."""

    name = "f1_micro"
    needs_threshold_tuning = False
    average: Literal["micro"] = "micro"


class FBeta(F1):
    """The F-score in which recall is `beta` times as important as precision."""

    name = "fbeta"
    beta: float = Field(2.0, gt=0)


class Mcc(ConfusionMetric):
    """The Matthews correlation coefficient."""

    name = "mcc"
    tasks = SINGLE_LABEL_TASKS

    def score_counts(self, true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
        # Per class, to avoid cancellation between a frequent and a rare class in float32.
        true_negatives = true_counts.sum(-1, keepdims=True) - predicted_counts - true_counts + true_positives
        false_positives, false_negatives = predicted_counts - true_positives, true_counts - true_positives
        covariance = true_positives * true_negatives - false_positives * false_negatives
        predicted_std, true_std = (
            abs((counts * (counts.sum(-1, keepdims=True) - counts)).sum(-1)) ** 0.5
            for counts in (predicted_counts, true_counts)
        )
        return compute_safe_ratio(covariance.sum(-1), predicted_std * true_std)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        return describe_constant_labels(labels, w)


def _compute_kappa(true_ranks: Any, predicted_ranks: Any, sample_weight: Any) -> Any:
    """Return 1 - the observed mean squared difference over the one expected under independence."""
    average = partial(compute_weighted_mean, sample_weight=sample_weight)
    center = average(true_ranks)
    return 1 - average((true_ranks - predicted_ranks) ** 2) / (
        average((true_ranks - center) ** 2) + average((predicted_ranks - center) ** 2)
    )


def _make_grade_scorer(y_true: Any, y_pred: Any, grades: Any) -> Callable[[Any], Any]:
    """Return a kappa `scorer` for continuous predictions. `grades` is sorted and contains every ordinal label."""
    xp = get_array_namespace(y_pred)
    grade_index = xp.searchsorted(grades, y_true)

    def score_with_weights(sample_weight: Any) -> Any:
        is_present = compute_weighted_bincount(grade_index, sample_weight, len(grades)) > 0
        present_grades = xp.sort(xp.where(is_present, grades, xp.inf))
        true_ranks = (xp.cumsum(is_present) - 1)[grade_index]
        predicted_ranks = find_nearest_grade(y_pred, present_grades)
        return _compute_kappa(true_ranks.astype(y_pred.dtype), predicted_ranks.astype(y_pred.dtype), sample_weight)

    return score_with_weights


class QuadraticKappa(PrecomputedMetric):
    """Cohen's kappa with quadratic weights. Regression predictions are rounded to the nearest label value."""

    name = "quadratic_kappa"
    needs_threshold_tuning = True
    tasks = SINGLE_LABEL_TASKS | {"regression"}
    reads = "decisions"

    @property
    def requirements(self) -> MetricRequirements:
        return MetricRequirements(self.name, self.tasks, self.reads, is_ordinal=True)

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        if y.dtype.kind == "f":
            # A traced array cannot be deduplicated, since its length would depend on its values.
            grades = np.unique(y) if isinstance(y, np.ndarray) else get_array_namespace(y).sort(y)
            return _make_grade_scorer(y, p, grades)
        return partial(_compute_kappa, y.astype(p.dtype), to_decisions(y, p).astype(p.dtype))

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep | None":
        if labels.task != "regression":
            return None
        from ensembler.extend import JitSweep

        return JitSweep(_KnownGradesKappa(grades=tuple(np.unique(labels.y).tolist())), values, labels)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        if (labels.y != np.rint(labels.y)).any():
            return "their labels are not integers"
        return describe_constant_labels(labels, w)


class _KnownGradesKappa(QuadraticKappa):
    """The compiled form for regression. With `grades` as a constant, no trial sorts the labels."""

    grades: tuple[float, ...]

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        xp = get_array_namespace(p)
        if self.grades[-1] - self.grades[0] >= len(self.grades):
            return _make_grade_scorer(y, p, xp.asarray(self.grades, p.dtype))(w)
        # Consecutive grades differ from their ranks by a constant, so rounding replaces the binary search.
        min_grade, max_grade = xp.where(w > 0, y, xp.inf).min(), xp.where(w > 0, y, -xp.inf).max()
        return _compute_kappa(y, xp.clip(xp.rint(p), min_grade, max_grade), w)
