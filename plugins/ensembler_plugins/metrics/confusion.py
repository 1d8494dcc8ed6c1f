"""Per-class confusion counts, and the choice of a sweep for the metrics computed from them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ensembler import Labels, Metric
from ensembler.extend import Array
from ensembler_plugins.metrics.base import (
    PrecomputedMetric,
    compute_weighted_bincount,
    get_array_namespace,
    sum_weighted_rows,
)

if TYPE_CHECKING:
    from ensembler import Sweep

MIN_SCREENED_CLASSES = 16


def to_decisions(y_true: Any, y_pred: Any) -> Any:
    """Return predicted labels in the shape of `y_true`. Ties go to the first class."""
    return y_pred.argmax(axis=1) if y_true.ndim < y_pred.ndim else y_pred > 0.5


def make_confusion_counter(
    y_true: Any, y_pred: Any, include_negative: bool = True
) -> Callable[[Any], tuple[Any, Any, Any]]:
    """Return a function from sample weights to the arguments of `score_counts`.

    `include_negative` applies to a binary task: if False, only the positive class is counted.
    """
    decisions = to_decisions(y_true, y_pred)
    if y_true.ndim < y_pred.ndim:
        is_correct, class_count = decisions == y_true, y_pred.shape[1]
        return lambda sample_weight: (
            compute_weighted_bincount(y_true, sample_weight * is_correct, class_count),
            compute_weighted_bincount(decisions, sample_weight, class_count),
            compute_weighted_bincount(y_true, sample_weight, class_count),
        )
    masks = [mask.astype(y_pred.dtype) for mask in (decisions * y_true, decisions, y_true)]

    def compute_counts(sample_weight: Any) -> tuple[Any, Any, Any]:
        true_positives, predicted_counts, true_counts = (sum_weighted_rows(mask, sample_weight) for mask in masks)
        if y_true.ndim > 1 or not include_negative:
            return true_positives, predicted_counts, true_counts
        xp, total = get_array_namespace(sample_weight), sample_weight.sum()
        return (
            xp.stack([total - predicted_counts - true_counts + true_positives, true_positives]),
            xp.stack([total - predicted_counts, predicted_counts]),
            xp.stack([total - true_counts, true_counts]),
        )

    return compute_counts


def select_confusion_sweep(
    metric: Metric, values: Sequence[Array], labels: Labels, make_exact_sweep: Callable[[], "Sweep"] | None = None
) -> "Sweep | None":
    """Return a screening sweep on `metric.score_counts` if there are many classes, or else the exact sweep."""
    if labels.task != "multiclass" or len(labels.classes) < MIN_SCREENED_CLASSES:
        return make_exact_sweep() if make_exact_sweep else None
    from ensembler_plugins.sweeps.argmax_crossing import ArgmaxCrossingSweep

    def make_jit_sweep() -> "Sweep":
        from ensembler.extend import JitSweep

        return JitSweep(metric, values, labels)

    score_counts = metric.score_counts  # type: ignore[attr-defined]
    return ArgmaxCrossingSweep(values, labels, score_counts, make_exact_sweep or make_jit_sweep)


class ConfusionMetric(PrecomputedMetric):
    """A metric of the per-class confusion counts."""

    reads = "decisions"
    needs_threshold_tuning = True

    @abstractmethod
    def score_counts(self, true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
        """Score weighted counts of shape `(..., classes)`."""

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        compute_counts = make_confusion_counter(y, p)
        return lambda sample_weight: self.score_counts(*compute_counts(sample_weight))

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep | None":
        return select_confusion_sweep(self, values, labels)
