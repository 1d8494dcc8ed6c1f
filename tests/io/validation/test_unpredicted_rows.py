import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ensembler.errors import InputError


@pytest.mark.parametrize("is_scattered", [False, True])
def test_unpredicted_rows_with_lower_positive_rate_rejected(load, simulate, is_scattered):
    pool = simulate("binary", row_count=4000, signal=0.4, bias=-1.4)
    rows = pool.rng.permutation(4000)[:800] if is_scattered else np.arange(800)
    pool.oof[:, rows], pool.y[rows] = 0, pool.rng.random(800) < 0.12
    with pytest.raises(InputError, match="'0' is exactly 0 in 800 rows"):
        load(pool.oof[:1], pool.y)


@pytest.mark.parametrize("is_scattered", [False, True])
def test_unpredicted_rows_shared_by_all_candidates_left_out(load, simulate, is_scattered):
    pool = simulate("binary", row_count=4000, signal=0.4, bias=-1.4)
    rows = pool.rng.permutation(4000)[:800] if is_scattered else np.arange(800)
    pool.oof[:, rows], pool.y[rows] = 0, pool.rng.random(800) < 0.12
    np.testing.assert_array_equal(load(pool.oof, pool.y).pool.values, np.delete(pool.oof, rows, axis=1))


def test_unpredicted_rows_block_without_positives_left_out(load, simulate):
    pool = simulate("binary", signal=0.5, bias=-1)
    pool.oof[:, :100], pool.y[:100] = 0, 0
    np.testing.assert_array_equal(load(pool.oof, pool.y).labels.y, pool.y[100:])


@pytest.mark.parametrize("is_scattered", [False, True])
@pytest.mark.parametrize(
    ("task", "filler"),
    [("binary", 0.5), ("regression", -1), ("multiclass", 1 / 3), ("multilabel", 0), ("multitarget", 0)],
)
def test_unpredicted_rows_any_constant_rejected(load, simulate, task, filler, is_scattered):
    pool = simulate(task)
    pool.oof[1, pool.rng.permutation(600)[:120] if is_scattered else slice(240, 360)] = filler
    with pytest.raises(InputError, match=f"^candidate '1' is exactly {filler:.4g} in 120 rows"):
        load(pool.oof, pool.y, pool.metric)


def test_unpredicted_rows_with_zero_weight_pass(load, simulate):
    pool = simulate("binary")
    pool.oof[:, :120] = 0
    assert len(load(pool.oof, pool.y, weights=1.0 * (np.arange(600) >= 120)).pool) == 3


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_unpredicted_rows_legitimate_exact_zeros_pass(load, task, is_sorted):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 3))
    y = np.maximum(features[:, 0] + rng.normal(size=1000) - 0.5, 0)
    order = np.argsort(y) if is_sorted else np.arange(1000)
    features, y, folds = features[order], y[order], KFold(5, shuffle=True, random_state=0)
    if task == "binary":
        models = [KNeighborsClassifier(5), DecisionTreeClassifier(min_samples_leaf=5, random_state=0)]
        y = (y > 0).astype(int)
        pool = [cross_val_predict(model, features, y, cv=folds, method="predict_proba")[:, 1] for model in models]
    else:
        models = [KNeighborsRegressor(3), DecisionTreeRegressor(random_state=0)]
        pool = [cross_val_predict(model, features, y, cv=folds) for model in models]
    pool.append((0.3 + 0.3 * features[:, 0]).clip(0, 1))
    assert all((values == 0).mean() > 0.1 for values in pool)
    assert len(load(pool, y, "accuracy" if task == "binary" else "rmse").pool) == 3


def test_unpredicted_rows_forest_on_rare_class_passes(load):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 4))
    y = (features[:, 0] + 2 * rng.logistic(size=1500) > 6.5).astype(int)
    forests = [RandomForestClassifier(15, min_samples_leaf=5, random_state=seed) for seed in range(2)]
    pool = [cross_val_predict(forest, features, y, cv=2, method="predict_proba")[:, 1] for forest in forests]
    assert all((values == 0).mean() > 0.1 for values in pool)
    assert len(load(pool, y).pool) == 2


@pytest.mark.parametrize("seed", range(4))
def test_unpredicted_rows_float32_mode_of_labels_passes(load, seed):
    rng = np.random.default_rng(seed)
    risk = rng.random(8000)
    y = np.log1p(np.where(rng.random(8000) < 0.55 - 0.2 * risk, 3, rng.integers(1, 12, 8000)))
    medians = np.where(risk < 0.7, np.log(4), np.log(4) + rng.exponential(0.1, 8000) - 0.005)
    assert len(load([medians.astype(np.float32)], y, "rmse").pool) == 1
