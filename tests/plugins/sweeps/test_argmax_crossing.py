import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ensembler.scoring.sweep import Trials
from ensembler_plugins.metrics import confusion
from samples import make_problem, make_sample_weights

WEIGHTS = np.arange(1, 101) / 100


@pytest.mark.parametrize("name", ["accuracy", "balanced_accuracy", "f1_macro", "f1_micro", "fbeta", "mcc"])
@settings(max_examples=4)
@given(seed=st.integers(0, 999), weighting=st.sampled_from(["equal", "counts", "any"]))
def test_argmax_crossing_sweep_is_exact_without_fourth_class(name, seed, weighting):
    rng, class_count = np.random.default_rng(seed), confusion.MIN_SCREENED_CLASSES
    y, pool = rng.permutation(120) % class_count, np.zeros((3, 120, class_count))
    # Each candidate supports the true class and one other class.
    for y_pred, shift in zip(pool, (1, 2, 3), strict=True):
        y_pred[np.arange(120), y] = rng.uniform(0.3, 0.7, 120)
        y_pred[np.arange(120), (y + shift) % class_count] = 1 - y_pred.sum(axis=1)
    problem = make_problem("multiclass", name, pool, y, make_sample_weights(weighting, seed))
    estimates = problem.sweep.score_trials(Trials(pool[0], problem.w, WEIGHTS, np.ones(3, bool), screen=True))
    exact = [[problem.score((1 - weight) * pool[0] + weight * y_pred) for weight in WEIGHTS] for y_pred in pool]
    assert estimates.is_screened and np.ptp(exact) > 0.1
    np.testing.assert_allclose(estimates.scores, exact, atol=1e-8)
    np.testing.assert_allclose(problem.candidate_estimates.scores, list(map(problem.score, pool)))
    assert not problem.sweep.score_trials(
        Trials(pool[0], problem.w, WEIGHTS, np.ones(3, bool), screen=False)
    ).is_screened
