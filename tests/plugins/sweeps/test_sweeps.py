"""Every sweep, specialized or generic, against brute force with the exact metric."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ensembler.scoring import backend, jax_batches
from ensembler.scoring.sweep import Trials
from samples import METRICS, make_predictions, make_problem, make_sample_weights

WEIGHTS = np.arange(1, 101) / 100
SEEDS, WEIGHTINGS = st.integers(0, 9999), st.sampled_from(["equal", "counts", "any"])


@pytest.fixture(params=[0, backend.MAX_NUMPY_POOL_VALUES], ids=["large", "small"])
def numpy_or_jax_backend(request, monkeypatch):
    monkeypatch.setattr(backend, "MAX_NUMPY_POOL_VALUES", request.param)


def compute_estimated_and_exact_scores(problem, blend):
    is_allowed = np.ones(len(problem.pool), bool)
    estimates = problem.sweep.score_trials(
        Trials(blend, problem.w, WEIGHTS, is_allowed, problem.score(blend), screen=False)
    )
    exact = [
        [problem.score((1 - weight) * blend + weight * y_pred) for weight in WEIGHTS] for y_pred in problem.pool.values
    ]
    return estimates, np.array(exact)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.usefixtures("numpy_or_jax_backend")
@given(seed=SEEDS, weighting=WEIGHTINGS, votes=st.sampled_from([1, 2, 3, 4, 5, 10, 1000]))
def test_accuracy_sweep_matches_integer_brute_force_with_ties(task, seed, weighting, votes):
    (pool, y), sample_weight = make_predictions(task, seed, votes=votes), make_sample_weights(weighting, seed)
    vote_counts = np.rint(pool * votes)  # so that the reference's ties are exact
    percentages = np.arange(1, 101).reshape(-1, *[1] * (pool.ndim - 1))
    blends = (100 - percentages) * vote_counts[0] + percentages * vote_counts[:, None]
    is_correct = (blends.argmax(-1) if task == "multiclass" else blends > 50 * votes) == y
    expected = (is_correct.all(-1) if task == "multilabel" else is_correct) @ sample_weight / sample_weight.sum()
    problem = make_problem(task, "accuracy", pool, y, sample_weight)
    estimates = problem.sweep.score_trials(Trials(pool[0], sample_weight, WEIGHTS, np.ones(len(pool), bool)))
    np.testing.assert_allclose(estimates.scores, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "task"), [*((name, max(metric.tasks)) for name, metric in METRICS.items()), ("roc_auc", "binary")]
)
@pytest.mark.usefixtures("numpy_or_jax_backend")
@settings(max_examples=2)
@given(seed=SEEDS, weighting=WEIGHTINGS)
def test_sweep_finds_best_trial_within_error_bound(name, task, seed, weighting):
    pool, y = make_predictions(task, seed)
    problem = make_problem(task, name, pool, y, make_sample_weights(weighting, seed))
    estimates, exact = compute_estimated_and_exact_scores(problem, (pool[0] + pool[1]) / 2)
    best = np.nanargmax(problem.sign * estimates.scores)
    assert problem.sign * exact.flat[best] >= (problem.sign * exact).max() - 2 * estimates.error
    assert abs(estimates.scores.flat[best] - exact.flat[best]) <= 2 * estimates.error
    candidate_scores = [problem.score(y_pred) for y_pred in pool]
    np.testing.assert_allclose(
        problem.sweep.score_candidates(problem.w).scores, candidate_scores, atol=5 * estimates.error, rtol=1e-4
    )


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.usefixtures("numpy_or_jax_backend")
@settings(max_examples=8)
@given(seed=SEEDS, votes=st.sampled_from([None, 4]))
def test_log_loss_sweep_never_prunes_best_trial(task, seed, votes):
    pool, y = make_predictions(task, seed, candidates=12, votes=votes)
    estimates, exact = compute_estimated_and_exact_scores(make_problem(task, "log_loss", pool, y), pool[0])
    assert exact.flat[np.nanargmin(estimates.scores)] == pytest.approx(exact.min(), rel=1e-5)


@pytest.mark.parametrize("name", ["rmse", "mae", "r2", "pearson"])
@pytest.mark.usefixtures("numpy_or_jax_backend")
def test_regression_sweep_keeps_precision_with_large_offset(name):
    pool, y = make_predictions("regression")
    problem = make_problem("regression", name, pool + 1e9, y + 1e9)
    estimates, exact = compute_estimated_and_exact_scores(problem, problem.pool.values[0])
    np.testing.assert_allclose(estimates.scores, exact, rtol=1e-4)


@pytest.mark.parametrize("name", ["accuracy", "log_loss", "brier", "mcc"])
def test_sweep_from_disk_matches_in_memory(name, monkeypatch):
    monkeypatch.setattr(backend, "MAX_NUMPY_POOL_VALUES", 0)
    pool, y = make_predictions("multiclass", candidates=70)
    trials = Trials(pool[0], np.ones(len(y)), WEIGHTS, np.ones(len(pool), bool))
    in_memory = make_problem("multiclass", name, pool, y).sweep.score_trials(trials).scores
    monkeypatch.setattr(jax_batches, "MAX_IN_MEMORY_BYTES", 0)
    np.testing.assert_array_equal(
        make_problem("multiclass", name, pool, y).sweep.score_trials(trials).scores, in_memory
    )


@pytest.mark.parametrize("unit", [1e-30, 1e25])
@pytest.mark.usefixtures("numpy_or_jax_backend")
def test_squared_error_sweep_is_scale_invariant(unit):
    pool, y = make_predictions("regression")
    problem = make_problem("regression", "rmse", pool * unit, y * unit)
    estimates, exact = compute_estimated_and_exact_scores(problem, problem.pool.values[0])
    np.testing.assert_allclose(estimates.scores, exact, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "task"),
    [("balanced_accuracy", "multiclass"), ("log_loss", "multilabel"), ("roc_auc", "binary"), ("mae", "regression")],
)
@settings(max_examples=5)
@given(seed=SEEDS, votes=st.sampled_from([None, 4]))
def test_sweep_candidate_batch_matches_exact_scores_without_jax(name, task, seed, votes):
    problem = make_problem(task, name, *make_predictions(task, seed, votes=votes))
    sample_weights = [make_sample_weights(kind, seed) for kind in ("equal", "counts", "any")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "MAX_NUMPY_POOL_VALUES", 0)
        batch = problem.sweep.score_candidate_batch(sample_weights)
    assert problem.sweep.is_on_host
    for estimates, sample_weight in zip(batch, sample_weights, strict=True):
        expected = list(map(replace(problem, w=sample_weight).score, problem.pool.values))
        np.testing.assert_allclose(estimates.scores, expected, rtol=1e-12, atol=estimates.error)
