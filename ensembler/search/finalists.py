"""The best trials of a step by their estimates, and their order by exact score."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ensembler.data.pool import Array
from ensembler.scoring.sweep import Estimates
from ensembler.search.greedy import SCORE_RELATIVE_TOLERANCE
from ensembler.search.problem import Problem

RESCORING_VALUE_BUDGET = 2**21
"""A step rescores as many near-tied trials as fit in this many blended values, within `RESCORED_TRIAL_RANGE`."""
RESCORED_TRIAL_RANGE = (4, 128)
SCREENED_TRIAL_COUNT = 2
"""A screened step is already approximate, so it takes this many trials in the order of their estimates."""


def count_finalists(problem: Problem, is_approximate: bool) -> int:
    if is_approximate:
        return SCREENED_TRIAL_COUNT
    return int(np.clip(RESCORING_VALUE_BUDGET // problem.pool.values[0].size, *RESCORED_TRIAL_RANGE))


@dataclass(frozen=True)
class Finalists:
    """Trials in descending order of their estimates. Scores are signed, so that higher is better.

    Attributes:
        indices: `weight_index * candidate_count + candidate_index`. Ties go to the lower index.
        estimates: The estimated score of each trial.
        error: The maximum absolute error of `estimates`.
        is_approximate: Whether the order of the estimates is final.
        exact_scores: The exact scores that are already known, by trial index.
    """

    indices: Array
    estimates: Array
    error: float
    is_approximate: bool = False
    exact_scores: dict[int, float] = field(default_factory=dict)

    @classmethod
    def from_estimates(
        cls, problem: Problem, estimates: Estimates, is_allowed: Array, threshold: float, is_approximate: bool = False
    ) -> Self:
        """Select from `estimates` `(candidates, weights)` the best allowed trials that may exceed `threshold`."""
        scores = np.where(is_allowed, problem.sign * estimates.scores.T, np.nan).ravel()
        indices = np.flatnonzero(scores + estimates.error > threshold)
        if len(indices) > (max_count := count_finalists(problem, is_approximate)):
            indices = indices[scores[indices] >= np.partition(scores[indices], -max_count)[-max_count]]
        indices = indices[np.argsort(-scores[indices], kind="stable")[:max_count]]
        return cls(indices, scores[indices], estimates.error, is_approximate)

    def rank_trials(self, score_exactly: Callable[[int], float], threshold: float) -> list[int]:
        """Return the trials that may exceed `threshold`, best first. Those within the error are scored exactly."""
        is_contender = self.estimates + self.error > threshold
        indices, estimates = self.indices[is_contender].tolist(), self.estimates[is_contender].tolist()
        if self.is_approximate or len(indices) < 2 or estimates[0] - estimates[1] > 2 * self.error:
            return indices
        confirmed, lower_bound = {}, -math.inf
        for index, estimate in zip(indices, estimates, strict=True):
            if estimate + self.error < lower_bound:
                break
            if (score := self.exact_scores[index] if index in self.exact_scores else score_exactly(index)) > threshold:
                confirmed[index] = score
                lower_bound = max(lower_bound, min(score, estimate - self.error))
        best_score = max(confirmed.values(), default=0.0)
        tied_score = best_score - SCORE_RELATIVE_TOLERANCE * abs(best_score)
        return sorted(confirmed, key=lambda index: (-min(confirmed[index], tied_score), index))
