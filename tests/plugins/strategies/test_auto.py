from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import log_loss, mean_absolute_error, root_mean_squared_error, root_mean_squared_log_error

import ensembler
from ensembler import Ensemble
from ensembler.search.blend_batch import BlendBatchStep
from ensembler.search.strategy import Plan, Strategy
from samples import make_predictions, make_problem


def test_auto_bags_greedy_search_without_training_loss():
    result = ensembler.blend(*make_predictions("regression"), metric="spearman", holdout=0)
    assert len(result.record.tree.parts) == 10 and "10 bootstrap samples" in result.record.choice


REFERENCE_LOSSES = {
    "rmse": root_mean_squared_error,
    "mae": mean_absolute_error,
    "rmsle": root_mean_squared_log_error,
    "log_loss": lambda y, y_pred: log_loss(y, y_pred / y_pred.sum(axis=1, keepdims=True)),
}


@pytest.mark.parametrize("shortlist", [None, 9])
@pytest.mark.parametrize("metric", REFERENCE_LOSSES)
def test_auto_without_bagging_reaches_optimal_weights(metric, shortlist):
    pool, y = make_predictions("multiclass" if metric == "log_loss" else "regression", candidates=12)
    if metric != "log_loss":  # Most candidates then share a bias, so that the optimum fits a shortlist.
        pool, y = pool + 20 + 3 * (np.arange(12) % 3 > 0)[:, None], y + 20
    else:
        pool[np.arange(12) % 3 > 0] = (pool[np.arange(12) % 3 > 0] + 1) / (1 + pool.shape[2])
    constraints = {"bounds": [(0, 1)] * 12, "constraints": {"type": "eq", "fun": lambda weights: weights.sum() - 1}}
    best = minimize(
        lambda weights: REFERENCE_LOSSES[metric](y, np.tensordot(weights, pool, 1)), np.full(12, 1 / 12), **constraints
    )
    search = {"use": "auto", "bags": 1, "stack": False, "shortlist": shortlist}
    result = ensembler.blend(pool, y, metric=metric, search=search, holdout=0, calibrate=False)
    assert result.search_score == pytest.approx(best.fun, rel=3e-3)
    assert min(result.weights.values()) > 0 and sum(result.weights.values()) == pytest.approx(1)


def test_auto_with_sampled_hessian_reaches_optimum_on_heavy_tails():
    rng = np.random.default_rng(0)
    y = rng.normal(size=60_000)
    errors = rng.normal(size=len(y)) + rng.standard_t(2.5, (10, len(y))) * rng.uniform(0.3, 2, (10, 1))
    errors[9] = errors[8] + 50 * (rng.random(len(y)) < 1e-4)  # These two differ in only a few rows.
    gram = errors @ errors.T / len(y)
    constraints = {"bounds": [(0, 1)] * 10, "constraints": {"type": "eq", "fun": lambda weights: weights.sum() - 1}}
    best = minimize(lambda weights: weights @ gram @ weights, np.full(10, 0.1), tol=1e-12, **constraints)
    result = ensembler.blend(y + errors, y, metric="mse", search={"use": "auto", "bags": 1, "stack": False}, holdout=0)
    assert result.search_score == pytest.approx(best.fun, rel=5e-4)


@pytest.mark.parametrize("to_scores", [expit, lambda logits: 1e6 * logits + 1e8])
def test_auto_pairwise_loss_matches_greedy_search_on_auc(to_scores):
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.1).astype(int)
    pool = to_scores(2 * y - 3 + rng.normal(size=(6, 4000)) * np.array([1, 1, 1.5, 2, 4, 8])[:, None])
    convex, greedy = (
        ensembler.blend(pool, y, metric="roc_auc", search=search, holdout=0).search_score
        for search in ({"use": "auto", "stack": False}, "greedy_blend")
    )
    assert 1 - convex < 1.05 * (1 - greedy)


def test_auto_drops_candidates_that_add_nothing():
    pool, y = make_predictions("regression")
    copies = np.repeat(pool[:2], 10, axis=0) + np.random.default_rng(0).normal(0, 1e-3, (20, len(y)))
    assert len(ensembler.blend(copies, y, metric="rmse", holdout=0).weights) <= 4


@pytest.mark.parametrize("budget", [{}, {"members": 3}])
def test_auto_includes_required_member(budget):
    pool, y = make_predictions("regression")
    pool[0] = y + 2 * (pool[1:].mean(axis=0) - y) + 1
    result = ensembler.blend(pool, y, metric="rmse", require="0", budget=budget)
    assert result.weights["0"] > 0 and len(result.weights) <= budget.get("members", 6)


def test_bootstraps_are_balanced_over_rows_and_groups():
    problem, groups = make_problem("binary", "accuracy", *make_predictions("binary")), np.arange(120) // 4
    grouped = replace(problem, labels=replace(problem.labels, groups=groups))
    for variant in (problem, grouped):
        weights = np.array([bag.w for bag in variant.generate_bootstraps(10)])
        assert (weights.sum(axis=0) == 10).all() and (weights == 0).mean() > 0.3
    assert (weights == weights[:, groups * 4]).all()


class WorstCandidateStrategy(Strategy):
    name = "worst"

    def make_plan(self, problem):
        return Plan(self, fall_back=True)

    def search(self, problem):
        return Ensemble((("0", 1.0),), "it is the worst")


@pytest.mark.parametrize(("error_scale", "delivered", "members"), [(2, "mean_of_all", 6), (100, "best_single", 1)])
def test_worse_ensemble_falls_back_to_best_baseline(error_scale, delivered, members):
    pool, y = make_predictions("regression")
    pool[0] = y + error_scale * (pool[0] - y)
    result = ensembler.blend(pool, y, metric="rmse", search=WorstCandidateStrategy())
    assert (result.held_out.verdict, result.record.delivered, len(result.weights)) == ("worse", delivered, members)
    assert "delivered instead" in repr(result) and result.search_score < 1.2


@pytest.mark.parametrize(
    ("metric", "search", "members", "finished_count"),
    [
        ("spearman", {"use": "auto", "shortlist": 3}, None, 1),
        ("rmse", {"use": "bagged", "bags": 5}, 2, 1),
    ],
)
def test_interrupt_keeps_finished_searches(monkeypatch, metric, search, members, finished_count):
    create_state, call_indices = BlendBatchStep.create_initial_states, iter(range(100))

    def raise_interrupt(self):
        if next(call_indices) == finished_count:
            raise KeyboardInterrupt
        return create_state(self)

    monkeypatch.setattr(BlendBatchStep, "create_initial_states", raise_interrupt)
    try:
        result = ensembler.blend(
            *make_predictions("regression"), metric=metric, search=search, max_members=members, holdout=0
        )
    except KeyboardInterrupt:
        pytest.fail("the ensemble was lost")
    assert result.record.interrupted and sum(result.weights.values()) == pytest.approx(1)
