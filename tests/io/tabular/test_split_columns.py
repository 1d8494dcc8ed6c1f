import numpy as np
import pytest
from numpy.testing import assert_array_equal

ROW_INDICES = np.arange(60)


@pytest.fixture
def read_labels(save, read, binary):
    def read_labels(columns, **options):
        save("train.csv", {"id": binary.ids, **columns, "target": binary.y})
        return read(save("a.npy", binary.a), **options).labels

    return read_labels


@pytest.mark.parametrize("name", ["fold", "kfold", "CV Fold", "fold_id"])
def test_fold_column_used_by_default(read_labels, name):
    assert_array_equal(read_labels({name: ROW_INDICES % 4 + 1}).folds, ROW_INDICES % 4)


@pytest.mark.parametrize("name", ["group", "group_id", "PatientID", "subject"])
def test_group_column_used_by_default(read_labels, name):
    assert_array_equal(read_labels({name: [f"p{index // 6}" for index in ROW_INDICES]}).groups, ROW_INDICES // 6)


@pytest.mark.parametrize("columns", [{"group": ROW_INDICES % 2}, {"age_group": ROW_INDICES % 10}])
def test_category_column_not_used_as_groups(read_labels, columns):
    assert read_labels(columns).groups is None


def test_split_columns_ignored_on_request(read_labels):
    labels = read_labels({"fold": ROW_INDICES // 12, "group": ROW_INDICES // 6}, ignore_split_columns=True)
    assert (labels.folds, labels.groups) == (None, None)


def test_inferred_groups_replace_inferred_folds_that_split_them(read_labels):
    labels = read_labels({"fold": ROW_INDICES % 5, "group": ROW_INDICES // 6})
    assert (labels.folds, labels.groups.max()) == (None, 9)


def test_named_time_column_replaces_inferred_folds(read_labels):
    labels = read_labels({"fold": ROW_INDICES % 5, "week": ROW_INDICES}, time="week")
    assert (labels.folds, labels.times.max()) == (None, 59)
