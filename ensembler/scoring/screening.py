"""Sweeps that score trials individually, and screen them in a large pool. This module does not import JAX."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.runtime.threads import map_in_threads
from ensembler.scoring.metric import Metric, make_exact_scorer
from ensembler.scoring.sweep import BatchSweep, Estimates, Trials, estimate_normalized_gain

MAX_EXHAUSTIVE_VALUES = 50_000_000
"""A step scores every trial if that blends at most this many values."""
MAX_EXHAUSTIVE_CALLS = 2_000
"""The additional limit on calls to a metric that cannot be compiled."""
MAX_EXACTLY_RANKED_VALUES = 5_000_000
"""An exact rank metric sorts each candidate. In a larger pool, compiling its estimate takes less time."""
SCREEN_SHORTLIST_SIZE = 8
GRADIENT_SHORTLIST_SIZE = 4
INITIAL_TRIAL_WEIGHTS = (0.08, 0.3)
SCREEN_COST_FACTOR = 4
"""The estimated cost of a whole screen, as a multiple of its first round."""
MAX_UNSCREENED_WEIGHTS = 10
"""A step with at most this many weights is never screened."""

TrialScorer: TypeAlias = Callable[[Array, Array], Array]
"""Maps candidate indices `(trials,)` and blend weights `(trials,)` to scores `(trials,)`."""


class ScreenedSweep(BatchSweep):
    """A sweep that screens trials by successive halving. A subclass implements `make_trial_scorer`.

    It scores two weights for each candidate, or for the few with the best gradient. Each round then drops the
    worse half of the candidates, and bisects the intervals around each remaining candidate's best weight.
    """

    def __init__(self, metric: Metric, values: Sequence[Array], labels: Labels) -> None:
        self.metric, self.values, self.y_true = metric, values, metric.encode_targets(labels)
        self.sign = 1 if metric.higher_is_better else -1

    @abstractmethod
    def make_trial_scorer(self, trials: Trials) -> TrialScorer: ...

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        """Score exactly on the host, which needs no compilation. `Metric.scorer` shares work between the searches."""
        if self.metric.reads == "scores" and len(self.values) * self.values[0].size > MAX_EXACTLY_RANKED_VALUES:
            return list(map(self._estimate_candidates, sample_weights))

        def score_candidate(index: int) -> list[float]:
            return list(map(make_exact_scorer(self.metric.scorer, self.y_true, self.values[index]), sample_weights))

        map_function = map_in_threads if self.metric.compiled else map  # A user's function may not be thread-safe.
        scores = list(map_function(score_candidate, range(len(self.values))))
        return [Estimates(search_scores, 0.0) for search_scores in np.transpose(scores)]

    def _estimate_candidates(self, sample_weight: Array) -> Estimates:
        is_allowed = np.ones(len(self.values), bool)
        estimates = self.score_trials(Trials(self.values[0], sample_weight, np.ones(1), is_allowed))
        return Estimates(estimates.scores[:, 0], estimates.error)

    def score_trials(self, trials: Trials) -> Estimates:
        scorer, scores = self.make_trial_scorer(trials), np.full((len(self.values), len(trials.weights)), np.nan)
        candidates, weight_count = np.flatnonzero(trials.is_allowed), len(trials.weights)
        is_screened = weight_count > MAX_UNSCREENED_WEIGHTS and (
            not self._can_score_exhaustively(len(candidates) * weight_count) if trials.screen is None else trials.screen
        )
        for columns in filter(len, map(np.flatnonzero, (trials.weights > 0, trials.weights < 0))):
            table = _TrialScoreTable(scorer, replace(trials, weights=trials.weights[columns]), len(self.values))
            if is_screened:
                self._screen_trials(table, candidates)
            else:
                table.score_pairs(candidates.repeat(len(columns)), np.tile(np.arange(len(columns)), len(candidates)))
            scores[:, columns] = table.scores
        if trials.score is not None and self.metric.compiled:
            scores += trials.score - scorer(candidates[:1], np.zeros(1))[0]
        magnitudes = np.abs(scores[np.isfinite(scores)])
        error = self.metric.get_estimate_tolerance(
            float(magnitudes.min()) if magnitudes.size else 0.0, int(np.count_nonzero(trials.sample_weight))
        )
        return Estimates(scores, error if self.metric.compiled else 0.0, is_screened)

    def _can_score_exhaustively(self, call_count: int) -> bool:
        return call_count * self.values[0].size <= MAX_EXHAUSTIVE_VALUES and (
            self.metric.compiled or call_count <= MAX_EXHAUSTIVE_CALLS
        )

    def _screen_trials(self, table: "_TrialScoreTable", candidates: Array) -> None:
        weights = table.trials.weights  # All have the same sign.
        initial_columns = np.unique(np.abs(np.abs(weights)[:, None] - np.array(INITIAL_TRIAL_WEIGHTS)).argmin(axis=0))
        if not self._can_score_exhaustively(SCREEN_COST_FACTOR * len(initial_columns) * len(candidates)) and (
            derivatives := self.compute_directional_derivatives(table.trials.blend, table.trials.sample_weight)
        ):
            estimated_gains = self.sign * np.sign(weights[0]) * estimate_normalized_gain(*derivatives)[candidates]
            candidates = candidates[np.argsort(-estimated_gains, kind="stable")[:GRADIENT_SHORTLIST_SIZE]]
        table.score_pairs(candidates.repeat(len(initial_columns)), np.tile(initial_columns, len(candidates)))
        while True:
            signed_scores = np.fmax(self.sign * table.scores[candidates], -np.inf)
            shortlist_size = min(SCREEN_SHORTLIST_SIZE, -(-len(candidates) // 2))
            shortlist = np.argsort(-signed_scores.max(axis=1), kind="stable")[:shortlist_size]
            candidates, best_columns = candidates[shortlist], signed_scores[shortlist].argmax(axis=1).tolist()
            pairs = [
                (candidate, column)
                for candidate, best_column in zip(candidates.tolist(), best_columns, strict=True)
                for column in _find_untried_midpoints(table.is_scored[candidate].tobytes(), best_column)
            ]
            if pairs:
                table.score_pairs(*np.array(pairs).T)
            elif len(candidates) == 1:
                break
        if not self.metric.smooth and self.metric.compiled:  # A non-smooth score can peak at any weight.
            columns = np.flatnonzero(~table.is_scored[candidates[0]])
            table.score_pairs(candidates.repeat(len(columns)), columns)


def _find_untried_midpoints(is_scored: bytes, best_column: int) -> list[int]:
    """Return the unscored midpoints between `best_column` and the nearest scored column or bound on each side."""
    below, above = is_scored.rfind(1, 0, best_column), (is_scored + b"\1").find(1, best_column + 1)
    midpoints = ((below + best_column) // 2, (above + best_column + 1) // 2)
    return [column for column in midpoints if 0 <= column < len(is_scored) and not is_scored[column]]


class _TrialScoreTable:
    """The scores of one step, `(candidates, weights)`, computed on demand."""

    def __init__(self, scorer: TrialScorer, trials: Trials, candidate_count: int) -> None:
        self.scorer, self.trials = scorer, trials
        self.scores = np.full((candidate_count, len(trials.weights)), np.nan)
        self.is_scored = np.zeros(self.scores.shape, bool)

    def score_pairs(self, candidates: Array, columns: Array) -> None:
        self.scores[candidates, columns] = self.scorer(candidates, self.trials.weights[columns])
        self.is_scored[candidates, columns] = True


class PythonLoopSweep(ScreenedSweep):
    """Calls a metric that cannot be compiled once per trial, on the rows with positive weight."""

    is_on_host = True
    supports_negative_weights = True

    def make_trial_scorer(self, trials: Trials) -> TrialScorer:
        rows = trials.sample_weight > 0
        y, blend, sample_weight = self.y_true[rows], trials.blend[rows], trials.sample_weight[rows]

        def score_trial(candidate: int, weight: float) -> float:
            return self.metric.score(y, (1 - weight) * blend + weight * self.values[candidate][rows], sample_weight)

        return lambda candidates, weights: np.array(list(map(score_trial, candidates, weights)))
