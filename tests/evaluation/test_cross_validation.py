import numpy as np
import pytest

import ensembler
from samples import BLEND_STRATEGY_NAMES, make_predictions

FOLDS = np.arange(120) % 3
SETTINGS = [
    ("multiclass", "accuracy", {"thresholds": True}),
    ("multiclass", "log_loss", {"calibrate": True, "space": "logit"}),
    ("binary", "f1", {"thresholds": True}),
    ("binary", "roc_auc", {"space": "rank"}),
    ("regression", "quadratic_kappa", {"thresholds": True, "task": "regression"}),
    ("regression", "rmse", {"max_members": 2}),
]
FAST_OPTIONS = {
    "bagged": {"bags": 3},
    "nested": {"starts": 2},
    "caruana": {"rounds": 6},
    "auto": {"bags": 3, "shortlist": 4},
}


@pytest.mark.parametrize("search", BLEND_STRATEGY_NAMES)
@pytest.mark.parametrize(("task", "metric", "options"), SETTINGS)
def test_held_out_predictions_ignore_own_fold_labels(search, task, metric, options):
    pool, y = make_predictions(task)
    changed, search = y.copy(), {"use": search, **FAST_OPTIONS.get(search, {})}
    changed[FOLDS == 0] = y[FOLDS == 0][::-1] + (task == "regression")
    before, after = (
        ensembler.blend(pool, labels, metric=metric, search=search, folds=FOLDS, **options).held_out_predictions
        for labels in (y, changed)
    )
    np.testing.assert_array_equal(before[FOLDS == 0], after[FOLDS == 0])
    assert not np.array_equal(before, after)


def test_held_out_scores_match_manual_cross_validation():
    pool, y = make_predictions("regression")
    ensemble, single = np.empty((2, len(y)))
    for is_held_out in (np.equal(FOLDS, fold) for fold in range(3)):
        fold_result = ensembler.blend(
            pool[:, ~is_held_out], y[~is_held_out], metric="rmse", search="greedy_blend", holdout=0
        )
        ensemble[is_held_out], single[is_held_out] = (
            fold_result.predict(pool[:, is_held_out]),
            pool[int(fold_result.steps[0].name), is_held_out],
        )
    held_out = ensembler.blend(pool, y, metric="rmse", search="greedy_blend", folds=FOLDS).held_out
    expected = [np.sqrt(((y_pred - y) ** 2).mean()) for y_pred in (ensemble, single, pool.mean(axis=0))]
    assert [held_out.ensemble, held_out.best_single, held_out.mean_of_all] == pytest.approx(expected)
    assert held_out.gain == pytest.approx(expected[1] - expected[0])
    assert 0 < held_out.gain_interval[0] < held_out.gain < held_out.gain_interval[1] and held_out.verdict == "gain"


@pytest.mark.parametrize("search", ["greedy_blend", "auto"])
def test_held_out_random_candidates_show_no_gain(search):
    rng = np.random.default_rng(0)
    result = ensembler.blend(rng.random((1000, 200)), rng.integers(2, size=200), metric="accuracy", search=search)
    assert result.search_score > 0.6
    assert abs(result.held_out.ensemble - 0.5) < 0.1 and result.held_out.verdict != "gain"


def test_sample_weights_equal_repeated_rows():
    (pool, y), sample_weight = make_predictions("multiclass"), np.random.default_rng(0).integers(0, 4, 120)
    rows, options = np.repeat(np.arange(120), sample_weight), {"metric": "log_loss", "search": "greedy_blend"}
    weighted = ensembler.blend(pool, y, sample_weight=sample_weight, folds=FOLDS, **options)
    repeated = ensembler.blend(pool[:, rows], y[rows], folds=FOLDS[rows], **options)
    assert weighted.weights == pytest.approx(repeated.weights)
    assert weighted.held_out.ensemble == pytest.approx(repeated.held_out.ensemble)


def test_leakage_suspect_is_kept_and_reported():
    pool, y = make_predictions("regression")
    pool[3] = y + (pool[3] - y) / 20
    result = ensembler.blend(pool, y, metric="rmse")
    assert result.weights["3"] > 0.9 and "'3' is far ahead" in repr(result)


def test_metric_undefined_on_fold_is_rejected_before_search():
    (pool, _), steps = make_predictions("binary"), []
    with pytest.raises(ensembler.EnsemblerError, match="roc_auc is undefined .* fold .*class '1' has 3 rows"):
        ensembler.blend(pool, (np.arange(120) < 3).astype(int), metric="roc_auc", progress=steps.append)
    assert not steps


@pytest.mark.parametrize(("task", "metric"), [("multiclass", "rmse"), ("binary", "top_k_accuracy")])
def test_metric_incompatible_with_task_is_rejected(task, metric):
    with pytest.raises(ensembler.EnsemblerError, match=metric):
        ensembler.blend(*make_predictions(task), metric=metric)


def test_gain_interval_covers_true_gain_with_uncertain_best_single():
    covered = []
    for seed in range(60):
        pool, y = make_predictions("regression", seed, rows=20_120)
        result = ensembler.blend(pool[:, :120], y[:120], metric="mse", search="greedy_blend")
        single, ensemble = pool[int(result.steps[0].name), 120:], result.predict(pool[:, 120:])
        low, high = result.held_out.gain_interval
        covered.append(low < ((single - y[120:]) ** 2).mean() - ((ensemble - y[120:]) ** 2).mean() < high)
    assert np.mean(covered) >= 0.9
