from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from ensembler.data.pool import Pool
from ensembler.probing import ridge_selector
from ensembler.probing.device_embeddings import DeviceEmbeddings
from ensembler.probing.probe import Probe
from ensembler.probing.projection import project_pool
from samples import HEADS, make_embeddings, make_task_labels

NAMES, PENALTY, ROWS = ("e0", "e4", "e1"), 0.03, np.arange(120)
RELATIONS = {
    "rows": {},
    "groups": {"groups": np.sqrt(3 * ROWS).astype(int)},
    "folds": {"folds": ROWS % 4},
    "times": {"times": ROWS // 10},
}


def make_ridge_probe(task, pool, y, sample_weight, **relations):
    labels = replace(make_task_labels(task, y), **relations)
    return Probe.from_pool(Pool(tuple(pool), list(pool.values())), labels, HEADS["linear"](), sample_weight, 0, True)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("relation", RELATIONS)
def test_ridge_selector_matches_sklearn_refits(relation, seed, monkeypatch):
    monkeypatch.setattr(ridge_selector, "PENALTY_GRID", (PENALTY,))
    (pool, y), sample_weight = make_embeddings("regression", seed), np.random.default_rng(seed).integers(0, 4, 120) / 2
    probe = make_ridge_probe("regression", pool, y, sample_weight, **RELATIONS[relation])
    x, actual = probe.concatenate_standardized(NAMES) * probe.get_column_scales(NAMES), probe.selector
    if relation in ("folds", "times"):
        splits = [(weights, probe.validation_folds == fold) for fold, weights in enumerate(probe.training_weights)]
    else:
        groups = RELATIONS[relation].get("groups", ROWS)
        splits = [(sample_weight * (groups != group), groups == group) for group in np.unique(groups)]
    expected = np.empty(120)
    for weights, rows in splits:
        total = weights.sum() if relation in ("folds", "times") else sample_weight.sum()
        expected[rows] = Ridge(PENALTY * total).fit(x.astype(float), y, weights).predict(x[rows])
    is_scored = probe.validation_weights > 0
    np.testing.assert_allclose(actual.get_oof_predictions(NAMES)[is_scored], expected[is_scored], atol=2e-3)


def test_ridge_selector_matches_discriminant_analysis_without_penalty(monkeypatch):
    monkeypatch.setattr(ridge_selector, "PENALTY_GRID", (1e-6,))
    monkeypatch.setattr(ridge_selector, "MIN_UNEXPLAINED_FRACTION", 1e-4)
    monkeypatch.setattr(ridge_selector, "LOGIT_SCALE_LIMITS", (1.0, 1.0))
    pool, y = make_embeddings("multiclass")
    probe = make_ridge_probe("multiclass", pool, y, np.ones(120), folds=np.argsort(np.argsort(y, kind="stable")) % 2)
    is_test, actual = probe.validation_folds == 0, probe.selector.get_oof_predictions(["e0"])
    model = LinearDiscriminantAnalysis(solver="lsqr").fit(pool["e0"][~is_test].astype(float), y[~is_test])
    expected = model.predict_proba(pool["e0"][is_test]) / model.priors_ * np.bincount(y)
    np.testing.assert_allclose(actual[is_test], expected / expected.sum(axis=1, keepdims=True), atol=5e-3)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "multitarget"])
@pytest.mark.parametrize("relation", RELATIONS)
def test_ridge_selector_ignores_labels_without_weight(task, relation):
    (pool, y), sample_weight = make_embeddings(task), (ROWS % 5 > 0) * 1.0
    changed = y.copy()
    changed[sample_weight == 0] = y[sample_weight == 0][::-1]
    probes = (make_ridge_probe(task, pool, labels, sample_weight, **RELATIONS[relation]) for labels in (y, changed))
    np.testing.assert_array_equal(*(probe.selector.get_oof_predictions(NAMES) for probe in probes))


def test_ridge_selector_reused_fits_match_new_fits():
    stepwise, direct = (make_ridge_probe("binary", *make_embeddings("binary"), np.ones(120)).selector for _ in range(2))
    names = [f"e{index}" for index in range(6)]
    for prefix in (names[::-1][:5], names[:3], names[:4], names[:5]):
        stepwise.get_oof_predictions(prefix)
    np.testing.assert_array_equal(stepwise.get_oof_predictions(names), direct.get_oof_predictions(names))


@pytest.mark.parametrize("is_on_host", [True, False])
def test_project_pool_matches_principal_components(is_on_host):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(200, 3)) * [4, 2, 1]) @ rng.normal(size=(3, 40)) + 0.1 * rng.normal(size=(200, 40)) + 50
    embeddings = DeviceEmbeddings(Pool(("x",), [x.astype(np.float32)]))
    embeddings.is_on_host = is_on_host
    expected = PCA(3).fit_transform((x - x.mean(axis=0)) / x.std(axis=0))
    actual = project_pool(embeddings, np.ones(200), 8, 0)["x"].features[:, :3]
    np.testing.assert_allclose(abs(actual), abs(expected), atol=1e-2)
