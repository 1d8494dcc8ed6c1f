import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import ensembler
from ensembler.errors import InputError, RecipeError
from ensembler.testing import check_component

ROW_COUNT = 900
FOLDS = np.arange(ROW_COUNT) % 3
SETTINGS = [
    ("regression", "rmse"),
    ("regression", "mae"),
    ("regression", "rmsle"),
    ("regression", "pearson"),
    ("multitarget", "rmse"),
    ("binary", "log_loss"),
    ("binary", "roc_auc"),
    ("binary", "f1"),
    ("multiclass", "log_loss"),
    ("multiclass", "accuracy"),
    ("multilabel", "log_loss"),
]


def make_shared_error_pool(task, seed=0, row_count=ROW_COUNT):
    """All candidates share an error in different amounts, which only a negative coefficient can cancel."""
    rng = np.random.default_rng(seed)
    shape = (row_count,) if task in ("regression", "binary") else (row_count, 3)
    signal, error = 2 * rng.normal(size=shape), 1.5 * rng.normal(size=shape)
    pool = np.array([signal + amount * error + rng.normal(0, 0.1, shape) for amount in (1, 1.3, 1.6, 2)])
    if task in ("regression", "multitarget"):
        return pool + 20, signal + 20 + rng.normal(0, 0.5, shape)
    if task == "multiclass":
        return softmax(pool, axis=2), (signal + rng.gumbel(size=shape)).argmax(axis=1)
    return expit(pool), (signal + rng.logistic(size=shape) > 0).astype(int)


def fit_stack(task="regression", metric="rmse", search="stack", **options):
    return ensembler.blend(*make_shared_error_pool(task), metric=metric, search=search, **{"holdout": 0, **options})


def score_new_rows(result, task, metric):
    pool, y = make_shared_error_pool(task, seed=1, row_count=3000)
    score = ensembler.blend([result.predict(pool)], y, metric=metric, search="greedy_blend", holdout=0).search_score
    return result.record.sign * score


@pytest.mark.parametrize(("task", "metric"), SETTINGS)
def test_auto_stacks_and_beats_weighted_mean_on_new_rows(task, metric):
    stacked, mean = (fit_stack(task, metric, {"use": "auto", "stack": flag}) for flag in (True, False))
    assert stacked.record.finish.stacker and not mean.record.finish.stacker
    assert score_new_rows(stacked, task, metric) > score_new_rows(mean, task, metric) + 0.02


@pytest.mark.parametrize("search", ["auto", "stack", {"use": "stack", "inner": "greedy_blend"}])
@pytest.mark.parametrize(("task", "metric"), [SETTINGS[index] for index in (0, 1, 6, 8)])
def test_stack_held_out_predictions_ignore_own_fold_labels(search, task, metric):
    pool, y = make_shared_error_pool(task)
    changed = y.copy()
    changed[:150:3] = np.roll(y[:150:3], 1)  # Part of fold 0, so that no baseline replaces the ensemble.
    before, after = (
        ensembler.blend(pool, labels, metric=metric, search=search, folds=FOLDS, confirm_alignment=True)
        for labels in (y, changed)
    )
    assert before.held_out.stacking_gain > 0
    np.testing.assert_array_equal(before.held_out_predictions[FOLDS == 0], after.held_out_predictions[FOLDS == 0])


def test_stack_zero_weight_equals_dropped_row():
    (pool, y), is_kept = make_shared_error_pool("multiclass"), FOLDS > 0
    weighted = ensembler.blend(pool, y, metric="log_loss", sample_weight=is_kept * 1.0, holdout=0)
    dropped = ensembler.blend(pool[:, is_kept], y[is_kept], metric="log_loss", holdout=0)
    np.testing.assert_allclose(weighted.predict(pool), dropped.predict(pool), atol=1e-6)


def test_stack_gain_splits_into_combining_and_stacking():
    stacked, mean = (fit_stack(search={"use": "auto", "stack": flag}, holdout=3).held_out for flag in (True, False))
    assert stacked.gain - stacked.stacking_gain == pytest.approx(mean.gain) and mean.stacking_gain is None


def test_auto_rarely_stacks_optimal_blend():
    def has_stacker(seed):
        rng = np.random.default_rng(seed)
        signal = rng.normal(size=ROW_COUNT)
        pool = signal + rng.normal(0, 0.3, (5, ROW_COUNT))
        y = pool.mean(axis=0) + rng.normal(size=ROW_COUNT)
        return bool(ensembler.blend(pool, y, metric="rmse", holdout=0).record.finish.stacker)

    assert sum(map(has_stacker, range(20))) <= 4


def test_stack_does_not_learn_group_effects():
    """Within a group the rows repeat, so row-wise inner folds would reward memorizing them."""
    rng, groups = np.random.default_rng(0), np.arange(ROW_COUNT) // 30
    y = rng.normal(size=30)[groups]
    pool = y + rng.normal(size=(8, 30))[:, groups]
    by_row, by_group = (
        ensembler.blend(pool, y, metric="rmse", holdout=0, **options).record.finish.stacker
        for options in ({}, {"groups": groups})
    )
    assert by_row.penalty < 100 and (by_group is None or by_group.penalty >= 100)


def test_stack_drops_useless_candidates():
    pool, y = make_shared_error_pool("regression")
    useless = pool[3] + np.random.default_rng(2).normal(0, 3, (10, ROW_COUNT))
    result = ensembler.blend(np.concatenate([pool, useless]), y, metric="rmse", holdout=0)
    assert result.record.finish.stacker and {"0", "3"} <= set(result.weights) and len(result.weights) <= 6


def test_stack_obeys_budget():
    result = fit_stack(max_members=2)
    assert (
        result.record.finish.stacker and len(result.weights) == 2 and sum(result.weights.values()) == pytest.approx(1)
    )


def test_stack_applies_once_inside_bagged():
    result = fit_stack(search={"use": "bagged", "bags": 2, "inner": {"use": "stack", "inner": "greedy_blend"}})
    assert result.record.finish.stacker and len(result.record.tree.parts) == 2


@pytest.mark.parametrize(("metric", "space"), [("roc_auc", "rank"), ("log_loss", "logit")])
def test_stack_in_other_space_gains_on_new_rows(metric, space):
    stacked, mean = (fit_stack("binary", metric, search, space=space) for search in ("stack", "greedy_blend"))
    assert score_new_rows(stacked, "binary", metric) > score_new_rows(mean, "binary", metric) + 0.02


def test_stack_is_invariant_to_target_units():
    pool, y = make_shared_error_pool("regression")
    expected = ensembler.blend(pool, y, metric="rmse", holdout=0).predict(pool)
    actual = ensembler.blend(1e9 + 1e3 * pool, 1e9 + 1e3 * y, metric="rmse", holdout=0).predict(1e9 + 1e3 * pool)
    np.testing.assert_allclose((actual - 1e9) / 1e3, expected, atol=1e-3)


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_stack_predicts_rows_independently(task):
    result, (pool, _) = fit_stack(task, "rmse" if task == "regression" else "log_loss"), make_shared_error_pool(task, 1)
    np.testing.assert_allclose(result.predict(pool[:, 5:6]), result.predict(pool)[5:6], rtol=1e-12)


def test_stack_correction_is_bounded_outside_searched_range():
    result, (pool, _) = fit_stack(), make_shared_error_pool("regression", 1)
    pool[3] = 1e12
    blend = sum(weight * pool[int(name)] for name, weight in result.weights.items())
    assert result.weights["3"] == 0 and abs(result.predict(pool) - blend).max() < 20


def test_stack_saved_coefficients_follow_documented_formula():
    fit_stack("multiclass", "log_loss", out="run")
    saved, (pool, _) = json.loads(Path("run/result.json").read_text()), make_shared_error_pool("multiclass", 1)
    stacker = saved["finish"]["stacker"]
    scaling, hidden_weights = stacker["inputs"], np.array(stacker["hidden_weights"])

    def link(p, smoothing):
        return np.log(p + smoothing) - np.log(p + smoothing).mean(axis=1, keepdims=True)

    blend = sum(member["weight"] * pool[int(member["name"])] for member in saved["members"])
    level = (link(blend, 0.003) - scaling["centers"]) / scaling["scales"]
    differences = [
        (link(pool[int(name)], 0.003) - link(blend, 0.003)) / scaling["spreads"] for name in scaling["names"]
    ]
    inputs = np.stack([level, *differences], axis=2).clip(scaling["lower_bounds"], scaling["upper_bounds"])
    linear = np.concatenate([np.ones((ROW_COUNT, 3, 1)), inputs], axis=2)
    cross_terms = np.repeat(inputs[:, None, :, 0], 3, axis=1)
    features = np.concatenate([linear, cross_terms, abs(linear[..., : hidden_weights.shape[1]] @ hidden_weights.T)], 2)
    deviations = np.array(stacker["deviations"])
    corrections = features @ stacker["coefficients"] + (features[..., : deviations.shape[1]] * deviations).sum(axis=2)
    outputs = stacker["slope"] * link(blend, 1e-6) + stacker["biases"] + corrections * stacker["output_scales"]
    np.testing.assert_allclose(ensembler.load("run").predict(pool), softmax(outputs, axis=1), rtol=1e-9)


@pytest.mark.parametrize(
    "model", ["linear", {"use": "sklearn", "estimator": HistGradientBoostingRegressor(max_iter=30)}]
)
def test_stack_head_gains_and_survives_saving(model):
    result, (pool, _) = (
        fit_stack(search={"use": "stack", "model": model}, out="run"),
        make_shared_error_pool("regression"),
    )
    assert score_new_rows(result, "regression", "rmse") > score_new_rows(
        fit_stack(search="caruana"), "regression", "rmse"
    )
    for restored in (ensembler.load("run", trust=True), pickle.loads(pickle.dumps(result))):
        np.testing.assert_array_equal(restored.predict(pool), result.predict(pool))


def test_stack_pickled_head_needs_trust():
    fit_stack(search={"use": "stack", "model": {"use": "sklearn", "estimator": "Ridge"}}, out="run")
    with pytest.raises(InputError, match="--trust"):
        ensembler.load("run")


def test_stack_embeddings_are_rejected():
    pool, y = make_shared_error_pool("multiclass")
    with pytest.raises(RecipeError, match="stack applies to predictions"):
        ensembler.concat(list(pool), y, metric="accuracy", search="stack")


class RidgeStacker(ensembler.Strategy):
    """Ridge regression on the candidates."""

    name = "ridge"

    def search(self, problem):
        rows, labels = problem.w > 0, problem.labels
        y = np.eye(len(labels.classes))[labels.y] if labels.task == "multiclass" else labels.y
        x = np.stack([y_pred[rows].ravel() for y_pred in problem.pool.values], axis=1)
        model = Ridge().fit(x, y[rows].ravel(), problem.w[rows].repeat(y[0].size))
        parts = tuple(zip(problem.pool.names, model.coef_.tolist(), strict=True))
        return ensembler.Ensemble(parts, "ridge regression has a closed form", intercept=model.intercept_)


def test_signed_strategy_satisfies_contract():
    check_component(RidgeStacker)


def test_signed_strategy_predicts_like_scikit_learn_after_load():
    pool, y = make_shared_error_pool("regression")
    ensembler.blend(pool, y, metric="rmse", search=RidgeStacker(), out="run")
    result = ensembler.load("run")
    np.testing.assert_allclose(result.predict(pool), Ridge().fit(pool.T, y).predict(pool.T))
    assert sum(result.weights.values()) == pytest.approx(1)


@pytest.mark.parametrize("search", [RidgeStacker(), {"use": "greedy_blend", "negative": True}])
def test_signed_weights_give_probabilities(search):
    result = fit_stack("multiclass", "brier", search)
    y_pred = result.predict(make_shared_error_pool("multiclass", 1)[0])
    assert min(result.record.finish.linear.coefficients.values()) < 0 < y_pred.min()
    np.testing.assert_allclose(y_pred.sum(axis=1), 1)


def test_log_space_blends_logarithms():
    pool, y = (np.exp(values / 4) for values in make_shared_error_pool("regression"))
    result = ensembler.blend(pool, y, metric="rmsle", search={"use": "fixed"}, space="log", holdout=0)
    np.testing.assert_allclose(result.predict(pool), np.expm1(np.log1p(pool).mean(axis=0)))


def test_log_space_search_matches_rmse_of_logarithms():
    rng = np.random.default_rng(0)
    logarithms = rng.normal(6, 1, 300)
    pool = logarithms + rng.normal(0, 0.5, (4, 300))
    options = {"search": {"use": "greedy_blend", "min_gain": 0.003}, "holdout": 0}
    actual = ensembler.blend(np.expm1(pool), np.expm1(logarithms), metric="rmsle", space="log", **options)
    assert actual.weights == pytest.approx(ensembler.blend(pool, logarithms, metric="rmse", **options).weights)


def test_log_space_negative_label_is_rejected():
    pool, y = make_shared_error_pool("regression")
    with pytest.raises(RecipeError, match="space: log needs labels of at least 0"):
        ensembler.blend(pool - 20, y - 20, metric="rmse", space="log")


@pytest.mark.parametrize(("task", "metric"), [SETTINGS[index] for index in (0, 5, 8)])
def test_stacker_does_not_depend_on_link_cache(task, metric, monkeypatch):
    cached = fit_stack(task, metric)
    monkeypatch.setattr("ensembler.search.stacking.MIN_CACHED_ROW_FRACTION", 2)
    assert cached.record.finish.stacker
    np.testing.assert_allclose(fit_stack(task, metric).oof, cached.oof, atol=1e-5)
