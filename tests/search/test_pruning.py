from dataclasses import replace

import numpy as np
import pytest

import ensembler
from ensembler.errors import RecipeError
from ensembler.search.budget import Budget
from ensembler.search.pruning import can_prune_to, make_pruning_test
from samples import make_embeddings, make_predictions, make_problem

POOL, Y = make_predictions("regression")
LARGE_TOLERANCE = 1e6
TOLERANCE = 3
"""It prunes some members of `POOL`, whose candidates are equally good, but not all."""


def run_blend(y=Y, holdout=0, **options):
    return ensembler.blend(POOL, y, metric="rmse", holdout=holdout, **options)


@pytest.mark.parametrize("seed", range(3))
def test_pruning_test_matches_paired_standard_error(seed):
    pool, y = make_predictions("regression", seed)
    full, single = pool.mean(axis=0), pool[0]
    differences = (single - y) ** 2 - (full - y) ** 2
    z_score = differences.mean() / (differences.std(ddof=1) / np.sqrt(len(y)))
    problem = make_problem("regression", "mse", pool, y)
    tests = [make_pruning_test(replace(problem, budget=Budget(prune=z_score * factor)), full) for factor in (0.8, 1.25)]
    assert [is_within_tolerance(single) for is_within_tolerance in tests] == [False, True]


@pytest.mark.parametrize("search", ["auto", "greedy_blend", "stack"])
def test_prune_with_large_tolerance_equals_best_single(search):
    pruned, single = run_blend(holdout=3, search=search, prune=LARGE_TOLERANCE), run_blend(holdout=3, max_members=1)
    assert pruned.weights == single.weights
    np.testing.assert_allclose(pruned.held_out_predictions, single.held_out_predictions)


def test_prune_drops_members_with_small_gain():
    pruned, full = run_blend(prune=TOLERANCE), run_blend()
    assert 1 < len(pruned.weights) < len(full.weights) and "pruned" in pruned.stop_reason
    assert pruned.search_score == pytest.approx(np.sqrt(np.mean((pruned.predict(POOL) - Y) ** 2)))


def test_prune_records_unpruned_point():
    point, full = run_blend(holdout=3, prune=TOLERANCE).curve[-1], run_blend(holdout=3)
    assert (point.model, point.members) == ("unpruned", len(full.weights))
    assert (point.score, point.held_out) == pytest.approx((full.search_score, full.held_out.ensemble))


def test_prune_ignores_labels_of_held_out_fold():
    folds = np.arange(len(Y)) % 3
    results = [run_blend(y, 3, prune=TOLERANCE, folds=folds) for y in (Y, np.where(folds == 0, POOL[5], Y))]
    np.testing.assert_allclose(*(result.held_out_predictions[folds == 0] for result in results))


def test_prune_keeps_required_member():
    assert "5" in run_blend(prune=LARGE_TOLERANCE, require="5").weights


def test_can_prune_to_needs_every_row_predicted():
    problem, is_even = make_problem("regression", "mse", POOL[:2], Y), np.arange(len(Y)) % 2 == 0
    problem = replace(problem, pool=replace(problem.pool, coverage=[is_even, ~is_even]))
    assert not can_prune_to(problem, ["00"]) and can_prune_to(problem, ["00", "01"])


def test_prune_with_fixed_weights_is_refused():
    with pytest.raises(RecipeError, match=r"budget\.prune"):
        run_blend(prune=1, fixed_weights={"0": 0.5, "1": 0.5})


def test_pruned_concat_predicts_like_its_members_alone():
    pool, y = make_embeddings("multiclass")
    pruned = ensembler.concat(pool, y, metric="log_loss", holdout=0, prune=LARGE_TOLERANCE)
    (name,) = pruned.weights
    single = ensembler.concat({name: pool[name]}, y, metric="log_loss", holdout=0)
    assert [step.name for step in pruned.steps] == [name] and pruned.curve[-1].members > 1
    np.testing.assert_allclose(pruned.predict(pool), single.predict(pool), atol=1e-5)
