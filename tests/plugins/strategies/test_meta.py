import numpy as np
import pytest

import ensembler
from samples import BLEND_STRATEGY_NAMES, STRATEGIES, compute_expected_blend, make_predictions, make_problem

POOL, Y = make_predictions("regression", candidates=12)
EARLY_STOPPING_SEARCH = {"use": "greedy_blend", "min_gain": 0.08}


def run_blend(**search):
    return ensembler.blend(POOL, Y, metric="rmse", search=search, holdout=0)


def list_leaves(node, parent_weight=1.0):
    if node.name is not None:
        return [(node.name, parent_weight * node.weight)]
    return [leaf for part in node.parts for leaf in list_leaves(part, parent_weight * node.weight)]


def test_nested_starts_from_best_unused_candidate():
    ranked, used = [str(index) for index in np.argsort(((POOL - Y) ** 2).mean(axis=1))], set()
    parts = run_blend(use="nested", starts=3, combine="average", inner=EARLY_STOPPING_SEARCH).record.tree.parts
    for part in parts:
        assert part.parts[0].name == next(name for name in ranked if name not in used)
        used |= {member.name for member in part.parts}
    assert [part.weight for part in parts] == pytest.approx([1 / 3] * 3)


def test_nested_blend_outperforms_single_search():
    assert (
        run_blend(use="nested", inner=EARLY_STOPPING_SEARCH).search_score
        < run_blend(**EARLY_STOPPING_SEARCH).search_score
    )


def test_bagged_averages_searches_on_bootstrap_samples():
    samples = make_problem("regression", "rmse", POOL, Y).generate_bootstraps(3)
    expected = np.zeros(len(POOL))
    for _ in range(3):
        rows = np.repeat(np.arange(len(Y)), next(samples).w.astype(int))
        ensemble = STRATEGIES["greedy_blend"]().search(make_problem("regression", "rmse", POOL[:, rows], Y[rows]))
        expected[list(map(int, ensemble.weights))] += np.array(list(ensemble.weights.values())) / 3
    assert run_blend(use="bagged", bags=3).weights == pytest.approx(
        {str(index): weight for index, weight in enumerate(expected) if weight}
    )


@pytest.mark.parametrize("outer", [{"use": "nested", "starts": 2}, {"use": "bagged", "bags": 2}])
@pytest.mark.parametrize("inner", [name for name in BLEND_STRATEGY_NAMES if name != "stack"])
def test_meta_strategy_tree_matches_flat_weights(outer, inner):
    result = run_blend(**outer, inner=inner)
    flat = list_leaves(result.record.tree)
    assert result.weights == pytest.approx(
        {name: sum(weight for leaf, weight in flat if leaf == name) for name, _ in flat}
    )
    assert result.search_score == pytest.approx(
        np.sqrt(((compute_expected_blend(result.weights, POOL) - Y) ** 2).mean())
    )


def test_nested_accepts_more_starts_than_candidates():
    result = ensembler.blend(POOL[:2], Y, metric="rmse", search="nested", holdout=0)
    assert result.stop_reason == "all 2 multi-start runs finished, and their ensembles were blended"
