import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score, root_mean_squared_error

import ensembler
from samples import STRATEGIES, compute_expected_blend, make_predictions, make_problem

SIGNED_SCORERS = {
    "accuracy": lambda y, y_pred: ((y_pred.argmax(-1) if y_pred.ndim > 1 else y_pred > 0.5) == y).mean(),
    "log_loss": lambda y, y_pred: np.log(y_pred[np.arange(len(y)), y]).mean(),
    "roc_auc": lambda y, y_pred: (np.sign(y_pred[y == 1, None] - y_pred[y == 0]).mean() + 1) / 2,
    "rmse": lambda y, y_pred: -np.sqrt(((y_pred - y) ** 2).mean()),
}
CASES = [("accuracy", "multiclass"), ("accuracy", "binary"), ("log_loss", "multiclass")]
CASES += [("roc_auc", "binary"), ("rmse", "regression")]


def clip_to_probabilities(y_pred):
    clipped = y_pred.clip(1e-7, 1 - 1e-7)
    return clipped / clipped.sum(axis=1, keepdims=True) if y_pred.ndim > 1 else clipped


def run_reference_selection(pool, y, metric, negative=False):
    """Return the paper's steps `(candidate, weight)`. Ties go to the smaller weight, then the earlier candidate."""
    is_clipped = negative and metric in ("accuracy", "log_loss")

    def scorer(y, y_pred):
        return SIGNED_SCORERS[metric](y, clip_to_probabilities(y_pred) if is_clipped else y_pred)

    weights = np.array(sorted(range(-50 if negative else 1, 101), key=lambda value: (abs(value), -value))) / 100
    first = int(np.argmax([scorer(y, y_pred) for y_pred in pool]))
    blend, steps = pool[first], [(first, 1.0)]
    while True:
        score = scorer(y, blend)
        scores = np.array(
            [[scorer(y, (1 - weight) * blend + weight * y_pred) for y_pred in pool] for weight in weights]
        )
        if scores.max() - score <= 1e-4 * (-score if metric == "rmse" else 1):
            return steps
        column, candidate = np.argwhere(scores >= scores.max() - 1e-12)[0]
        steps.append((candidate, weights[column]))
        blend = (1 - weights[column]) * blend + weights[column] * pool[candidate]


def run_search(pool, y, metric, use="greedy_blend", **options):
    return ensembler.blend(pool, y, metric=metric, search={"use": use, **options}, holdout=0)


@pytest.mark.parametrize(("metric", "task"), CASES)
@settings(max_examples=5)
@given(seed=st.integers(0, 9999))
def test_greedy_blend_matches_reference_steps(metric, task, seed):
    pool, y = make_predictions(task, seed)
    assert [(int(step.name), step.weight) for step in run_search(pool, y, metric).steps] == run_reference_selection(
        pool, y, metric
    )


@pytest.mark.parametrize(("metric", "task"), CASES)
@given(seed=st.integers(0, 9999), votes=st.sampled_from([None, 3, 5, 10]))
def test_greedy_blend_weights_reproduce_search_score(metric, task, seed, votes):
    pool, y = make_predictions(task, seed, votes=votes)
    result = run_search(pool, y, metric)
    y_pred = compute_expected_blend(result.weights, pool)
    reference = {"log_loss": log_loss, "roc_auc": roc_auc_score, "rmse": root_mean_squared_error}.get(metric)
    expected = (
        reference(y, y_pred) if reference else accuracy_score(y, y_pred.argmax(1) if y_pred.ndim > 1 else y_pred > 0.5)
    )
    assert result.search_score == pytest.approx(expected, rel=1e-12) == result.steps[-1].score
    assert sum(result.weights.values()) == pytest.approx(1)


@pytest.mark.parametrize(("metric", "task"), CASES)
@settings(max_examples=2)
@given(seed=st.integers(0, 9999))
def test_greedy_blend_with_negative_weights_matches_reference_steps(metric, task, seed):
    pool, y = make_predictions(task, seed)
    # An inverted candidate helps only with a negative weight.
    pool[-1] = 2 * y.mean() - pool[-1] if task == "regression" else (1 - pool[-1]) / max(1, pool[0, 0].size - 1)
    ensemble = STRATEGIES["greedy_blend"](negative=True).search(make_problem(task, metric, pool, y))
    expected = run_reference_selection(pool, y, metric, negative=True)
    assert [(int(step.name), step.weight) for step in ensemble.steps] == expected


@pytest.mark.parametrize(("metric", "screen"), [("rmse", None), ("mae", True)])
def test_greedy_blend_with_negative_weights_cancels_shared_error(metric, screen):
    y, error = np.random.default_rng(0).normal(size=(2, 120))
    problem = make_problem("regression", metric, np.array([y + error, y + 5 * error]), y)
    ensemble = STRATEGIES["greedy_blend"](negative=True, screen=screen).search(problem)
    assert ensemble.weights == pytest.approx({"00": 1.25, "01": -0.25})


@pytest.mark.parametrize("space", ["plain", "logit"])
def test_greedy_blend_with_negative_weights_states_score_of_its_predictions(space):
    pool, y = make_predictions("multiclass")
    pool[-1] = 0.1 * pool[-1] + 0.9 / pool.shape[-1]  # Subtracting a flat candidate sharpens the blend.
    search = {"use": "greedy_blend", "negative": True}
    result = ensembler.blend(pool, y, metric="log_loss", search=search, space=space, holdout=0)
    y_pred = result.predict({name: pool[int(name)] for name in result.weights})
    assert min(result.weights.values()) < 0
    assert log_loss(y, y_pred) == pytest.approx(result.search_score) == result.steps[-1].score


def test_greedy_blend_breaks_ties_by_weight_then_name():
    y, start = np.array([1, 1, 1, 0, 0]), np.array([0.4, 0.9, 0.9, 0.1, 0.1])
    early_crossing, late_crossing = np.array([0.9, 0.4, 0.4, 0.1, 0.1]), np.array([0.6, 0.4, 0.4, 0.1, 0.1])
    pool = {"start": start, "a": late_crossing, "c": early_crossing, "b": early_crossing + np.array([0, 0, 0, 0.01, 0])}
    assert run_search(pool, y, "accuracy").weights == pytest.approx({"start": 0.79, "b": 0.21})


@pytest.mark.parametrize("factor", [1e-6, 1e7])
def test_greedy_blend_is_invariant_to_target_scale(factor):
    pool, y = make_predictions("regression")
    assert run_search(pool * factor, y * factor, "rmse").weights == run_search(pool, y, "rmse").weights


def test_greedy_blend_reports_stop_reason():
    result = run_search(*make_predictions("binary"), "accuracy", min_gain=0.5)
    assert (len(result.weights), result.stop_reason) == (1, "no candidate gains more than 0.5")


@pytest.mark.parametrize(("metric", "task"), [("log_loss", "multiclass"), ("rmse", "regression")])
@settings(max_examples=5)
@given(seed=st.integers(0, 9999))
def test_caruana_matches_selection_with_replacement(metric, task, seed):
    (pool, y), selection, round_scores = make_predictions(task, seed), [], []
    for size in range(1, 26):
        scores = [SIGNED_SCORERS[metric](y, (pool[selection].sum(axis=0) + y_pred) / size) for y_pred in pool]
        selection.append(int(np.argmax(scores)))
        round_scores.append(max(scores))
    best_selection = selection[: np.argmax(np.round(round_scores, 12)) + 1]
    expected = {str(index): best_selection.count(index) / len(best_selection) for index in best_selection}
    assert run_search(pool, y, metric, "caruana").weights == pytest.approx(expected)


@pytest.mark.parametrize(("metric", "task"), [("mae", "regression"), ("roc_auc", "binary"), ("mcc", "multiclass")])
def test_greedy_blend_screening_approximates_exhaustive_search(metric, task):
    pool, y = make_predictions(task, candidates=30, rows=2000)
    screened, full = (run_search(pool, y, metric, screen=screen) for screen in (True, False))
    assert screened.record.screened and not full.record.screened
    assert (screened.search_score - full.steps[0].score) / (full.search_score - full.steps[0].score) > 0.9
