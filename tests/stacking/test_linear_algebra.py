import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ensembler.stacking.linear_algebra import (
    MAX_DIRECT_SIZE,
    compute_weighted_gram,
    sample_by_importance,
    solve_penalized_systems,
)

SEEDS = st.integers(0, 2**32 - 1)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(SEEDS, st.integers(1, 80), st.integers(1, 9000))
def test_weighted_gram_matches_numpy(seed, vector_count, length):
    rng = np.random.default_rng(seed)
    vectors, weights = rng.normal(size=(vector_count, length)), rng.poisson(1.0, length) * 1.0
    np.testing.assert_allclose(compute_weighted_gram(vectors, weights), vectors * weights @ vectors.T, atol=1e-8)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(SEEDS)
def test_importance_sample_estimates_heavy_tailed_sum(seed):
    terms = np.random.default_rng(seed).standard_cauchy(20_000) ** 2
    indices, factors = sample_by_importance(terms, 500)
    assert len(indices) <= 500 and (np.diff(indices) > 0).all()
    assert terms[indices] @ factors == pytest.approx(terms.sum(), rel=0.03)


@pytest.mark.parametrize("importances", [np.arange(5.0), np.zeros(50)])
def test_importance_sample_keeps_short_or_unranked_input(importances):
    indices, factors = sample_by_importance(importances, 10)
    assert indices.tolist() == list(range(len(importances))) and (factors == 1).all()


@pytest.mark.parametrize("size", [3, MAX_DIRECT_SIZE + 1])
@settings(max_examples=5, derandomize=True, deadline=None)
@given(SEEDS)
def test_penalized_systems_match_numpy(size, seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(3, size, 200)) + rng.normal(size=(3, 1, 200))
    hessians, penalties = features @ features.mT, rng.uniform(1, 2, (2, size)) * [[1000], [10]]
    right_sides = rng.normal(size=(3, size)) * [[1], [100], [0]]
    solutions = solve_penalized_systems(hessians, penalties, right_sides)
    for system, penalty in np.ndindex(3, 2):
        expected = np.linalg.solve(hessians[system] + np.diag(penalties[penalty]), right_sides[system])
        assert np.linalg.norm(solutions[system, penalty] - expected) <= 0.02 * np.linalg.norm(expected)
