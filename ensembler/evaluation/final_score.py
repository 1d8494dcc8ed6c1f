"""The final model's score on labeled test rows, which no search or fit has seen."""

import numpy as np

from ensembler.data.options import Options
from ensembler.data.pool import Array, Labels
from ensembler.scoring.metric import Metric, make_block_scorer
from ensembler.search.bootstrap import MAX_RESAMPLING_BLOCKS, compute_standard_error

TEST_BOOTSTRAP_SAMPLES = 200


class ScoreOnTestSet(Options):
    """The score in the metric's units, and its bootstrap standard error over rows, or groups if there are any."""

    score: float | None
    """None if the metric is undefined on these rows, as AUC is on one class."""
    standard_error: float | None = None
    rows: int


def score_test_rows(metric: Metric, labels: Labels, y_pred: Array, seed: int) -> ScoreOnTestSet:
    """Score `y_pred`, shaped as in `Pool`. A row of weight zero is not counted."""
    sample_weight = np.ones(len(labels)) if labels.weights is None else labels.weights
    rng, rows = np.random.default_rng(seed), np.flatnonzero(sample_weight)
    if metric.undefined(labels, sample_weight):
        return ScoreOnTestSet(score=None, rows=len(rows))
    units = np.unique(rows if labels.groups is None else labels.groups[rows], return_inverse=True)[1]
    blocks = rng.permutation(units.max() + 1)[units] % MAX_RESAMPLING_BLOCKS
    y_true, block_count = metric.encode_targets(labels)[rows], blocks.max() + 1
    score_resample = make_block_scorer(metric, y_true, y_pred[rows], sample_weight[rows], blocks)
    if not np.isfinite(score := score_resample(np.ones(block_count))):
        return ScoreOnTestSet(score=None, rows=len(rows))
    standard_error = compute_standard_error(score_resample, block_count, TEST_BOOTSTRAP_SAMPLES, rng)
    return ScoreOnTestSet(score=score, standard_error=standard_error.value if standard_error else None, rows=len(rows))
