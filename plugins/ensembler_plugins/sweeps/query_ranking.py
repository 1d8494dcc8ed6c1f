"""The sweep of NDCG and mean average precision. It runs in NumPy, whose SIMD sort is much faster than XLA's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ensembler import Estimates, Labels, Trials
from ensembler.extend import Array, ScreenedSweep, estimate_normalized_gain, map_in_threads
from ensembler_plugins.metrics.query_layout import DiscountedGainMetric, QueryLayout

MAX_UNSCREENED_VALUES = 5_000_000
"""By default, a step is screened if its trials would sort more values than this."""
SHORTLIST_SIZE = 4
"""A screened step tries this many candidates, chosen by the gradient."""
MIN_THREADED_ROWS = 20_000
SUMMATION_ERROR = 1e-12


class QueryRankingSweep(ScreenedSweep):
    """Scores trials exactly, and reuses the `QueryLayout` of the current sample weights."""

    is_on_host = True
    supports_negative_weights = True

    def __init__(self, metric: DiscountedGainMetric, values: Sequence[Array], labels: Labels) -> None:
        super().__init__(metric, values, labels)
        self.ranking_metric, self.groups = metric, metric.get_groups(self.y_true)
        self.cached_layout: tuple[Array, QueryLayout] | None = None

    def get_layout(self, sample_weight: Array) -> QueryLayout:
        if (cached := self.cached_layout) is None or cached[0] is not sample_weight:
            self.cached_layout = cached = sample_weight, QueryLayout(self.ranking_metric, self.y_true, sample_weight)
        return cached[1]

    def center_groups(self, values: Array) -> Array:
        """Subtract each group's mean, which does not affect its order."""
        means = np.bincount(self.groups, values) / np.maximum(np.bincount(self.groups), 1)
        return (values - means[self.groups]).astype(np.float32)

    @cached_property
    def centered_pool(self) -> Array:
        return np.array([self.center_groups(candidate) for candidate in self.values])

    @cached_property
    def query_scores(self) -> Array:
        """Each candidate's score on each whole query, `(candidates, queries)`."""
        layout = QueryLayout(self.ranking_metric, self.y_true, np.ones(len(self.groups)))
        return np.array(
            map_in_threads(lambda values: layout.score_queries(np.asarray(values, np.float64)), self.values)
        )

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        """Folds and resamples keep queries whole, so they share `query_scores`."""
        sizes = np.bincount(self.groups)
        weighted_counts = np.array([np.bincount(self.groups, weights > 0) for weights in sample_weights])
        if ((weighted_counts > 0) & (weighted_counts < sizes)).any():
            return super().score_candidate_batch(sample_weights)
        query_weights = [np.bincount(self.groups, weights)[sizes > 0] / sizes[sizes > 0] for weights in sample_weights]
        return [Estimates(np.vecdot(self.query_scores, w / w.sum()), SUMMATION_ERROR) for w in query_weights]

    def compute_directional_derivatives(self, blend: Array, sample_weight: Array) -> tuple[Array, Array]:
        layout, gradient = self.get_layout(sample_weight), np.zeros(len(blend), np.float32)
        gradient[layout.rows] = layout.compute_gradient(np.asarray(blend[layout.rows], np.float64))
        centered_blend, weights = self.center_groups(blend), (sample_weight / sample_weight.sum()).astype(np.float32)
        directions = (candidate - centered_blend for candidate in self.centered_pool)
        terms = np.array([(np.vecdot(d, gradient), np.vecdot(d * d, weights)) for d in directions], np.float64)
        return terms[:, 0], terms[:, 1]

    def score_trials(self, trials: Trials) -> Estimates:
        candidates = np.flatnonzero(trials.is_allowed)
        is_large = len(candidates) * len(trials.weights) * len(trials.blend) > MAX_UNSCREENED_VALUES
        if len(trials.weights) == 1 or not (is_large if trials.screen is None else trials.screen):
            return super().score_trials(replace(trials, screen=False))
        gains = estimate_normalized_gain(*self.compute_directional_derivatives(trials.blend, trials.sample_weight))
        is_allowed = np.zeros_like(trials.is_allowed)
        for sign in np.unique(np.sign(trials.weights)):
            is_allowed[candidates[np.argsort(-sign * gains[candidates], kind="stable")[:SHORTLIST_SIZE]]] = True
        return replace(super().score_trials(replace(trials, is_allowed=is_allowed, screen=True)), is_screened=True)

    def make_trial_scorer(self, trials: Trials) -> Callable[[Array, Array], Array]:
        layout = self.get_layout(trials.sample_weight)
        blend = np.asarray(trials.blend[layout.rows], np.float64)

        def score_trial(trial: tuple[int, float]) -> float:
            candidate, weight = trial
            y_pred = np.multiply(self.values[candidate][layout.rows], weight, dtype=np.float64)
            y_pred += (1 - weight) * blend
            return layout.compute_score(y_pred)

        def score_pairs(candidates: Array, weights: Array) -> Array:
            map_trials = map_in_threads if len(blend) >= MIN_THREADED_ROWS else map
            return np.fromiter(map_trials(score_trial, zip(candidates, weights, strict=True)), np.float64)

        return score_pairs
