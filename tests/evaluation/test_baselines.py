import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import ensembler
from ensembler import Ensemble
from ensembler.evaluation.constant_baseline import fit_constant
from ensembler.search.strategy import Plan, Strategy
from samples import make_embeddings, make_predictions, make_problem

FOLDS = np.arange(120) % 3


class FirstCandidate(Strategy):
    name = "first_candidate"

    def make_plan(self, problem):
        return Plan(self, fall_back=True)

    def search(self, problem):
        return Ensemble(((problem.pool.names[0], 1.0),), "the first candidate is fixed")


def make_rare_class(row_count=1500):
    """Return the true logits and the labels."""
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=row_count) - 3
    return logits, (rng.random(row_count) < expit(logits)).astype(int)


@pytest.mark.parametrize(("metric", "scale"), [("f1", 1), ("log_loss", 3)])
def test_held_out_pool_of_one_gains_only_from_post_processing(metric, scale):
    logits, y = make_rare_class()
    held_out = ensembler.blend([expit(scale * logits)], y, metric=metric, holdout=2).held_out
    assert (held_out.verdict, held_out.gain) == ("no clear gain", 0)
    assert held_out.mean_of_all == pytest.approx(held_out.ensemble)
    assert held_out.post_processing_gain > 0.03


@pytest.mark.parametrize(("metric", "scale", "offset"), [("f1", 1, -3), ("log_loss", 3, 0)])
def test_held_out_best_single_is_chosen_after_post_processing(metric, scale, offset):
    logits, y = make_rare_class()
    noise = 2 * np.random.default_rng(1).normal(size=len(y))
    pool = {"exact": expit(scale * logits + offset), "noisy": expit(0.7 * (logits + noise))}
    options = {"calibrate": metric == "log_loss", "thresholds": metric == "f1"}
    held_out = ensembler.blend(pool, y, metric=metric, search="greedy_blend", holdout=2, **options).held_out
    assert [fold.best for fold in held_out.folds] == ["exact", "exact"]


@pytest.mark.parametrize(("task", "metric"), [("regression", "rmse"), ("binary", "log_loss")])
def test_held_out_noise_does_not_beat_constant(task, metric):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400) if task == "binary" else rng.random(400)
    result = ensembler.blend(rng.random((8, 400)), y, metric=metric, search="greedy_blend", holdout=3)
    assert result.held_out.gain_interval[0] > 0
    assert result.held_out.verdict == "no clear gain" and "does not clearly beat a constant" in repr(result)


def test_held_out_constant_is_fitted_in_each_fold():
    pool, y = make_predictions("regression")
    constants = np.array([y[fold != FOLDS].mean() for fold in FOLDS])
    held_out = ensembler.blend(pool, y, metric="mse", search="greedy_blend", folds=FOLDS).held_out
    assert held_out.constant == pytest.approx(((constants - y) ** 2).mean())


@pytest.mark.parametrize(
    ("task", "metric", "y", "expected"),
    [
        ("regression", "mae", [0.0, 1.0, 50.0], 1.0),
        ("regression", "rmse", [0.0, 1.0, 50.0], 17.0),
        ("binary", "log_loss", [0, 0, 0, 1], 0.25),
        ("binary", "f1", [0, 0, 0, 1], 1.0),
        ("binary", "roc_auc", [0, 0, 0, 1], 0.5),
    ],
)
def test_fit_constant_suits_metric(task, metric, y, expected):
    assert fit_constant(make_problem(task, metric, np.zeros((1, len(y))), np.array(y))) == pytest.approx(expected)


def test_held_out_metric_that_rejects_constants_still_runs():
    def compute_correlation(y_true, y_pred):
        if len(set(y_pred)) <= 3:
            raise ValueError("y_pred is nearly constant")
        return np.corrcoef(y_true, y_pred)[0, 1]

    pool, y = make_predictions("regression")
    metric = ensembler.Function(compute_correlation, higher_is_better=True)
    held_out = ensembler.blend(pool[:2], y, metric=metric, search=FirstCandidate(), folds=FOLDS).held_out
    assert (held_out.constant, held_out.beats_constant) == (None, None)


@pytest.mark.parametrize(("metric", "options"), [("f1", {"thresholds": True}), ("log_loss", {"calibrate": True})])
def test_held_out_baselines_equal_fits_on_other_folds(metric, options):
    logits, y = make_rare_class(600)
    pool = expit(3 * logits + np.random.default_rng(1).normal(size=(3, 600)))
    is_first = np.arange(600) < 300
    options = {"metric": metric, "search": "greedy_blend", "holdout": 0, **options}
    expected = []
    for candidates in (pool, pool.mean(axis=0)[None]):
        predictions = np.empty(600)
        for rows in (is_first, ~is_first):
            single = ensembler.blend(candidates[:, ~rows], y[~rows], max_members=1, **options)
            predictions[rows] = single.predict(candidates[:, rows])
        expected.append(f1_score(y, predictions > 0.5) if metric == "f1" else log_loss(y, predictions))
    held_out = ensembler.blend(pool, y, folds=is_first * 1, **options | {"holdout": 2}).held_out
    assert [held_out.best_single, held_out.mean_of_all] == pytest.approx(expected)


def test_fallback_best_single_is_in_scores_and_held_out_table(tmp_path):
    pool, y = make_predictions("regression")
    pool[0] = y + 100 * (pool[0] - y)
    result = ensembler.blend(pool, y, metric="mae", search=FirstCandidate(), out=tmp_path / "run")
    saved = pd.read_csv(tmp_path / "run" / "held_out.csv")["pred"]
    held_out = result.held_out
    scores = [held_out.ensemble, np.abs(saved - y).mean(), np.mean([fold.ensemble for fold in held_out.folds])]
    assert scores == pytest.approx([held_out.best_single] * 3)
    assert held_out.discarded_ensemble == pytest.approx(np.abs(pool[0] - y).mean())


@pytest.mark.parametrize(
    ("space", "metric", "scorer"), [("logit", "log_loss", log_loss), ("rank", "roc_auc", roc_auc_score)]
)
def test_fallback_mean_is_scored_in_delivered_space(space, metric, scorer):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    logits = 2 * y - 1 + 1.5 * rng.normal(size=(8, 600))
    logits[0] = rng.normal(size=600)
    pool = expit(logits)
    pool[1:5] **= 8 if space == "rank" else 1
    result = ensembler.blend(pool, y, metric=metric, search=FirstCandidate(), space=space, holdout=2)
    assert result.record.delivered == "mean_of_all"
    assert result.held_out.ensemble == pytest.approx(scorer(y, result.predict(pool)), abs=1e-4)  # Tied ranks round.


@pytest.mark.parametrize(
    ("search", "data", "metric"),
    [(ensembler.blend, make_predictions("binary"), "f1"), (ensembler.concat, make_embeddings("regression"), "rmse")],
)
def test_curve_first_point_equals_budget_of_one_member(search, data, metric):
    first = search(*data, metric=metric, holdout=2).curve[0]
    single = search(*data, metric=metric, holdout=2, max_members=1)
    assert first.model == "best_single"
    assert (first.score, first.held_out) == pytest.approx((single.search_score, single.held_out.ensemble))
