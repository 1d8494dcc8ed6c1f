import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_predict

from ensembler.errors import InputError

MEMBERS = ["oof_m0", "oof_m1", "oof_m2"]


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_inference_rows_shuffled_rejected_by_name(read_pool, simulate, task):
    pool = simulate(task)
    pool.test[1] = pool.rng.permutation(pool.test[1])
    with pytest.raises(InputError, match=r"Probably \S*test_m1\.npy has its rows in another order"):
        read_pool(pool).test(MEMBERS)


def test_inference_rows_shuffled_and_confirmed_passes(read_pool, simulate):
    pool = simulate("regression")
    pool.test[1] = pool.rng.permutation(pool.test[1])
    assert len(read_pool(pool, confirm_alignment=True).test(MEMBERS).values) == 3


def test_inference_file_inverted_rejected_by_name(read_pool, simulate):
    pool = simulate("binary")
    pool.test[2] = 1 - pool.test[2]
    with pytest.raises(InputError, match=r"Probably \S*test_m2\.npy is inverted"):
        read_pool(pool).test(MEMBERS)


@pytest.mark.parametrize("task", ["multiclass", "multitarget"])
def test_inference_columns_permuted_rejected_by_name(read_pool, simulate, task):
    pool = simulate(task)
    pool.test[1] = pool.test[1][:, [1, 0, 2]]
    with pytest.raises(InputError, match=r"Probably \S*test_m1\.npy has its columns in another order"):
        read_pool(pool).test(MEMBERS)


@pytest.mark.parametrize(("task", "bias"), [("binary", -3), ("multiclass", np.array([2, 0, -2]))])
def test_inference_columns_of_only_member_with_imbalanced_classes_rejected(read_pool, simulate, task, bias):
    pool = simulate(task, bias=bias)
    pool.test = 1 - pool.test if task == "binary" else pool.test[..., ::-1]
    with pytest.raises(InputError, match=r"test_m0\.npy has the means"):
        read_pool(pool).test(MEMBERS[:1])


@pytest.mark.parametrize("shift", [{"test_offset": 1.0}, {"test_spread": 0.1}, {"test_spread": 2.0}])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_inference_rows_shifted_pass(read_pool, simulate, task, shift):
    assert len(read_pool(simulate(task, **shift)).test(MEMBERS).values) == 3


def fit_pool(pool, is_in_sample):
    """A linear model and two forests. The honest forests' test predictions are averaged over their folds."""
    is_binary = pool.metric != "rmse"
    features, test_features = pool.rng.normal(size=(2, 600, 4))
    y = features[:, 0] + np.sign(features[:, 1] * features[:, 2]) + pool.rng.normal(size=600)
    pool.y = y = (y > 0).astype(int) if is_binary else y
    method, folds = "predict_proba" if is_binary else "predict", np.arange(600) % 3

    def predict(model, rows):
        return getattr(model, method)(rows).reshape(len(rows), -1)[:, -1]

    linear = LogisticRegression() if is_binary else LinearRegression()
    pool.oof[0] = cross_val_predict(linear, features, y, method=method).reshape(600, -1)[:, -1]
    pool.test[0] = predict(linear.fit(features, y), test_features)
    for index in (1, 2):
        forest = (RandomForestClassifier if is_binary else RandomForestRegressor)(20, random_state=index)
        pool.test[index] = 0
        for fold in range(3):
            is_training = (folds != fold) | is_in_sample
            forest.fit(features[is_training], y[is_training])
            pool.oof[index, folds == fold] = predict(forest, features[folds == fold])
            pool.test[index] += predict(forest, test_features) / 3
    return pool


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_in_sample_forests_rejected(read_pool, simulate, task):
    with pytest.raises(InputError, match=r"(?s)test_m1\.npy.*in-sample.*test_m2\.npy.*in-sample"):
        read_pool(fit_pool(simulate(task), is_in_sample=True)).test(MEMBERS[1:])


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_in_sample_fold_averaged_forests_pass(read_pool, simulate, task):
    assert len(read_pool(fit_pool(simulate(task), is_in_sample=False)).test(MEMBERS[1:]).values) == 2
