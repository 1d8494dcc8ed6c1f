"""The one-standard-error rule (Breiman et al., 1984): prefer a smaller ensemble that scores about as well."""

from collections.abc import Callable

import numpy as np

from ensembler.data.pool import Array
from ensembler.scoring.metric import make_block_scorer
from ensembler.search.bootstrap import MAX_RESAMPLING_BLOCKS, compute_standard_error
from ensembler.search.greedy import SCORE_RELATIVE_TOLERANCE
from ensembler.search.problem import Problem

PRUNING_BOOTSTRAP_SAMPLES = 100


def make_pruning_test(problem: Problem, full_predictions: Array) -> Callable[[Array], bool]:
    """Return whether other predictions score within `budget.prune` standard errors of `full_predictions`, or better.

    The standard error is that of the paired difference, on the rows where `problem.w > 0`.
    """
    rng, rows = np.random.default_rng(problem.seed), problem.w > 0
    blocks = problem.assign_resampling_blocks(MAX_RESAMPLING_BLOCKS, rng)[rows]
    unit_counts = np.ones(blocks.max() + 1)

    def make_scorer(y_pred: Array) -> Callable[[Array], float]:
        return make_block_scorer(problem.metric, problem.y_true[rows], y_pred[rows], problem.w[rows], blocks)

    score_full = make_scorer(full_predictions)

    def is_within_tolerance(y_pred: Array) -> bool:
        score_pruned = make_scorer(y_pred)

        def compute_gain(counts: Array) -> float:
            return problem.sign * (score_full(counts) - score_pruned(counts))

        if (gain := compute_gain(unit_counts)) <= SCORE_RELATIVE_TOLERANCE * abs(score_full(unit_counts)):
            return True
        standard_error = compute_standard_error(compute_gain, len(unit_counts), PRUNING_BOOTSTRAP_SAMPLES, rng)
        return standard_error is not None and gain <= problem.budget.prune * standard_error.value

    return is_within_tolerance


def can_prune_to(problem: Problem, names: list[str]) -> bool:
    """Whether the candidates `names` include the required ones, and together predict every row."""
    masks = [problem.get_coverage(name) for name in names]
    is_complete = any(mask is None for mask in masks) or bool(np.any(np.array(masks), axis=0).all())
    return is_complete and set(problem.budget.required) <= set(names)
