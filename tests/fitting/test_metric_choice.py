import numpy as np
import pytest

from ensembler.data.layout import Layout
from ensembler.data.pool import Labels
from ensembler.fitting.metric_choice import choose_metric

ROWS = np.arange(300)


@pytest.mark.parametrize(
    ("task", "y", "target", "has_explicit_task", "expected"),
    [
        ("multiclass", ROWS % 3, "y", False, "accuracy"),
        ("binary", ROWS % 10 == 0, "y", False, "balanced_accuracy"),
        ("multilabel", np.c_[ROWS % 2, ROWS % 3 == 0], "y", False, "f1_macro"),
        ("multitarget", np.c_[ROWS % 3, ROWS % 4], "y", False, "rmse"),
        ("regression", ROWS % 3 / 2, "y", False, "rmse"),
        ("regression", ROWS % 5, "stars", False, "accuracy"),
        ("regression", ROWS % 5, "stars", True, "rmse"),
        ("regression", ROWS % 50, "age", False, "rmse"),
        ("regression", ROWS % 50, "class_id", False, "accuracy"),
        ("regression", ROWS, "label", False, "rmse"),
    ],
)
def test_choose_metric_follows_labels(task, y, target, has_explicit_task, expected):
    assert choose_metric(Labels(task, y), Layout(task=task, target=(target,)), has_explicit_task).name == expected
