import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import ensembler
from ensembler.cli import main
from ensembler.results import candidate_table
from samples import compute_expected_blend, make_embeddings, make_predictions, write_competition_files

POOL, Y = make_predictions("regression")
FOLDS, WEIGHTS = np.arange(120) % 3, np.random.default_rng(0).uniform(0.1, 3, 120)


def run_blend(pool=POOL, y=Y, **options):
    return ensembler.blend(pool, y, **{"metric": "rmse", "search": "greedy_blend", "folds": FOLDS, **options})


def get_table(result):
    return pd.DataFrame(result.candidates).set_index("name").sort_index()


def predict_folds(result, predict_fold):
    folds = [predict_fold(fold.members, index != FOLDS) for index, fold in enumerate(result.held_out.folds)]
    return np.array(folds)[FOLDS, np.arange(120)]


def test_candidate_scores_and_correlations_match_references():
    result = run_blend(sample_weight=WEIGHTS)
    covariance = np.cov([result.oof, *POOL], aweights=WEIGHTS)
    scores = [root_mean_squared_error(Y, y_pred, sample_weight=WEIGHTS) for y_pred in POOL]
    correlations = (covariance[0] / np.sqrt(covariance[0, 0] * covariance.diagonal()))[1:]
    np.testing.assert_allclose(get_table(result)[["score", "correlation"]], np.c_[scores, correlations], rtol=1e-6)


def test_best_candidate_is_first_and_named():
    pool, y = make_predictions("binary")
    result = run_blend(pool, y, metric="roc_auc", space="rank")
    expected = str(np.argmax([roc_auc_score(y, y_pred) for y_pred in pool]))
    assert result.candidates[0].name == result.record.best_candidate == expected and repr(expected) in repr(result)


def test_fold_counts_match_held_out_members():
    result = run_blend(max_members=3)
    expected = [sum(name in fold.members for fold in result.held_out.folds) for name in "012345"]
    assert get_table(result).fold_count.tolist() == expected


def test_addition_gain_uses_least_squares_weight_of_training_rows():
    result = run_blend(max_members=2, sample_weight=WEIGHTS)
    for name in set("012345") - set(result.weights):

        def predict_fold(members, is_training, candidate=POOL[int(name)]):
            blend = compute_expected_blend(members, POOL)
            direction, weights = candidate - blend, WEIGHTS * is_training
            weight = (weights * direction) @ (Y - blend) / (weights @ direction**2)
            return blend + weight.clip(0, 1).round(2) * direction

        score = root_mean_squared_error(Y, predict_folds(result, predict_fold), sample_weight=WEIGHTS)
        assert get_table(result).gain_if_added[name] == pytest.approx(result.held_out.ensemble - score, abs=1e-6)


@pytest.mark.parametrize("space", ["plain", "logit"])
def test_removal_gain_rescales_other_members_in_each_fold(space):
    pool, y = make_predictions("multiclass")
    result = run_blend(pool, y, metric="log_loss", space=space, search="fixed")
    for index in range(len(pool)):
        others = np.delete(pool, index, axis=0)
        y_pred = others.mean(axis=0) if space == "plain" else softmax(np.log(others).mean(axis=0), axis=1)
        expected = result.held_out.ensemble - log_loss(y, y_pred)
        assert get_table(result).gain_if_removed.iloc[index] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("metric", "scale"), [("roc_auc", 50), ("log_loss", None)])
def test_addition_gain_separates_useful_from_useless_candidate(metric, scale):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1200)
    margins = rng.normal(size=(3, 1200)) + np.outer([1, 1, 0], y - 0.5)
    pool = scale * margins if scale else 1 / (1 + np.exp(-margins))
    result = ensembler.blend(pool, y, metric=metric, fixed_weights={"0": 1}, confirm_alignment=True)
    useful, useless = get_table(result).gain_if_added[1:]
    assert useful > 0.02 > 0.005 > useless


def test_removal_gain_of_stacked_model_approximates_refit():
    first, second, noise, *errors = np.random.default_rng(0).normal(size=(5, 900))
    pool, y = {"a": first, "b": second + errors[0] / 2, "c": second + errors[1] / 2}, first + second + noise / 2
    result = ensembler.blend(pool, y, metric="rmse", holdout=2)
    for name in result.weights:
        refit = ensembler.blend(pool, y, metric="rmse", holdout=2, exclude=name)
        expected = result.held_out.ensemble - refit.held_out.ensemble
        assert get_table(result).gain_if_removed[name] == pytest.approx(expected, abs=0.03)


def test_removal_gain_applies_calibration_to_probabilities():
    pool, y = make_predictions("binary", rows=600)
    pool = np.repeat(pool[:1] / 4, 2, axis=0) + np.array([[0], [1e-4]])
    result = ensembler.blend(pool, y, metric="log_loss", search="fixed", calibrate=True, holdout=2)
    assert get_table(result).gain_if_removed.abs().between(1e-9, 1e-3).all()


def test_candidate_table_ignores_later_changes_to_arrays():
    pool = POOL.copy()
    result = run_blend(pool)
    pool[:] = 0
    assert result.candidates == run_blend().candidates


@pytest.mark.parametrize("max_copied_values", [0, candidate_table.MAX_COPIED_VALUES])
def test_result_does_not_keep_pool_alive(max_copied_values, monkeypatch):
    monkeypatch.setattr(candidate_table, "MAX_COPIED_VALUES", max_copied_values)
    reference = weakref.ref(pool := POOL.copy())
    result = run_blend(pool, out="run")
    del pool
    gc.collect()
    assert reference() is None and result.candidates


def test_large_pool_is_analyzed_only_if_saved(monkeypatch):
    expected = get_table(run_blend())
    monkeypatch.setattr(candidate_table, "MAX_COPIED_VALUES", 0)
    pd.testing.assert_frame_equal(get_table(run_blend(out="run")), expected, rtol=1e-4)
    assert get_table(run_blend()).correlation.isna().all()


def test_candidates_of_embeddings_have_scores_without_gains():
    table = get_table(ensembler.concat(*make_embeddings("regression"), metric="rmse", holdout=2))
    assert table[["score", "correlation"]].notna().all(axis=None) and table.filter(like="gain").isna().all(axis=None)


def test_candidates_file_escapes_formulas():
    result = run_blend({"=1+1": POOL[0], "b": POOL[1]}, out="run")
    expected = pd.DataFrame(result.candidates).replace({"name": {"=1+1": "'=1+1"}})
    pd.testing.assert_frame_equal(pd.read_csv("run/candidates.csv").dropna(axis=1), expected.dropna(axis=1))


def test_printed_table_is_bounded_and_has_every_member():
    result = run_blend(*make_predictions("regression", candidates=60), max_members=5)
    names = [row[0] for row in candidate_table.build_candidates_table(result.record, result.candidates, 10).rows]
    assert len(names) == 10 and {*result.weights, result.record.best_candidate} <= set(names)


def test_blend_command_prints_candidates(capsys):
    names = write_competition_files(task="regression")
    main(["blend", "runs/*/oof.csv", "--labels", "train.csv", "--metric", "rmse", "--max-members", "1", "--out", "out"])
    output = capsys.readouterr().out
    assert "gain if added" in output and all(f"\n  {name} " in output for name in names)
