import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier

import ensembler
from ensembler.probing import linear_kernel
from ensembler.vision.networks.keras_backend import keras, use_full_precision
from samples import HEADS, make_embeddings, make_probe, make_sample_weights

TASKS = ["binary", "multiclass", "multilabel", "regression", "multitarget"]
FAST_HEAD_OPTIONS = {
    "paper": {"learning_rate": 0.03},
    "mlp": {"learning_rate": 0.03, "hidden": 8},
    "knn": {},
    "linear": {},
    "ridge": {},
    "rbf": {},
}


def refit_and_predict(probe, names):
    return probe.refit_heads({names: 1.0}).predict_rows(
        probe.embeddings.__getitem__, np.arange(len(probe.sample_weight))
    )


def build_design_matrix(pool, names, sample_weight):
    """Standardize, give each embedding an equal share of a unit row length, and append a column of ones."""
    blocks = [pool[name] - np.average(pool[name].astype(float), axis=0, weights=sample_weight) for name in names]
    blocks = [x / np.sqrt(np.average(x**2, axis=0, weights=sample_weight) * x.shape[1] * len(names)) for x in blocks]
    return np.c_[np.hstack(blocks), np.ones(len(sample_weight))]


@given(st.integers(0, 999), st.sampled_from(["equal", "counts", "any"]), st.sampled_from([0.003, 0.03, 1.0]))
def test_linear_head_matches_sklearn_ridge_in_each_fold(seed, weighting, strength):
    (pool, y), sample_weight, names = (
        make_embeddings("regression", seed),
        make_sample_weights(weighting, seed),
        ("e0", "e4", "e1"),
    )
    probe = make_probe("regression", HEADS["linear"](strength=strength, iterations=40), pool, y, sample_weight)
    x, actual = build_design_matrix(pool, names, sample_weight), probe.get_oof_predictions(names)
    for fold, train_weight in enumerate(probe.training_weights):
        y_mean = np.average(y, weights=train_weight)
        model = Ridge(strength * train_weight.sum(), fit_intercept=False).fit(x, y - y_mean, sample_weight=train_weight)
        np.testing.assert_allclose(
            actual[probe.validation_folds == fold], y_mean + model.predict(x)[probe.validation_folds == fold], 1e-3
        )


@given(st.integers(0, 999), st.sampled_from([0.003, 0.03]))
def test_linear_head_matches_logistic_regression_up_to_temperature(seed, strength):
    (pool, y), names = make_embeddings("multiclass", seed), ("e0", "e4")
    probe = make_probe("multiclass", HEADS["linear"](strength=strength), pool, y)
    x = build_design_matrix(pool, names, probe.sample_weight)
    expected = (
        LogisticRegression(C=1 / (strength * len(y)), fit_intercept=False, tol=1e-9).fit(x, y).decision_function(x)
    )
    actual = np.log(refit_and_predict(probe, names))
    actual -= actual.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=5e-3)


def test_linear_head_penalty_increases_with_noise():
    strengths = [
        HEADS["linear"]()
        .tune_hyperparameters(make_probe("regression", HEADS["linear"](), *make_embeddings("regression", noise=noise)))
        .strength
        for noise in (0.02, 20)
    ]
    assert 100 * strengths[0] < strengths[1]


@given(st.integers(0, 999), st.integers(1, 120))
def test_knn_head_matches_sklearn(seed, k):
    pool, y = make_embeddings("multiclass", seed)
    probe = make_probe("multiclass", HEADS["knn"](k=k), pool, y)
    x = build_design_matrix(pool, ("e0", "e4"), probe.sample_weight)
    votes = k * KNeighborsClassifier(k).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(refit_and_predict(probe, ("e0", "e4")), (votes + 0.1 / 4) / (k + 0.1), atol=1e-6)


def test_paper_head_matches_keras_training():
    pool, y = make_embeddings("multiclass", rows=128)
    probe = make_probe("multiclass", HEADS["paper"](epochs=3, learning_rate=0.01), pool, y)
    x, rng = probe.concatenate_standardized(["e0"]), np.random.default_rng(probe.seed)
    kernel = rng.uniform(-1, 1, (8, 4)) * (6 / 12) ** 0.5
    order = np.concatenate([rng.permutation(128) for _ in range(3)])
    with use_full_precision():
        layers = [keras.Input((8,)), keras.layers.BatchNormalization(), keras.layers.Dense(4, "softmax")]
        model = keras.Sequential(layers)
        layers[2].set_weights([kernel, np.zeros(4)])
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
        model.fit(x[order], y[order], batch_size=32, shuffle=False, verbose=0)
        expected = np.asarray(model(x))
    np.testing.assert_allclose(refit_and_predict(probe, ("e0",)), expected, atol=1e-4)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("head", FAST_HEAD_OPTIONS)
def test_head_learns_task_from_weighted_rows_only(head, task):
    (pool, y), mask, names = make_embeddings(task, noise=0.4), np.arange(120) % 5 > 0, ("e0", "e1")
    probe = make_probe(task, HEADS[head](**FAST_HEAD_OPTIONS[head]), pool, y, mask * 1.0)
    y_true = np.eye(4)[y] if task == "multiclass" else y
    for y_pred, rows in ((probe.get_oof_predictions(names), mask), (refit_and_predict(probe, names), ~mask)):
        assert ((y_pred[rows] - y_true[rows]) ** 2).mean() < 0.7 * y_true.var(axis=0).mean()

    corrupted = {name: np.where(mask[:, None], x, np.float32(50)) for name, x in pool.items()}
    corrupted_probe = make_probe(
        task, probe.head, corrupted, np.where(mask.reshape(-1, *[1] * (y.ndim - 1)), y, y[::-1]), mask * 1.0
    )
    np.testing.assert_array_equal(
        corrupted_probe.get_oof_predictions(names)[mask], probe.get_oof_predictions(names)[mask]
    )
    np.testing.assert_array_equal(
        refit_and_predict(corrupted_probe, names)[mask], refit_and_predict(probe, names)[mask]
    )


@pytest.mark.parametrize("head", ["linear", "paper"])
def test_head_predictions_are_independent_of_batching(head):
    pool, y = make_embeddings("binary")
    batched_probe, single_probe = (make_probe("binary", HEADS[head](), pool, y) for _ in range(2))
    for name, y_pred in zip(list(pool)[1:], batched_probe.predict_extensions(["e0"], list(pool)[1:]), strict=True):
        np.testing.assert_allclose(y_pred, single_probe.get_oof_predictions(["e0", name]), atol=1e-3)


def test_linear_head_is_invariant_to_affine_and_constant_features():
    pool, y = make_embeddings("binary")
    transformed = {name: np.c_[x * 1000 + 1e6, np.full(120, 7)].astype(np.float32) for name, x in pool.items()}
    first, second = (
        make_probe("binary", HEADS["linear"](), candidates, y).get_oof_predictions(["e0", "e1"])
        for candidates in (pool, transformed)
    )
    np.testing.assert_allclose(first, second, atol=2e-3)


def test_sklearn_head_pickle_requires_trust():
    pool, y = make_embeddings("binary")
    result = ensembler.concat(pool, y, metric="roc_auc", head=LogisticRegression(C=0.1), holdout=0, out="run")
    x = build_design_matrix(pool, list(result.weights), np.ones(120))[:, :-1]
    x /= x.std(axis=0)
    expected = LogisticRegression(C=0.1).fit(x, y).predict_proba(x)
    with pytest.raises(ensembler.EnsemblerError, match="--trust"):
        ensembler.load("run")
    np.testing.assert_allclose(ensembler.load("run", trust=True).predict(pool), expected, atol=1e-3)


def test_sklearn_head_resolves_estimator_by_name():
    pool, y = make_embeddings("regression")
    head = {"use": "sklearn", "estimator": "Ridge", "params": {"alpha": "1e9"}}
    result = ensembler.concat(pool, y, metric="rmse", head=head, holdout=0)
    np.testing.assert_allclose(result.predict(pool), y.mean(), rtol=1e-4)
    with pytest.raises(ensembler.EnsemblerError, match="Did you mean 'Ridge'"):
        ensembler.concat(pool, y, metric="rmse", head={**head, "estimator": "Rigde"})


def test_keras_head_survives_save_and_export():
    pool, y = make_embeddings("multiclass", widths=(8,), noise=0.2)
    head = {"use": "keras", "model": keras.Sequential([keras.layers.Dense(64, "relu")]), "epochs": 12, "batch_size": 12}
    result = ensembler.concat(pool, y, metric="accuracy", head=head, holdout=0, out="run")
    assert result.search_score > 0.7
    np.testing.assert_allclose(ensembler.load("run").predict(pool), result.predict(pool), atol=1e-6)
    result.export("model.keras")
    with use_full_precision():
        np.testing.assert_allclose(
            keras.saving.load_model("model.keras")([pool["e0"]]), result.predict(pool), atol=1e-4
        )


def test_keras_head_reused_model_matches_new_model():
    model = keras.Sequential([keras.layers.Dense(6, "relu"), keras.layers.Dropout(0.2)])
    probe = make_probe("binary", HEADS["keras"](model=model, epochs=2), *make_embeddings("binary", widths=(8, 8)))
    np.testing.assert_allclose(
        probe.predict_extensions([], ["e0", "e1"])[1], probe.predict_out_of_fold(["e1"]), atol=1e-5
    )


def test_linear_head_clips_nearly_constant_feature():
    pool, y = make_embeddings("binary", widths=(64,), noise=1)
    x = np.c_[pool["e0"], 1e-3 * (np.arange(120) == 0)]
    result = ensembler.concat([x], y, metric="accuracy", holdout=0)
    assert (result.predict_labels([np.c_[pool["e0"], np.ones(120)]]) == y).mean() > 0.9


@pytest.mark.parametrize("task", ["binary", "multiclass", "multitarget"])
def test_cg_solver_compiled_kernels_match_numpy(task):
    probes = [make_probe(task, HEADS["linear"](), *make_embeddings(task, widths=(8, 8))) for _ in range(2)]
    probes[1].embeddings.is_on_host = False
    np.testing.assert_allclose(*(probe.get_oof_predictions(("e0", "e1")) for probe in probes), atol=2e-3)
    np.testing.assert_allclose(*(refit_and_predict(probe, ("e0", "e1")) for probe in probes), atol=2e-3)


@pytest.mark.parametrize("limits", [{"MAX_GRAM_ROWS": 0}, {"MAX_GRAM_ROWS": 0, "MAX_COPIED_BYTES": 0}])
def test_linear_head_on_features_matches_gram_matrix(limits, monkeypatch):
    pool, y = make_embeddings("multiclass", widths=(40, 8))
    head, names = HEADS["linear"](strength=0.03), ("e0", "e1")
    expected = refit_and_predict(make_probe("multiclass", head, pool, y), names)
    for name, value in limits.items():
        monkeypatch.setattr(linear_kernel, name, value)
    np.testing.assert_allclose(refit_and_predict(make_probe("multiclass", head, pool, y), names), expected, atol=1e-3)
