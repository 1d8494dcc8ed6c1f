"""Multi-label scoring when some cells of the labels are missing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ensembler import Labels, Layout, Metric
from ensembler.extend import Array, MetricRequirements
from ensembler_plugins.metrics.base import get_array_namespace
from ensembler_plugins.metrics.wrapper import InnerAttribute, WrapperMetric

MISSING_LABEL = -1


class LabelwiseMetric(Metric):
    """A metric whose multi-label score is the mean of binary scores, so that each label can use its own rows."""

    @property
    def requirements(self) -> MetricRequirements:
        return replace(super().requirements, accepts_missing_labels=True)

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        return self if labels.label_mask is None else MaskedLabelMetric(metric=self)


class MaskedLabelMetric(WrapperMetric):
    """The mean of `metric` on each label's known cells, over the labels for which it is defined."""

    name = InnerAttribute()

    @property
    def requirements(self) -> MetricRequirements:
        return self.metric.requirements

    def dump_options(self) -> dict[str, Any]:
        return self.metric.dump_options()

    def encode_targets(self, labels: Labels) -> Array:
        return labels.y if labels.label_mask is None else np.where(labels.label_mask, labels.y, MISSING_LABEL)

    def score(self, y: Array, p: Array, w: Array) -> Any:
        return self.scorer(y, p)(w)

    def scorer(self, y: Array, p: Array) -> Callable[[Array], Any]:
        columns = [
            (self.metric.scorer(y[rows, column], p[rows, column]), rows)
            for column, rows in enumerate(map(np.flatnonzero, y.T != MISSING_LABEL))
            if len(rows)
        ]
        return lambda sample_weight: _average_non_nan(
            np.array([scorer(sample_weight[rows]) for scorer, rows in columns])
        )

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        return _map_labels(self.metric.estimate, y, p, w)

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        return _map_labels(self.metric.compute_surrogate_score, y, p, w)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        for y_true in self.encode_targets(labels).T:
            weights = w * (y_true != MISSING_LABEL)
            if weights.any() and not self.metric.undefined(Labels("binary", y_true.clip(0), ("0", "1")), weights):
                return None
        return "no label has known cells of both classes"


def _average_non_nan(scores: Any) -> Any:
    xp = get_array_namespace(scores)
    return xp.nansum(scores) / (~xp.isnan(scores)).sum()


def _map_labels(score_label: Callable[..., Any], y: Any, y_pred: Any, sample_weight: Any) -> Any:
    from jax import lax

    weights = sample_weight[None] * (y.T != MISSING_LABEL)
    return _average_non_nan(lax.map(lambda arguments: score_label(*arguments), (y.T.clip(0), y_pred.T, weights)))
