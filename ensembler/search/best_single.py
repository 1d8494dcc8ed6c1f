"""Screening for the best single candidate after post-processing."""

import numpy as np

from ensembler.data.pool import Array
from ensembler.search.association import compute_label_correlations
from ensembler.search.postprocessing import sample_calibration_rows
from ensembler.search.problem import Problem

MAX_SCREENED_VALUES = 1_000_000
MIN_SCREENED_CANDIDATES = 8
"""A larger pool is screened on its best candidates and an evenly spaced sample of the rest."""
MIN_CORRELATION_GAIN = 0.25
"""In standard errors. A smaller gain does not justify fitting a second temperature or set of thresholds."""


def get_single_candidates(problem: Problem) -> Array:
    """Return the mask of candidates that can serve alone: those within the budget that predict every row, if any."""
    is_allowed = problem.budget.get_allowed_mask(problem.pool.names, ())
    return is_allowed & problem.is_complete if (is_allowed & problem.is_complete).any() else is_allowed


def can_deliver_single(problem: Problem) -> bool:
    """Whether the best single candidate is a valid final model: it predicts every row, and no other is required."""
    is_complete = (get_single_candidates(problem) & problem.is_complete).any()
    return bool(is_complete) and (problem.budget.members == 1 or not problem.budget.required)


def find_challenger(problem: Problem, best_name: str) -> str | None:
    """Return a candidate that may beat `best_name`, the best by raw score, once both are post-processed.

    A raw score also ranks calibration: with a rare class, noise that crosses 0.5 raises a candidate's F1.
    """
    names = problem.pool.names
    ranking = np.argsort(-problem.sign * problem.candidate_estimates.scores, kind="stable")
    ranking = ranking[get_single_candidates(problem)[ranking]]
    limit = max(MIN_SCREENED_CANDIDATES, MAX_SCREENED_VALUES // problem.pool.values[0].size)
    if len(ranking) > limit:
        top_count = limit // 2
        ranking = ranking[np.r_[:top_count, np.linspace(top_count, len(ranking) - 1, limit - top_count).astype(int)]]
    indices = [names.index(best_name), *(index for index in ranking if names[index] != best_name)]
    rows = sample_calibration_rows(problem)
    correlations = compute_label_correlations(problem, indices, rows)
    standard_error = (1 - correlations[0] ** 2) / np.sqrt(len(rows))
    is_better = correlations.max() - correlations[0] > MIN_CORRELATION_GAIN * standard_error
    return names[indices[correlations.argmax()]] if is_better else None
