import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator, check_sample_weight_equivalence_on_dense_data
from sklearn.utils.validation import has_fit_parameter

import ensembler
from ensembler import estimators
from ensembler.errors import InputError
from ensembler.testing.synthetic_data import make_embeddings, make_predictions

CLASSIFIERS = [("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(random_state=0))]
REGRESSORS = [("linear", Ridge()), ("tree", DecisionTreeRegressor(random_state=0))]


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # from scikit-learn's label check
@pytest.mark.parametrize("name", estimators.__all__)
def test_estimator_passes_scikit_learn_checks(name):
    arguments = [CLASSIFIERS if "Classifier" in name else REGRESSORS] if "Stacking" in name else []
    # scikit-learn exempts its own forests and cross-validated estimators from this check for the same reason.
    expected_failures = {"check_sample_weight_equivalence_on_dense_data": "bootstraps and folds are drawn by row"}
    check_estimator(getattr(estimators, name)(*arguments), on_skip=None, expected_failed_checks=expected_failures)


@pytest.mark.parametrize(
    ("task", "metric"), [("binary", "log_loss"), ("multiclass", "log_loss"), ("regression", "rmse")]
)
def test_blend_estimator_matches_function_for_every_layout(task, metric):
    (pool, y), sample_weight = make_predictions(task), np.arange(120) % 3
    expected = ensembler.blend(pool, y, metric=metric, holdout=0, sample_weight=sample_weight)
    estimator_class = estimators.BlendRegressor if task == "regression" else estimators.BlendClassifier
    layouts = [pool.swapaxes(0, 1), pool.swapaxes(0, 1).reshape(120, -1)]
    for x in layouts + [np.stack([1 - pool.T, pool.T], axis=2).reshape(120, -1)] * (task == "binary"):
        fitted = estimator_class().fit(x, y, sample_weight=sample_weight)
        assert fitted.weights_ == expected.weights
        y_pred = getattr(fitted, "predict_proba", fitted.predict)(x)
        np.testing.assert_allclose(y_pred[:, 1] if task == "binary" else y_pred, expected.predict(pool))


def test_blend_classifier_keeps_column_names_and_class_values():
    pool, y = make_predictions("binary")
    frame, labels = pd.DataFrame(pool.T, columns=list("abcdef")), np.array(["no", "yes"])[y]
    fitted = estimators.BlendClassifier(holdout=2).fit(frame, labels)
    assert set(fitted.weights_) <= set("abcdef") and fitted.result_.classes == ("no", "yes")
    assert fitted.score(frame, labels) > 0.8 and fitted.result_.held_out.verdict == "gain"


def test_concat_classifier_matches_function_and_cross_validates():
    pool, y = make_embeddings("multiclass")
    x, model = (
        np.hstack(list(pool.values())),
        estimators.ConcatClassifier(widths={name: values.shape[1] for name, values in pool.items()}),
    )
    expected = ensembler.concat(pool, y, metric="log_loss", holdout=0)
    np.testing.assert_allclose(model.fit(x, y).predict_proba(x), expected.predict(pool), atol=1e-6)
    assert cross_val_score(model, x, y, cv=2).min() > 0.6
    with pytest.raises(ensembler.EnsemblerError, match="X has 55 columns"):
        model.fit(x[:, 1:], y)


def test_stacking_classifier_blends_oof_predictions():
    x, y = load_wine(return_X_y=True)
    x, models = (x - x.mean(axis=0)) / x.std(axis=0), [*CLASSIFIERS, ("bayes", GaussianNB())]
    oof = {name: cross_val_predict(model, x, y, method="predict_proba") for name, model in models}
    expected = ensembler.blend(oof, y, metric="log_loss", search="greedy_blend", holdout=0)
    fitted = estimators.StackingBlendClassifier(models, search="greedy_blend").fit(x, y)
    assert fitted.weights_ == expected.weights
    refitted = {name: model.predict_proba(x) for name, model in fitted.named_estimators_.items()}
    np.testing.assert_allclose(fitted.predict_proba(x), expected.predict(refitted))
    assert estimators.StackingBlendClassifier([("svm", LinearSVC()), *models]).fit(x, y).score(x, y) > 0.95


def fit_estimator(name, task, convert_labels=np.asarray, sample_weight=None, **params):
    """Fits any of the estimators on the sample predictions, which also serve as features."""
    pool, y = make_predictions(task)
    x = pool.swapaxes(0, 1).reshape(len(y), -1)
    arguments = [CLASSIFIERS if "Classifier" in name else REGRESSORS] if "Stacking" in name else []
    return getattr(estimators, name)(*arguments, **params).fit(x, convert_labels(y), sample_weight)


@pytest.mark.parametrize("classes", [[-1, 7], [False, True], ["0", "1"], [1.0, 2.0]])
@pytest.mark.parametrize("name", [name for name in estimators.__all__ if "Classifier" in name])
def test_classifier_metric_gets_labels_of_the_given_type(name, classes):
    seen = set()

    def record_labels(y_true, y_pred):
        seen.update(map(repr, np.unique(np.r_[y_true, y_pred]).tolist()))
        return np.mean(y_true == y_pred)

    metric = ensembler.Function(record_labels, reads="decisions")
    fit_estimator(name, "binary", lambda y: pd.Series(np.array(classes)[y], dtype="category"), metric=metric)
    assert seen == set(map(repr, classes))


def test_blend_classifier_accepts_f1_score_on_integer_labels():
    pool, y = make_predictions("binary")
    fitted = estimators.BlendClassifier(metric=f1_score).fit(pool.T, y)
    assert fitted.result_.search_score == f1_score(y, fitted.predict(pool.T))


def test_stacking_classifier_predicts_the_given_labels():
    (pool, y), classes = make_predictions("binary"), np.array(["no", "yes"])
    assert estimators.StackingBlendClassifier(CLASSIFIERS).fit(pool.T, classes[y]).score(pool.T, classes[y]) > 0.8


@pytest.mark.parametrize("name", estimators.__all__)
def test_fit_names_sample_weight(name):
    assert has_fit_parameter(getattr(estimators, name), "sample_weight")


@pytest.mark.parametrize("parameter", ["groups", "folds", "times"])
def test_fit_names_and_forwards_split_parameter(parameter):
    (pool, y), metadata = make_predictions("regression"), {parameter: np.arange(120) // 20}
    expected = ensembler.blend(pool, y, metric="rmse", search="greedy_blend", holdout=2, **metadata)
    fitted = estimators.BlendRegressor(search="greedy_blend", holdout=2).fit(pool.T, y, **metadata)
    assert has_fit_parameter(fitted, parameter)
    assert fitted.result_.held_out.ensemble == pytest.approx(expected.held_out.ensemble)


def test_fit_ignores_groups_routed_to_a_splitter():
    (pool, y), model = make_predictions("regression"), estimators.BlendRegressor(search="greedy_blend")
    with config_context(enable_metadata_routing=True):
        assert cross_val_score(model, pool.T, y, cv=GroupKFold(2), params={"groups": np.arange(120) % 4}).min() > 0


@pytest.mark.parametrize("name", [name for name in estimators.__all__ if "Regressor" in name])
def test_fit_weights_the_search_score(name):
    y, sample_weight = make_predictions("regression")[1], np.linspace(0.1, 3, 120)
    result = fit_estimator(name, "regression", sample_weight=sample_weight, metric="mse").result_
    assert result.search_score == pytest.approx(np.average((result.oof - y) ** 2, weights=sample_weight))


def test_blend_regressor_without_bootstraps_equates_weights_with_repeated_rows():
    check_sample_weight_equivalence_on_dense_data("BlendRegressor", estimators.BlendRegressor(search="greedy_blend"))


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.parametrize("model", [LinearSVC(), LogisticRegression()])
def test_stacking_classifier_accepts_a_class_absent_from_a_fold(model):
    pool, y = make_embeddings("multiclass", widths=(8,), noise=0.2)
    rows = (y != 1) | (np.arange(len(y)) < 30)
    x, y = (pool["e0"][rows] - pool["e0"].mean(axis=0)) / pool["e0"].std(axis=0), y[rows]
    fitted = estimators.StackingBlendClassifier([("model", model)], cv=KFold(3)).fit(x, y)
    assert fitted.score(x[y != 1], y[y != 1]) > 0.9


def test_stacking_classifier_keeps_estimators_of_different_widths_apart():
    pool, y = make_embeddings("multiclass", widths=(8,))
    models = [("pairwise", SVC(decision_function_shape="ovo")), ("bayes", GaussianNB())]
    fitted = estimators.StackingBlendClassifier(models).fit(pool["e0"], y)
    columns = fitted.transform(pool["e0"])[:, fitted.final_estimator_.columns_["bayes"]]
    np.testing.assert_allclose(columns[:, :4], fitted.named_estimators_["bayes"].predict_proba(pool["e0"]))


@pytest.mark.parametrize(("task", "message"), [("multiclass", "order 1, 2, 3, 0"), ("binary", "1 minus its values")])
def test_blend_classifier_rejects_columns_in_another_class_order(task, message):
    pool, y = make_predictions(task, rows=400)
    pool[2] = pool[2][:, [1, 2, 3, 0]] if task == "multiclass" else 1 - pool[2]
    with pytest.raises(InputError, match=f"candidate '2'.*{message}"):
        estimators.BlendClassifier().fit(pool.swapaxes(0, 1), y)


@pytest.mark.parametrize(
    ("name", "task"),
    [("BlendRegressor", "regression"), ("BlendClassifier", "multiclass"), ("ConcatClassifier", "binary")],
)
def test_fit_rejects_a_copy_of_the_labels(name, task):
    pool, y = make_predictions(task)
    pool[3] = np.eye(4)[y] if task == "multiclass" else y
    with pytest.raises(InputError, match="holds the labels themselves"):
        getattr(estimators, name)().fit(pool.swapaxes(0, 1), y)


def test_fit_rejects_a_rescaled_copy_of_the_labels():
    pool, y = make_predictions("regression")
    pool[3] = 2 * y + 1
    with pytest.raises(InputError, match="candidate '3'.*or a function of them"):
        estimators.BlendRegressor().fit(pool.T, y)


def test_concat_regressor_accepts_unique_integer_targets():
    x = np.random.default_rng(0).normal(size=(60, 4))
    assert estimators.ConcatRegressor().fit(x, np.arange(60)).weights_


@pytest.mark.parametrize("columns", [list("abcdef"), range(6)])
@pytest.mark.parametrize("model", [estimators.BlendRegressor(), estimators.StackingBlendRegressor(REGRESSORS)])
def test_predict_rejects_reordered_columns(model, columns):
    pool, y = make_predictions("regression")
    frame = pd.DataFrame(pool.T, columns=columns)
    model.fit(frame, y)
    with pytest.raises(ValueError, match="same order|`fit` had them as"):
        model.predict(frame.iloc[:, ::-1])


def test_fit_rejects_labels_in_another_index_order():
    pool, y = make_predictions("regression")
    with pytest.raises(InputError, match="different orders"):
        estimators.BlendRegressor().fit(pd.DataFrame(pool.T), pd.Series(y).iloc[::-1])


def test_predict_rejects_logits_after_a_fit_on_probabilities():
    pool, y = make_predictions("binary")
    with pytest.raises(InputError, match="not probabilities"):
        estimators.BlendClassifier().fit(pool.T, y).predict(np.log(pool.T / (1 - pool.T)))


def test_fit_rejects_kappa_on_unordered_class_names():
    names = np.array(["none", "mild", "moderate", "severe"])
    with pytest.raises(InputError, match="Encode y as integers"):
        fit_estimator("BlendClassifier", "multiclass", names.__getitem__, metric="quadratic_kappa")
