"""Metrics of the rank of the true class in each row."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from ensembler import Labels, Sweep
from ensembler.extend import Array, MetricRequirements
from ensembler_plugins.metrics.base import RowMeanMetric, get_array_namespace, make_likelihood_getter

MIN_TOP_CLASS_COUNT = 8


def compute_true_class_rank(y_true: Any, y_pred: Any, later_wins: bool) -> Any:
    """Return the zero-based rank. If `later_wins`, a tie goes to the higher class index."""
    true_scores = make_likelihood_getter(y_true, y_pred.shape)(y_pred)[:, None]
    class_indices = get_array_namespace(y_pred).arange(y_pred.shape[1])[None]
    wins_tie = class_indices > y_true[:, None] if later_wins else class_indices < y_true[:, None]
    return ((y_pred > true_scores) | ((y_pred == true_scores) & wins_tie)).sum(axis=1)


class TopKMetric(RowMeanMetric):
    tasks = frozenset({"multiclass"})
    reads = "scores"

    k: int

    def sweep(self, values: Sequence[Array], labels: Labels) -> Sweep | None:
        from ensembler_plugins.sweeps.top_classes import TopClassesSweep

        top_count = max(MIN_TOP_CLASS_COUNT, 2 * self.k + 2)
        return TopClassesSweep(self, values, labels, top_count) if len(labels.classes) >= 2 * top_count else None


class TopKAccuracy(TopKMetric):
    """The fraction of rows whose true class is in the top `k`. Ties are broken as in scikit-learn."""

    name = "top_k_accuracy"

    k: int = Field(2, ge=1)

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return compute_true_class_rank(y_true, y_pred, later_wins=True) < self.k

    def undefined(self, labels: Labels, w: Array) -> str | None:
        is_trivial = self.k >= len(labels.classes)
        return (
            f"k is {self.k}, so with {len(labels.classes)} classes every prediction is correct" if is_trivial else None
        )


class MapAtK(TopKMetric):
    """Mean average precision at `k`: the mean of 1 / rank of the true class, or 0 beyond rank `k`."""

    name = "map_at_k"

    k: int = Field(3, ge=1)

    @property
    def requirements(self) -> MetricRequirements:
        return MetricRequirements(self.name, self.tasks, self.reads, top_k=self.k)

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        rank = compute_true_class_rank(y_true, y_pred, later_wins=False)
        return (rank < self.k) / (rank + 1)
