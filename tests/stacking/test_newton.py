from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, Ridge

from ensembler.stacking.design_matrix import DesignMatrix
from ensembler.stacking.losses import LogisticLoss, SquaredLoss
from ensembler.stacking.newton import invert_penalized_hessian, minimize_loss
from ensembler.stacking.quadratic import solve_simplex_quadratic

SEEDS = st.integers(0, 2**32 - 1)


def fit_linear_model(x, loss, penalties, hessian_factor=1):
    design, offsets = DesignMatrix(x.T[None], 0), np.zeros((1, len(x)))
    evaluate = partial(design.evaluate_loss, loss, offsets)
    inverse = invert_penalized_hessian(hessian_factor * design.compute_hessian(loss.expand_at(offsets)), penalties)
    return minimize_loss(evaluate, penalties, evaluate(np.zeros(len(penalties))), inverse)[0]


@pytest.mark.parametrize("hessian_factor", [1, 0.05, 3])
@pytest.mark.parametrize(
    ("loss_class", "reference"),
    [(SquaredLoss, Ridge(5, fit_intercept=False)), (LogisticLoss, LogisticRegression(C=1 / 5, fit_intercept=False))],
)
def test_minimize_loss_matches_scikit_learn(loss_class, reference, hessian_factor):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(2000, 5)), rng.uniform(0.5, 2, 2000)
    y = (x @ rng.normal(size=5) + rng.logistic(size=2000) > 0) * 1.0
    parameters = fit_linear_model(x, loss_class(y[None], weights[None]), np.full(5, 5.0), hessian_factor)
    np.testing.assert_allclose(parameters, reference.fit(x, y, weights).coef_.ravel(), atol=0.02)


def test_minimize_loss_infinite_penalty_fixes_parameter():
    x = np.random.default_rng(0).normal(size=(30, 4))
    loss = SquaredLoss(x.sum(axis=1)[None], np.ones((1, 30)))
    assert np.flatnonzero(fit_linear_model(x, loss, np.array([1, np.inf, 1, 1])) == 0).tolist() == [1]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(SEEDS, st.integers(1, 12))
def test_simplex_quadratic_matches_scipy(seed, size):
    rng = np.random.default_rng(seed)
    vectors, linear_term = rng.normal(size=(size, 20)) + rng.normal(size=20), 10 * rng.normal(size=size)
    hessian = vectors @ vectors.T

    def compute_objective(x):
        return x @ hessian @ x / 2 + linear_term @ x

    constraints = {"bounds": [(0, 1)] * size, "constraints": {"type": "eq", "fun": lambda x: x.sum() - 1}}
    expected = minimize(compute_objective, np.full(size, 1 / size), tol=1e-12, **constraints).x
    (actual,) = solve_simplex_quadratic(hessian, linear_term[None], np.arange(size) == 0)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
