"""Heads that are fitted on rows that lack a class."""

import numpy as np
import pytest

from samples import HEADS, make_embeddings, make_task_labels


def fit_and_predict(estimator, task, x, y):
    head = HEADS["sklearn"](estimator=estimator)
    return head.predict(head.fit(x, make_task_labels(task, y), np.ones(len(y)), 0), x, task)


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("estimator", ["DecisionTreeClassifier", "KNeighborsClassifier"])
def test_sklearn_head_predicts_a_constant_label_as_that_constant(estimator, value):
    pool, y = make_embeddings("multilabel", widths=(8,))
    y[:, 1] = value
    np.testing.assert_array_equal(fit_and_predict(estimator, "multilabel", pool["e0"], y)[:, 1], value)


@pytest.mark.parametrize("value", [0, 1])
def test_sklearn_head_predicts_the_only_binary_class(value):
    x = make_embeddings("binary", widths=(8,))[0]["e0"]
    y_pred = fit_and_predict("LogisticRegression", "binary", x, np.full(len(x), value))
    np.testing.assert_array_equal(y_pred, np.full(len(x), value))


def test_sklearn_head_keeps_the_columns_after_an_absent_class():
    pool, y = make_embeddings("multiclass", widths=(8,))
    y[y == 1] = 3
    np.testing.assert_array_equal(fit_and_predict("DecisionTreeClassifier", "multiclass", pool["e0"], y), np.eye(4)[y])
