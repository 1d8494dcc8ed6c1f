"""A test of whether one set of predictions beats another by the metric."""

import numpy as np

from ensembler.data.pool import Array
from ensembler.scoring.metric import make_block_scorer
from ensembler.search.problem import Problem

JACKKNIFE_BLOCK_COUNT = 20


def has_significant_gain(problem: Problem, proposal: Array, baseline: Array, min_z_score: float) -> bool:
    """Whether the predictions `proposal` beat `baseline` by over `min_z_score` standard errors of a block jackknife."""
    if not min_z_score:
        return problem.sign * (problem.score(proposal) - problem.score(baseline)) > 0
    blocks = problem.assign_resampling_blocks(JACKKNIFE_BLOCK_COUNT, np.random.default_rng(problem.seed))
    score_proposal, score_baseline = (
        make_block_scorer(problem.metric, problem.y_true, y_pred, problem.w, blocks) for y_pred in (proposal, baseline)
    )
    unit_counts = np.ones(blocks.max() + 1)
    if not (gain := problem.sign * (score_proposal(unit_counts) - score_baseline(unit_counts))) > 0:
        return False
    samples = unit_counts - np.eye(len(unit_counts)) if len(unit_counts) > 1 else [unit_counts]
    gains = np.array([score_proposal(counts) - score_baseline(counts) for counts in samples])
    return bool(gain > min_z_score * gains[np.isfinite(gains)].std() * (len(unit_counts) - 1) ** 0.5)
