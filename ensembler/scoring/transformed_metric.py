"""Metrics that apply a row-wise transform to a blend before scoring it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ensembler.data.pool import Array, Labels, Task
from ensembler.scoring.metric import Metric

_FORWARDED_ATTRIBUTES = (
    "name",
    "tasks",
    "higher_is_better",
    "reads",
    "has_units",
    "compiled",
    "smooth",
    "needs_threshold_tuning",
    "needs_groups",
)


class TransformedMetric(Metric):
    """Scores `transform(p, task)` with `metric`. It uses the default sweep, since trials are not linear in `p`."""

    metric: Metric
    transform: Callable[[Any, Task], Any]
    task: Task

    def encode_targets(self, labels: Labels) -> Array:
        return self.metric.encode_targets(labels)

    def score(self, y: Array, p: Array, w: Array) -> Any:
        return self.metric.score(y, self.transform(p, self.task), w)

    def scorer(self, y: Array, p: Array) -> Callable[[Array], Any]:
        return self.metric.scorer(y, self.transform(p, self.task))

    def bundled(self, y: Array, p: Array, w: Array, blocks: Array) -> Callable[[Array], Any]:
        return self.metric.bundled(y, self.transform(p, self.task), w, blocks)

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        return self.metric.estimate(y, self.transform(p, self.task), w)

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        return self.metric.compute_surrogate_score(y, self.transform(p, self.task), w)

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        return self.metric.get_estimate_tolerance(score, row_count)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        return self.metric.undefined(labels, w)


@lru_cache(32)  # Reusing the class keeps JAX's compilation cache valid.
def make_transformed_metric(metric: Metric, transform: Callable[[Any, Task], Any], task: Task) -> Metric:
    """Wrap `metric` to score `transform(p, task)`, where `transform` accepts NumPy and JAX arrays."""
    attributes = {attribute: getattr(metric, attribute) for attribute in _FORWARDED_ATTRIBUTES}
    return type("Transformed", (TransformedMetric,), attributes)(metric=metric, transform=transform, task=task)
