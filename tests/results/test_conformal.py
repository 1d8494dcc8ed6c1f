import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensembler
from ensembler.cli import main
from ensembler.errors import EnsemblerError
from samples import make_predictions, write_competition_files

METRIC_BY_TASK = {"regression": "rmse", "multitarget": "rmse", "binary": "roc_auc"}


def run_blend(pool, y, task, **options):
    options = {"metric": METRIC_BY_TASK.get(task, "log_loss"), "search": "fixed", "holdout": 2, **options}
    return ensembler.blend(pool, y, **options)


def find_covered_rows(result, pool, y, coverage):
    if not result.record.layout.is_classification:
        lower, upper = result.predict_intervals(pool, coverage)
        return (lower <= y) & (y <= upper)
    is_in_set = result.predict_sets(pool, coverage)
    return is_in_set[np.arange(len(y)), y] if y.ndim == 1 else (is_in_set | (y == 0)).all(axis=1)


@pytest.mark.parametrize("coverage", [0.7, 0.9])
@pytest.mark.parametrize("task", ["regression", "multitarget", "binary", "multiclass", "multilabel"])
def test_conformal_prediction_covers_unseen_rows(task, coverage):
    pool, y = make_predictions(task, rows=8000)
    result = run_blend(pool[:, :4000], y[:4000], task)
    actual = find_covered_rows(result, pool[:, 4000:], y[4000:], coverage).mean(axis=0)
    np.testing.assert_allclose(actual, coverage, atol=0.03)


@pytest.mark.parametrize("row_count", [9, 19, 50, 120])
def test_interval_radius_is_conformal_order_statistic(row_count):
    pool, y = make_predictions("regression")
    result = run_blend(pool[:, :row_count], y[:row_count], "regression")
    expected = np.sort(np.abs(y[:row_count] - result.held_out_predictions))[math.ceil(9 * (row_count + 1) / 10) - 1]
    np.testing.assert_allclose(result.predict_intervals(pool)[1] - result.predict(pool), expected)


def test_interval_ignores_rows_with_zero_weight():
    pool, y = make_predictions("regression")
    weighted = run_blend(pool, y, "regression", sample_weight=np.arange(120) < 60)
    expected = run_blend(pool[:, :60], y[:60], "regression").predict_intervals(pool)
    np.testing.assert_allclose(weighted.predict_intervals(pool), expected)


def test_interval_coverage_follows_sample_weights():
    rng, y = np.random.default_rng(0), np.linspace(0, 100, 4000)
    y_pred, sample_weight = y + rng.normal(size=4000) * np.tile([1, 5], 2000), np.tile([9.0, 1.0], 2000)
    result = run_blend([y_pred], y, "regression", sample_weight=sample_weight)
    actual = np.average(find_covered_rows(result, [y_pred], y, 0.9), weights=sample_weight)
    assert actual == pytest.approx(0.9, abs=0.005)


def test_sets_of_loaded_and_unpickled_results_are_equal():
    pool, y = make_predictions("multiclass")
    result = run_blend(pool, y, "multiclass", out="run")
    for restored in (ensembler.load("run"), pickle.loads(pickle.dumps(result))):
        np.testing.assert_array_equal(restored.predict_sets(pool), result.predict_sets(pool))


def test_interval_of_format_1_run_uses_its_held_out_file():
    directory = Path(__file__).parents[1] / "fixtures/format_1"
    table = pd.read_csv(directory / "runs/blend_plain/held_out.csv")
    lower, upper = ensembler.load(directory / "runs/blend_plain").predict_intervals(directory / "inputs/ordinal/test")
    np.testing.assert_allclose((upper - lower) / 2, np.sort(abs(table.label - table.pred))[math.ceil(0.9 * 91) - 1])


@pytest.mark.parametrize(
    ("method", "coverage", "holdout", "cause"),
    [
        ("predict_intervals", 90, 2, "between 0 and 1"),
        ("predict_intervals", 0.999, 2, "at least 999 held-out rows"),
        ("predict_intervals", 0.9, 0, "no held-out predictions"),
        ("predict_sets", 0.9, 2, "Use predict_intervals"),
    ],
)
def test_conformal_prediction_refuses_invalid_request(method, coverage, holdout, cause):
    pool, y = make_predictions("regression")
    with pytest.raises(EnsemblerError, match=cause):
        getattr(run_blend(pool, y, "regression", holdout=holdout), method)(pool, coverage)


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_predict_command_appends_conformal_columns(task):
    pool = write_competition_files(task=task)
    result = run_blend("runs/*/oof.csv", "train.csv", task, out="run", scale=10)
    assert main(["predict", "run", "runs/*/submission.csv", "--out", "new.csv", "--coverage", "0.8"]) == 0
    is_regression = task == "regression"
    expected = 10 * np.c_[*result.predict_intervals(pool, 0.8)] if is_regression else result.predict_sets(pool, 0.8)
    np.testing.assert_allclose(pd.read_csv("new.csv").filter(regex="lower|upper|in_set_"), expected, atol=1e-4)
