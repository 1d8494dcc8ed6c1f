import polars as pl
import pytest

from ensembler.data.layout import Layout
from ensembler.data.options import LabelOptions
from ensembler.io.formats.table import Table
from ensembler.io.tabular.evaluation_labels import read_test_labels
from samples import METRICS


def read_labels(columns, task="multiclass", classes=("a", "b", "c"), target=("label",)):
    table = Table("test.csv", tuple(columns), [pl.Series(values) for values in columns.values()])
    requirements = METRICS["rmse" if task == "regression" else "accuracy"]().requirements
    return read_test_labels(table, Layout(task=task, classes=classes, target=target), LabelOptions(), requirements)


@pytest.mark.parametrize(
    ("values", "task", "classes", "expected"),
    [
        (["c", "a", "c"], "multiclass", ("a", "b", "c"), [2, 0, 2]),
        (["yes", "no"], "binary", ("yes", "no"), [0, 1]),
        ([10, 2], "multiclass", ("1", "2", "10"), [2, 1]),
        (["1.0", "0.0"], "binary", ("0", "1"), [1, 0]),
        ([3, 5], "regression", (), [3, 5]),
        (["a c", "c"], "multilabel", ("a", "b", "c"), [[1, 0, 1], [0, 0, 1]]),
    ],
)
def test_read_test_labels_uses_training_encoding(values, task, classes, expected):
    labels, notes = read_labels({"id": [1] * len(values), "label": values}, task, classes)
    assert labels.y.tolist() == expected and not notes


def test_read_test_labels_without_target_column_is_silent():
    assert read_labels({"text": ["a", "b"]}) == (None, [])


def test_read_test_labels_with_unknown_class_names_it():
    labels, (note,) = read_labels({"label": ["a", "zebra"]})
    assert labels is None and "no training row has: zebra" in note


def test_read_test_labels_gives_missing_label_no_weight():
    labels, (note,) = read_labels({"label": ["a", None, "b"]})
    assert labels.weights.tolist() == [1, 0, 1] and "1 test row" in note
