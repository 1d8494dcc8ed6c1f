"""Learning-to-rank metrics: NDCG and mean average precision."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ensembler import Labels, Sweep
from ensembler.extend import Array, get_metric_groups
from ensembler_plugins.metrics.base import (
    get_array_namespace,
)
from ensembler_plugins.metrics.query_layout import DiscountedGainMetric, QueryLayout

MAX_EXPONENTIAL_RELEVANCE = 100
"""`2**relevance` of this is still finite in float32."""


class QueryRankingMetric(DiscountedGainMetric):
    """A sum of discounted gains for each query, divided by that of the ideal order, or 0 if no row is relevant."""

    tasks = frozenset({"binary", "regression"})
    reads = "scores"
    smooth = True

    def score_groups(self, y: Array, y_pred: Array, sample_weight: Array) -> tuple[Array, Array, Array]:
        layout = QueryLayout(self, y, sample_weight)
        scores = layout.score_queries(np.asarray(y_pred[layout.rows], np.float64))
        return layout.sorted_groups[layout.is_first], scores, layout.query_weights

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        layout = QueryLayout(self, y, w)
        return layout.compute_score(p[layout.rows])

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        from jax.lax import stop_gradient

        return (QueryLayout(self, y, w).compute_gradient(stop_gradient(p)) * p).sum()

    def sweep(self, values: Sequence[Array], labels: Labels) -> Sweep:
        from ensembler_plugins.sweeps.query_ranking import QueryRankingSweep

        return QueryRankingSweep(self, values, labels)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        if (min_label := labels.y.min()) < 0:
            return f"a label is {min_label:g}, but a relevance must not be negative"
        groups, gains = np.asarray(get_metric_groups(labels))[w > 0], self.compute_gains(labels.y[w > 0] * 1.0)
        group_gains = np.zeros(groups.max(initial=0) + 1)
        group_gains[groups] = gains
        return "no group has rows of different relevance" if (group_gains[groups] == gains).all() else None


class Ndcg(QueryRankingMetric):
    """Normalized discounted cumulative gain, averaged over the groups. Tied rows share their discounts."""

    name = "ndcg"

    gain: Literal["linear", "exponential"] = "linear"
    """A row's gain: its label, as in scikit-learn, or `2**label - 1`, as in LightGBM and XGBoost."""

    def compute_gains(self, relevance: Any) -> Any:
        return relevance if self.gain == "linear" else 2**relevance - 1

    def compute_discounts(self, positions: Any) -> Any:
        return 1 / get_array_namespace(positions).log2(positions + 1)

    def compute_swap_slopes(self, layout: QueryLayout, gains: Any) -> Any:
        return layout.discounts - get_array_namespace(gains).roll(layout.discounts, -1)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        if self.gain == "exponential" and (max_label := labels.y.max()) > MAX_EXPONENTIAL_RELEVANCE:
            return f"a label is {max_label:g}, but gain: exponential allows at most {MAX_EXPONENTIAL_RELEVANCE}"
        return super().undefined(labels, w)


class MeanAveragePrecision(QueryRankingMetric):
    """Average precision, averaged over the groups. A row is relevant if its label is positive."""

    name = "mean_average_precision"

    def compute_gains(self, relevance: Any) -> Any:
        return relevance > 0

    def compute_discounts(self, positions: Any) -> Any:
        return get_array_namespace(positions).ones_like(positions)

    def scale_gains(self, layout: QueryLayout, gains: Any, last_indices: Any) -> Any:
        """Tied rows pass one threshold, so they all get the precision at the last of them."""
        return gains * (layout.accumulate_queries(gains) / layout.positions)[last_indices]

    def compute_swap_slopes(self, layout: QueryLayout, gains: Any) -> Any:
        reciprocals = layout.discounts / layout.positions
        hit_counts = layout.accumulate_queries(gains) - gains + 1
        return hit_counts * (reciprocals - get_array_namespace(gains).roll(reciprocals, -1))
