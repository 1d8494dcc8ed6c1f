from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit, softmax

import ensembler
from ensembler.search.predictor import PostProcessor
from export_samples import export_and_predict
from samples import make_embeddings, make_predictions


def replace_record_fields(result, **fields):
    return ensembler.Result(replace(result.model, record=result.record.model_copy(update=fields)))


def assert_export_matches_predict(result, pool, suffix=".onnx", tolerance=1e-6):
    pool = pool if isinstance(pool, dict) else {str(index): values for index, values in enumerate(pool)}
    members = {name: pool[name].astype(np.float32) for name in result.weights}
    actual, expected = export_and_predict(result, members.values(), suffix), result.predict(members)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def blend_all(pool, y, metric, **options):
    weights = {str(index): (1 + index) / sum(range(len(pool) + 1)) for index in reversed(range(len(pool)))}
    return ensembler.blend(pool, y, metric=metric, fixed_weights=weights, holdout=0, **options)


def make_correlated_errors(task):
    """The candidates share one error, which only negative weights or a stacker can cancel."""
    signal, error = np.random.default_rng(0).normal(size=(2, 600, 3))
    logits = np.array([2 * signal + amount * error for amount in (1, 2, 3)])
    if task == "regression":
        return 1e6 + 50 * logits[..., 0], 1e6 + 100 * signal[:, 0]
    return softmax(logits, axis=2), signal.argmax(axis=1)


@pytest.mark.parametrize(
    ("task", "metric", "space", "finish"),
    [
        ("binary", "log_loss", "plain", PostProcessor(temperature=3.0, offsets=(0.7,))),
        ("binary", "roc_auc", "rank", PostProcessor()),
        ("multiclass", "log_loss", "logit", PostProcessor(temperature=1.5, offsets=(0.3, 0, -1, 0.1))),
        ("multilabel", "log_loss", "logit", PostProcessor(temperature=0.8)),
        ("multilabel", "roc_auc", "rank", PostProcessor()),
        ("regression", "rmse", "plain", PostProcessor(cuts=((7.2, 7.5), (7.2, 8.5), (9.1, 9.5)))),
        ("multitarget", "rmsle", "log", PostProcessor()),
    ],
)
def test_onnx_blend_matches_predict(task, metric, space, finish):
    result = replace_record_fields(blend_all(*make_predictions(task, candidates=3), metric, space=space), finish=finish)
    new_pool = make_predictions(task, seed=1, candidates=3)[0]
    if task in ("binary", "multilabel"):
        new_pool[:, 0], new_pool[:, 1], new_pool[:, 2] = 0, 1, 1 - 1e-7
    assert_export_matches_predict(result, new_pool)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("multiclass", {"search": "stack"}),
        ("multiclass", {"search": "stack", "space": "logit"}),
        ("multiclass", {"search": {"use": "stack", "model": "linear"}}),
        ("multiclass", {"search": {"use": "greedy_blend", "negative": True}}),
        ("regression", {"search": "stack"}),
    ],
)
def test_onnx_stack_matches_predict(task, options):
    pool, y = make_correlated_errors(task)
    result = ensembler.blend(pool, y, metric="rmse" if task == "regression" else "brier", holdout=0, **options)
    assert result.record.finish.stacker or result.record.finish.linear
    assert_export_matches_predict(result, pool, tolerance=1e-5)


@pytest.mark.parametrize("options", [{"search": "stack"}, {"search": {"use": "stack", "model": "linear"}}])
def test_keras_stack_of_trained_models_matches_predict(options):
    pool, y = make_correlated_errors("multiclass")
    result = ensembler.blend(pool, y, metric="brier", holdout=0, **options)
    assert result.record.finish.stacker
    assert_export_matches_predict(replace_record_fields(result, trained=True), pool, ".keras", 1e-4)


def test_keras_rank_blend_of_trained_models_matches_predict():
    pool, y = make_predictions("binary", candidates=2)
    result = replace_record_fields(blend_all(pool, y, "roc_auc", space="rank"), trained=True)
    assert_export_matches_predict(result, pool, ".keras", 1e-4)


@pytest.mark.parametrize(
    ("task", "convert", "options"),
    [
        ("binary", logit, {"logits": True}),
        ("multiclass", np.log, {"logits": True}),
        ("multilabel", logit, {"logits": True}),
        ("binary", lambda pool: np.stack([1 - pool, pool], axis=2), {}),
        ("binary", lambda pool: np.stack([pool, 1 - pool], axis=2), {"classes": [1, 0]}),
        ("binary", lambda pool: np.log(np.stack([1 - pool, pool], axis=2)), {"logits": True}),
        ("binary", lambda pool: 100 * pool, {"pred_scale": 0.01}),
        ("regression", np.log1p, {"log1p": True}),
    ],
)
def test_onnx_blend_converts_inputs_like_predict(task, convert, options):
    pool, y = make_predictions(task, candidates=2)
    result = blend_all(convert(pool), y, "rmse" if task == "regression" else "log_loss", **options)
    assert_export_matches_predict(result, convert(pool), tolerance=1e-5)


def test_onnx_stack_replaces_unpredicted_rows_like_predict():
    pool, y = make_correlated_errors("multiclass")
    result = ensembler.blend(pool, y, metric="brier", holdout=0, search="stack")
    result = replace_record_fields(result, layout=result.record.layout.model_copy(update={"partial": ("0", "1")}))
    pool[0, :5], pool[1, 5:9] = np.nan, 0
    assert_export_matches_predict(result, pool)


def test_onnx_blend_of_quantiles_matches_predict():
    pool, y = make_predictions("regression", candidates=3)
    pool = pool[..., None] + np.array([-1.0, 0.0, 1.0])
    result = ensembler.blend(pool, y, metric={"use": "pinball", "alpha": [0.1, 0.5, 0.9]}, holdout=0)
    assert_export_matches_predict(result, pool)


@pytest.mark.parametrize(
    ("task", "head"), [("multiclass", "linear"), ("binary", "knn"), ("multilabel", "rbf"), ("regression", "ridge")]
)
def test_onnx_concat_matches_predict(task, head):
    pool, y = make_embeddings(task, widths=(8, 8))
    pool["e0"][:, 0] += 5000
    result = ensembler.concat(pool, y, metric="rmse" if task == "regression" else "log_loss", head=head, holdout=0)
    assert_export_matches_predict(result, pool, tolerance=1e-4)


def test_onnx_knn_head_with_duplicate_rows_matches_predict():
    pool, y = make_embeddings("multiclass", widths=(8,), rows=60)
    result = ensembler.concat({"e0": np.tile(pool["e0"], (2, 1))}, np.tile(y, 2), metric="brier", head="knn", holdout=0)
    assert_export_matches_predict(result, pool)


def test_onnx_rank_blend_distinguishes_tiny_probabilities():
    pool, y = make_predictions("binary", candidates=2)
    assert_export_matches_predict(blend_all(pool**30, y, "roc_auc", space="rank"), pool**30)
