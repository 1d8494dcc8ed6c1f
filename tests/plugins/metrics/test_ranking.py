import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ensembler.scoring.metric import make_block_scorer
from ensembler_plugins.metrics.ranking import MIN_LINEARIZED_ROWS, RocAuc


@pytest.mark.parametrize("decimals", [1, 8])
@pytest.mark.parametrize(("positive_fraction", "block_count"), [(0.5, 2000), (0.01, 2000), (0.3, 20)])
def test_linearized_auc_matches_bootstrap_of_scikit_learn(positive_fraction, block_count, decimals):
    rng, row_count = np.random.default_rng(0), 2 * MIN_LINEARIZED_ROWS
    y, weights = (rng.random(row_count) < positive_fraction).astype(int), rng.poisson(2.0, row_count) * 1.0
    pair = (y + rng.normal(size=row_count) + 0.1 * rng.normal(size=(2, row_count))).round(decimals)
    blocks = np.arange(row_count) % block_count
    scorers = [make_block_scorer(RocAuc(), y, y_pred, weights, blocks) for y_pred in pair]
    resamples = [np.ones(block_count), *rng.multinomial(block_count, np.full(block_count, 1 / block_count), 20)]
    actual = np.array([[scorer(counts) for scorer in scorers] for counts in resamples])
    expected = np.array(
        [[roc_auc_score(y, y_pred, sample_weight=weights * counts[blocks]) for y_pred in pair] for counts in resamples]
    )
    assert actual[0] == pytest.approx(expected[0], abs=1e-12)
    assert np.diff(actual).std() == pytest.approx(np.diff(expected).std(), rel=0.05)
