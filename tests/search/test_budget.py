import numpy as np
import pytest

import ensembler
from samples import BLEND_STRATEGY_NAMES, compute_expected_blend, make_predictions

POOL, Y = make_predictions("regression")
COSTS = {str(index): float(index + 1) for index in range(len(POOL))}


def run_blend(search="greedy_blend", holdout=0, **options):
    return ensembler.blend(POOL, Y, metric="rmse", search=search, holdout=holdout, **options)


def compute_rmse(weights):
    return np.sqrt(((compute_expected_blend(weights, POOL) - Y) ** 2).mean())


def compute_prediction_rmse(result):
    return np.sqrt(((result.predict(POOL) - Y) ** 2).mean())


def make_interrupt_callback(condition):
    def on_progress(progress):
        if condition(progress):
            raise KeyboardInterrupt

    return on_progress


@pytest.mark.parametrize("search", BLEND_STRATEGY_NAMES)
def test_budget_limits_members_and_cost(search):
    size_limited = run_blend(search, max_members=2)
    assert len(size_limited.weights) == 2 and size_limited.search_score == pytest.approx(
        compute_prediction_rmse(size_limited)
    )
    cost_limited = run_blend(search, budget={"cost": 6, "costs": COSTS})
    assert 1 < sum(COSTS[name] for name in cost_limited.weights) == cost_limited.curve[-1].cost <= 6


def test_curve_has_in_sample_and_held_out_scores():
    result = run_blend(holdout=3)
    assert [point.members for point in result.curve] == list(range(1, len(result.weights) + 1))
    assert result.curve[0].score == result.steps[0].score and result.curve[-1].score == result.search_score
    assert result.curve[0].held_out == pytest.approx(result.held_out.best_single)


@pytest.mark.parametrize("search", BLEND_STRATEGY_NAMES)
def test_time_limit_returns_partial_ensemble(search):
    result = run_blend(search, time_limit=1e-9)
    assert "time limit" in result.stop_reason and result.search_score == pytest.approx(compute_rmse(result.weights))


@pytest.mark.parametrize("search", BLEND_STRATEGY_NAMES)
def test_interrupt_during_search_saves_partial_ensemble(search):
    run_blend(search, holdout=3, out="run", progress=make_interrupt_callback(lambda progress: progress.steps == 3))
    saved = ensembler.load("run")
    assert saved.record.interrupted and "interrupted" in saved.stop_reason and saved.held_out is None
    assert len(saved.weights) > 1 and saved.search_score == pytest.approx(compute_rmse(saved.weights))


def test_interrupt_during_cross_validation_keeps_ensemble():
    result = run_blend(holdout=3, progress=make_interrupt_callback(lambda progress: progress.done == 2))
    assert result.weights == run_blend().weights and "was interrupted" in repr(result)


def test_budget_missing_cost_is_rejected():
    with pytest.raises(ensembler.EnsemblerError, match="no cost for '1'"):
        run_blend(budget={"costs": {"0": 1}})


def test_budget_reweights_remaining_members():
    result = run_blend("nested", max_members=2)
    first, second = result.weights
    assert (
        result.search_score
        <= min(compute_rmse({first: weight, second: 1 - weight}) for weight in np.arange(101) / 100) * 1.0002
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"require": "9"}, "'9', which is not a candidate"),
        ({"require": ["0", "1", "1"], "max_members": 1}, "has 2 candidates"),
        ({"require": [4, 5], "budget": {"cost": 6, "costs": COSTS}}, "cost 11, but budget.cost is 6"),
    ],
)
def test_budget_unsatisfiable_requirement_is_rejected(options, cause):
    with pytest.raises(ensembler.EnsemblerError, match=cause):
        run_blend(**options)
