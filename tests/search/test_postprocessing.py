import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score, f1_score, log_loss

import ensembler
from ensembler.search import postprocessing
from ensembler.search.predictor import PostProcessor
from samples import make_problem

RNG = np.random.default_rng(0)
PROBABILITIES = RNG.dirichlet(np.ones(4), 4000)
Y = RNG.multinomial(1, PROBABILITIES).argmax(axis=1)


def fit_and_load(y_pred, y, metric, **options):
    ensembler.blend([y_pred], y, metric=metric, search="greedy_blend", holdout=0, out="run", **options)
    return ensembler.load("run")


def test_temperature_corrects_overconfidence_after_load():
    overconfident = PROBABILITIES**2 / (PROBABILITIES**2).sum(axis=1, keepdims=True)
    result = fit_and_load(overconfident, Y, "log_loss", calibrate=True)
    assert result.record.finish.temperature == pytest.approx(2, rel=0.08)
    assert log_loss(Y, result.predict([overconfident])) == pytest.approx(result.search_score)
    assert result.search_score <= log_loss(Y, PROBABILITIES)


def test_calibration_corrects_class_bias():
    biased = PROBABILITIES * [6, 1, 1, 1] / (PROBABILITIES @ [6, 1, 1, 1])[:, None]
    offsets = fit_and_load(biased, Y, "log_loss", calibrate=True).record.finish.offsets
    assert np.mean(offsets[1:]) - offsets[0] == pytest.approx(np.log(6), rel=0.08)


def test_thresholds_binary_match_grid_search():
    y_pred, y = PROBABILITIES[:, 0], Y == 0
    result = fit_and_load(y_pred, y, "f1", thresholds=True)
    assert f1_score(y, result.predict_labels([y_pred])) == pytest.approx(result.search_score)
    assert result.search_score > max(f1_score(y, y_pred > threshold) for threshold in np.arange(0.1, 0.9, 0.05)) - 0.002


def test_thresholds_multiclass_correct_bias():
    biased = PROBABILITIES * [6, 1, 1, 1] / (PROBABILITIES @ [6, 1, 1, 1])[:, None]
    result = fit_and_load(biased, Y, "f1_macro", thresholds=True)
    assert f1_score(Y, result.predict([biased]).argmax(axis=1), average="macro") == pytest.approx(result.search_score)
    assert result.search_score > f1_score(Y, biased.argmax(axis=1), average="macro") + 0.03


def test_thresholds_ordinal_correct_shrinkage():
    y_pred = 1.5 + 0.2 * (Y - 1.5) + np.random.default_rng(1).normal(0, 0.05, len(Y))
    result = fit_and_load(y_pred, Y, "quadratic_kappa", thresholds=True, task="regression")
    grades = np.clip(np.rint(result.predict([y_pred])), 0, 3)
    assert cohen_kappa_score(Y, grades, weights="quadratic") == pytest.approx(result.search_score)
    assert result.search_score > 0.95


@pytest.mark.parametrize(("metric", "option"), [("accuracy", "thresholds"), ("log_loss", "calibrate")])
def test_post_processing_rarely_changes_calibrated_predictions(metric, option):
    draws = (np.random.default_rng(seed).multinomial(1, PROBABILITIES).argmax(axis=1) for seed in range(1, 11))
    results = (fit_and_load(PROBABILITIES, y, metric, overwrite=True, **{option: True}) for y in draws)
    assert sum(np.array_equal(result.predict([PROBABILITIES]), PROBABILITIES) for result in results) >= 8


@pytest.mark.parametrize(("metric", "option"), [("accuracy", "calibrate"), ("log_loss", "thresholds")])
def test_post_processing_incompatible_metric_is_rejected(metric, option):
    with pytest.raises(ensembler.EnsemblerError, match=f"{option} .* not {metric}"):
        fit_and_load(PROBABILITIES, Y, metric, **{option: True})


@pytest.mark.parametrize(("task", "offsets"), [("multiclass", (0, 2, -1, 0.5)), ("multilabel", (1, 2, -1, 0))])
def test_to_decision_values_matches_transform_predictions(task, offsets):
    post_processor = PostProcessor(temperature=1.5, offsets=offsets)
    decision_values, transformed = (
        post_processor.to_decision_values(PROBABILITIES, task),
        post_processor.transform_predictions(PROBABILITIES, task),
    )
    decide = (lambda y_pred: y_pred.argmax(axis=1)) if task == "multiclass" else (lambda y_pred: y_pred > 0.5)
    assert np.array_equal(decide(decision_values), decide(transformed))
    assert not np.array_equal(decide(decision_values), decide(PROBABILITIES))


@pytest.mark.parametrize("metric", ["accuracy", "f1_macro", "mcc", "quadratic_kappa"])
def test_threshold_objective_matches_score_of_all_rows(metric):
    rng = np.random.default_rng(0)
    y = rng.choice(4, 3000, p=[0.55, 0.25, 0.15, 0.05])
    odds = np.exp(2 * np.eye(4)[y] + rng.integers(3, size=(3000, 4)))  # Many rows have ties.
    y_pred = odds / odds.sum(axis=1, keepdims=True)
    problem = make_problem("multiclass", metric, y_pred[None], y, rng.poisson(1.0, 3000) * 1.0)
    objective = postprocessing._make_threshold_objective(problem, y_pred, lambda values: PostProcessor(offsets=values))
    for origin in (np.zeros(4), *rng.normal(size=(5, 4))):
        points = origin + np.outer(np.linspace(-1, 1, 9), rng.normal(size=4))
        assert objective(points) == pytest.approx([problem.score(y_pred * np.exp(offsets)) for offsets in points])


def test_calibration_of_anticorrelated_predictions_gives_class_frequency():
    rng = np.random.default_rng(0)
    y = (rng.random(2000) < 0.3).astype(int)
    y_pred = expit(rng.normal(size=len(y)) - 0.2 * y)
    post_processor = postprocessing.fit_temperature(make_problem("binary", "log_loss", y_pred[None], y), y_pred)
    assert post_processor.temperature > 0
    assert post_processor.transform_predictions(y_pred, "binary") == pytest.approx(np.full(len(y), y.mean()), abs=0.005)
