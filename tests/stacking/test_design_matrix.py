from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import approx_fprime
from scipy.special import expit, log_softmax

from ensembler.stacking import design_matrix, linear_algebra
from ensembler.stacking.design_matrix import DesignMatrix
from ensembler.stacking.losses import LogisticLoss, PinballLoss, SoftmaxLoss, SquaredLoss

SEEDS = st.integers(0, 2**32 - 1)
LOSSES = [SoftmaxLoss, LogisticLoss, SquaredLoss, lambda targets, weights: PinballLoss(targets, weights, 0.8, 0.5)]


@pytest.fixture(autouse=True, scope="module")
def use_small_chunks():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(linear_algebra, "CHUNK_VALUE_COUNT", 300)
        monkeypatch.setattr(linear_algebra, "MIN_CHUNK_LENGTH", 1)
        yield


def make_random_problem(seed, make_loss, row_count=30):
    rng = np.random.default_rng(seed)
    linear = np.concatenate([np.ones((3, 1, row_count)), rng.standard_t(4, (3, 3, row_count))], axis=1)
    design = DesignMatrix(linear, 2, rng.normal(size=(2, 3)), has_cross_terms=True)
    loss = make_loss(np.eye(3)[rng.integers(3, size=row_count)].T, rng.uniform(0, 2, (1, row_count)))
    return design, loss, rng.normal(size=(3, row_count)), rng.normal(size=design.parameter_count) / 6


@settings(max_examples=5, derandomize=True, deadline=None)
@given(SEEDS)
def test_outputs_match_explicit_features(seed):
    design, _, _, parameters = make_random_problem(seed, SquaredLoss)
    shared, deviations = parameters[:9], parameters[9:].reshape(3, 2)
    for column, linear in enumerate(design.linear):
        features = np.vstack([linear, design.linear[:, 1], abs(design.hidden_weights @ linear[:3])])
        expected = shared @ features + deviations[column] @ features[:2]
        np.testing.assert_allclose(design.compute_outputs(parameters)[column], expected)


@pytest.mark.parametrize("make_loss", LOSSES)
@settings(max_examples=5, derandomize=True, deadline=None)
@given(SEEDS)
def test_gradient_matches_finite_differences(make_loss, seed):
    design, loss, offsets, parameters = make_random_problem(seed, make_loss)
    expected = approx_fprime(parameters, lambda x: loss.expand_at(offsets + design.compute_outputs(x)).total)
    np.testing.assert_allclose(design.evaluate_loss(loss, offsets, parameters).gradient, expected, atol=1e-4)


@pytest.mark.parametrize("make_loss", LOSSES[:3])
@settings(max_examples=5, derandomize=True, deadline=None)
@given(SEEDS)
def test_hessian_matches_finite_differences(make_loss, seed):
    design, loss, offsets, parameters = make_random_problem(seed, make_loss)

    def expand_loss(x):
        return loss.expand_at(offsets + design.compute_outputs(x))

    def compute_gradient(x):
        return design.compute_gradient(expand_loss(x).gradient)

    steps = 1e-5 * np.eye(len(parameters))
    expected = [(compute_gradient(parameters + step) - compute_gradient(parameters - step)) / 2e-5 for step in steps]
    with patch.object(design_matrix, "ROUNDING_RIDGE", 0):
        np.testing.assert_allclose(design.compute_hessian(expand_loss(parameters)), expected, atol=1e-4)


@pytest.mark.parametrize("make_loss", LOSSES[:3])
def test_sampled_hessian_matches_hessian_of_all_rows(make_loss, monkeypatch):
    monkeypatch.setattr(linear_algebra, "CHUNK_VALUE_COUNT", 2**19)
    design, loss, offsets, _ = make_random_problem(0, make_loss, 40_000)
    expansion = loss.expand_at(4 * offsets)
    rows, factors = design.sample_hessian_rows(expansion)
    actual = design.select_rows(rows).compute_hessian(expansion.resample_rows(rows, factors))
    expected = design.compute_hessian(expansion)
    assert len(rows) < 2000 and np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_log_losses_match_scipy_on_extreme_logits():
    outputs, weights = np.array([[-200, -25, -3, 0, 3, 25, 200]], np.float32), np.ones((1, 7), np.float32)
    for label in (0, 1):
        expected = -log_softmax(np.r_[0 * outputs, outputs].astype(float), axis=0)[label]
        logistic = LogisticLoss(label * weights, weights).expand_at(outputs)
        softmax = SoftmaxLoss(np.r_[(1 - label) * weights, label * weights], weights).expand_at(
            np.r_[0 * outputs, outputs]
        )
        for expansion in (logistic, softmax):
            np.testing.assert_allclose(expansion.row_losses, expected, atol=1e-5)
            np.testing.assert_allclose(expansion.gradient[-1], expit(outputs[0]) - label, atol=1e-6)
