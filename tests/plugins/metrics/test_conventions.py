"""The conventions that docs/metrics.md states, with their values."""

import numpy as np
import pytest
from sklearn import metrics

import ensembler
from ensembler.scoring.sweep import Trials
from samples import METRICS, make_predictions, make_problem, make_sample_weights


@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.parametrize("grades", [[0, 1, 5, 6], [-10, 10, 20, 70]])
def test_kappa_on_grades_with_gaps_equals_scikit_learn(task, grades):
    true_ranks, predicted_ranks = np.array([0, 1, 2, 3, 0, 1, 2, 3]), np.array([0, 2, 2, 3, 1, 1, 1, 2])
    grades = np.array(grades, float)
    y, y_pred = (
        (true_ranks, np.eye(4)[predicted_ranks])
        if task == "multiclass"
        else (grades[true_ranks], grades[predicted_ranks] + 0.3)
    )
    expected = metrics.cohen_kappa_score(
        grades[true_ranks], grades[predicted_ranks], weights="quadratic", labels=grades
    )
    assert make_problem(task, "quadratic_kappa", y_pred[None], y).score(y_pred) == pytest.approx(expected)
    assert expected == pytest.approx(0.75)


@pytest.mark.parametrize("spacing", [1, 10])
def test_kappa_sweep_equals_exact_score(spacing):
    pool, y = make_predictions("regression")
    problem = make_problem(
        "regression", "quadratic_kappa", spacing * pool, spacing * y, make_sample_weights("counts", 0)
    )
    trials = Trials(problem.pool.values[0], problem.w, np.ones(1), np.ones(len(pool), bool))
    expected = [problem.score(y_pred) for y_pred in problem.pool.values]
    np.testing.assert_allclose(problem.sweep.score_trials(trials).scores[:, 0], expected, atol=1e-5)


def test_log_loss_clips_float32_zero_at_float64_epsilon():
    y, y_pred = np.array([1, 0]), np.array([0.0, 0.0], np.float32)
    score = make_problem("binary", "log_loss", y_pred[None], y).score(y_pred)
    assert score == pytest.approx(36.0437 / 2, abs=1e-4)
    assert score == pytest.approx(metrics.log_loss(y, y_pred.astype(float)))
    assert metrics.log_loss(y, y_pred) == pytest.approx(15.9424 / 2, abs=1e-4)


def test_log_loss_multilabel_is_the_mean_binary_loss():
    y, y_pred = np.array([[1, 1], [0, 1]]), np.array([[0.8, 0.5], [0.2, 0.5]])
    score = METRICS["log_loss"]().score(y, y_pred, np.ones(2))
    assert score == pytest.approx(metrics.log_loss(y.ravel(), y_pred.ravel()))
    assert score == pytest.approx(0.458145, abs=1e-6)


def test_kappa_search_score_equals_scikit_learn_on_predicted_grades():
    pool, y = make_predictions("regression")
    pool, y = pool**2, y**2
    result = ensembler.blend(pool, y, metric="quadratic_kappa", holdout=0)
    expected = metrics.cohen_kappa_score(y, result.predict_labels(pool), weights="quadratic")
    assert result.search_score == pytest.approx(expected)
