import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import rankdata

import ensembler
from samples import compute_expected_blend, make_predictions

POOL, Y = make_predictions("binary")


def run_blend(pool, metric, space):
    return ensembler.blend(pool, Y, metric=metric, space=space, search="greedy_blend", holdout=0, out="run")


def test_logit_space_blends_logits():
    result = run_blend(POOL, "log_loss", "logit")
    assert len(result.weights) > 1
    np.testing.assert_allclose(result.predict(POOL), expit(compute_expected_blend(result.weights, logit(POOL))))


def test_rank_space_is_scale_invariant():
    scores = logit(POOL) * 10.0 ** np.arange(6)[:, None]
    result = run_blend(scores, "roc_auc", "rank")
    assert len(result.weights) > 1
    ranks = (rankdata(POOL, axis=1) - 0.5) / len(Y)
    np.testing.assert_allclose(result.predict(scores), compute_expected_blend(result.weights, ranks))


@pytest.mark.parametrize("space", ["plain", "logit", "rank"])
def test_predict_rows_are_independent(space):
    test_pool = make_predictions("binary", seed=1)[0]
    batch_predictions = run_blend(POOL, "roc_auc", space).predict(test_pool)
    row_predictions = [ensembler.load("run").predict(test_pool[:, [row]])[0] for row in range(5)]
    np.testing.assert_array_equal(row_predictions, batch_predictions[:5])


def test_rank_space_rejects_metric_of_values():
    with pytest.raises(ensembler.EnsemblerError, match="log_loss needs their values"):
        run_blend(POOL, "log_loss", "rank")
