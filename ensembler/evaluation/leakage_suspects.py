"""Candidates whose scores suggest that they were trained on the rows that they predict."""

import numpy as np

from ensembler.data.pool import Array
from ensembler.evaluation.constant_baseline import (
    fit_constant,
    make_perfect_predictions,
    repeat_constant,
    score_synthetic,
)
from ensembler.search.association import compute_label_correlations
from ensembler.search.problem import Problem

MIN_ERROR_RATIO = 2.0
"""A gap separates neighbors in the ranking whose errors differ by more than this factor."""
MIN_ERROR_DIFFERENCE = 0.05
"""Below the first candidate, a gap must also be this fraction of the constant's error: small errors are noisy."""
OUTLIER_FRACTION = 0.1
OUTLIER_ERROR_RATIO = 4.0
"""If the useful candidates below a gap are under that fraction of those above, the gap needs this ratio."""
MIN_UNINFORMATIVE_RATIO = 3
"""A gap over only useless candidates counts if they outnumber those above it by this factor."""
MIN_SKILL_Z_SCORE = 2.5
MIN_CORRELATION_Z_SCORE = 4.0


def find_suspects(problem: Problem) -> tuple[str, ...]:
    """Return every candidate above the lowest gap in the ranking, best first.

    A candidate's error is the distance of its score from the score of the labels themselves.
    """
    metric, y = problem.metric, problem.y_true
    perfect = make_perfect_predictions(problem.labels, metric)
    perfect_score = score_synthetic(metric, y, perfect, problem.w)
    errors = np.abs(problem.candidate_estimates.scores - perfect_score)
    ranking = np.argsort(errors, kind="stable")
    errors = errors[ranking]
    gap_positions = np.flatnonzero(MIN_ERROR_RATIO * errors[:-1] < errors[1:]) + 1
    if not len(gap_positions):
        return ()
    constant = repeat_constant(fit_constant(problem), len(y))
    constant_error = np.nan_to_num(abs(score_synthetic(metric, y, constant, problem.w) - perfect_score), nan=1.0)
    is_useful = _find_useful_candidates(problem, ranking, errors, constant_error)

    def is_suspicious(position: int) -> bool:
        if position == 1:
            return True
        useful_errors = errors[position:][is_useful[position:]]
        if not is_useful[position - 1]:
            return False
        if not len(useful_errors):
            return len(errors) - position >= MIN_UNINFORMATIVE_RATIO * position
        ratio = OUTLIER_ERROR_RATIO if len(useful_errors) < OUTLIER_FRACTION * position else MIN_ERROR_RATIO
        above, below = errors[position - 1], useful_errors[0]
        return below > ratio * above and below - above > MIN_ERROR_DIFFERENCE * constant_error

    suspect_count = max(filter(is_suspicious, map(int, gap_positions)), default=0)
    return tuple(problem.pool.names[index] for index in ranking[:suspect_count])


def _find_useful_candidates(problem: Problem, ranking: Array, errors: Array, constant_error: float) -> Array:
    """Return the mask, in the order of `ranking`, of candidates that beat the constant by more than noise."""
    noise = 1 / np.sqrt(np.count_nonzero(problem.w))
    margin = min(MIN_SKILL_Z_SCORE * noise, 1 / MIN_ERROR_RATIO) * constant_error
    is_useful = errors < constant_error - margin
    if problem.metric.reads == "decisions":  # With a rare class, a good model predicts much like the constant.
        is_tied = np.abs(errors - constant_error) <= margin
        correlations = compute_label_correlations(problem, ranking[is_tied], problem.weighted_rows)
        is_useful[is_tied] = correlations > MIN_CORRELATION_Z_SCORE * noise
    return is_useful
