"""Searches in lockstep, by every kind of batch step, against separate searches on the host."""

import gc
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ensembler.runtime import device
from ensembler.scoring import backend, device_pool
from ensembler.search.budget import Budget
from ensembler_plugins.strategies.greedy_blend import Caruana, GreedyBlend
from ensembler_plugins.strategies.meta import Bagged, Nested
from ensembler_plugins.sweeps import squared_error
from samples import make_predictions, make_problem, make_sample_weights

SEEDS = st.integers(0, 9999)
DEVICE_CASES = [
    ("accuracy", "multiclass", GreedyBlend()),
    ("accuracy", "multilabel", Caruana(rounds=6)),
    ("balanced_accuracy", "binary", GreedyBlend(screen=True)),
    ("log_loss", "multiclass", GreedyBlend()),
]


def make_fold_problems(problem, fold_count=3):
    folds = np.arange(len(problem.w)) % fold_count
    return [problem, *(replace(problem, w=problem.w * (folds != fold), seed=fold) for fold in range(fold_count))]


def list_steps(ensembles):
    return [[(step.name, step.weight) for step in ensemble.steps] for ensemble in ensembles]


def list_scores(ensembles):
    return [step.score for ensemble in ensembles for step in ensemble.steps]


def emulate_accelerator(patch):
    patch.setattr(backend, "MAX_NUMPY_POOL_VALUES", 0)
    patch.setattr(device, "get_device_memory", lambda: 2**40)


@pytest.mark.parametrize("strategy", [GreedyBlend(), Caruana(rounds=6), Bagged(bags=3), Nested(starts=2)], ids=repr)
@pytest.mark.parametrize(("metric", "task"), [("rmse", "regression"), ("accuracy", "multiclass")])
def test_search_batch_equals_separate_searches(strategy, metric, task):
    problems = make_fold_problems(make_problem(task, metric, *make_predictions(task)))
    problems[1] = replace(problems[1], first_candidate="03")
    assert [ensemble.weights for ensemble in strategy.search_batch(problems)] == [
        strategy.search(replace(problem, sweeps={})).weights for problem in problems
    ]


@pytest.mark.parametrize(("metric", "task"), [("rmse", "regression"), ("r2", "regression"), ("brier", "multiclass")])
@settings(max_examples=5)
@given(seed=SEEDS, weighting=st.sampled_from(["equal", "counts", "any"]))
def test_gram_search_equals_search_by_passes(metric, task, seed, weighting):
    problems = make_fold_problems(
        make_problem(task, metric, *make_predictions(task, seed), make_sample_weights(weighting, seed))
    )
    actual = GreedyBlend().search_batch(problems)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(squared_error, "_MAX_GRAM_VALUES", 0)
        expected = GreedyBlend().search_batch(problems)
    assert list_steps(actual) == list_steps(expected)
    assert list_scores(actual) == pytest.approx(list_scores(expected), rel=1e-12)


def test_gram_search_is_bit_identical_when_held_out_labels_change():
    pool, y = make_predictions("regression")
    changed_y = np.where(np.arange(len(y)) % 3 == 0, 1e3 * y + 7, y)
    original, changed = (
        GreedyBlend().search_batch(make_fold_problems(make_problem("regression", "rmse", pool, labels)))[1:2]
        for labels in (y, changed_y)
    )
    assert (list_steps(original), list_scores(original)) == (list_steps(changed), list_scores(changed))


def test_gram_search_states_exact_score_despite_cancellation():
    pool, y = make_predictions("regression")
    problem = make_problem("regression", "rmse", np.array([pool[0], 2 * y - pool[0] + 1e-9 * pool[1]]), y)
    ensemble = GreedyBlend().search(problem)
    assert ensemble.steps[-1].score == pytest.approx(problem.score(problem.predict_out_of_fold(ensemble)), 1e-5, 0)


@pytest.mark.parametrize(("metric", "task", "strategy"), DEVICE_CASES)
@settings(max_examples=10)
@given(
    seed=SEEDS,
    votes=st.sampled_from([None, 4]),
    weighting=st.sampled_from(["equal", "counts", "any"]),
    max_members=st.sampled_from([None, 2]),
)
def test_device_search_equals_host_search(metric, task, seed, votes, weighting, max_members, strategy):
    def search_folds():
        pool, y = make_predictions(task, seed, votes=votes)
        problem = make_problem(task, metric, pool, y, make_sample_weights(weighting, seed))
        return strategy.search_batch(make_fold_problems(replace(problem, budget=Budget(members=max_members))))

    expected = search_folds()
    with pytest.MonkeyPatch.context() as patch:
        emulate_accelerator(patch)
        actual = search_folds()
    assert list_steps(actual) == list_steps(expected)
    assert list_scores(actual) == pytest.approx(list_scores(expected), rel=1e-12)


@pytest.mark.parametrize(("candidate_count", "fold_count", "rounds"), [(6, 3, 3), (40, 6, 30)])
def test_device_search_call_and_transfer_counts_are_constant(candidate_count, fold_count, rounds, monkeypatch):
    emulate_accelerator(monkeypatch)
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))

    for owner, name in [(jax, "device_put"), (jax, "device_get"), (device_pool, "_score_pool")]:
        record_calls(owner, name)
    record_calls(device_pool, "_plan_steps")
    problem = make_problem("multiclass", "log_loss", *make_predictions("multiclass", candidates=candidate_count))
    Bagged(bags=2, inner=Caruana(rounds=rounds)).search_batch(make_fold_problems(problem, fold_count))
    assert calls == ["device_put", "_score_pool", "device_get", "_plan_steps", "device_get"]


@pytest.mark.parametrize("metric", ["accuracy", "log_loss"])
def test_device_pool_is_released_with_its_problem(metric, monkeypatch):
    emulate_accelerator(monkeypatch)
    problem = make_problem("multiclass", metric, *make_predictions("multiclass"))
    reference = weakref.ref(
        backend.load_device_pool(problem.sweep, problem.metric, problem.pool.values, problem.y_true)
    )
    del problem
    gc.collect()
    assert reference() is None
