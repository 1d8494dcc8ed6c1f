import numpy as np
import pytest

from ensembler.scoring.sweep import Trials
from samples import make_problem


@pytest.mark.parametrize("name", ["top_k_accuracy", "map_at_k"])
def test_top_classes_sweep_is_exact_when_other_classes_are_zero(name):
    rng, weights = np.random.default_rng(0), np.array([0.25, 0.5, 1])
    y, pool = rng.integers(20, size=120), np.zeros((3, 120, 20))
    for shift in range(6):  # Discrete values, so that many classes tie.
        pool[:, np.arange(120), (y + 3 * shift) % 20] = rng.integers(1, 5, (3, 120)) / 16
    problem = make_problem("multiclass", name, pool, y)
    estimates = problem.sweep.score_trials(Trials(pool[0], problem.w, weights, np.ones(3, bool), screen=True))
    exact = [[problem.score((1 - weight) * pool[0] + weight * y_pred) for weight in weights] for y_pred in pool]
    assert estimates.is_screened and np.ptp(exact) > 0.01
    np.testing.assert_allclose(estimates.scores, exact, atol=1e-6)
