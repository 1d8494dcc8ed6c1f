import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ensembler.errors import InputError
from ensembler.io.formats import limits


@pytest.mark.parametrize(
    ("metric", "columns", "task"),
    [
        ("rmse", 1, "regression"),
        ("kappa", 1, "regression"),
        ("kappa", 3, "multiclass"),
        (None, 1, "regression"),
        (None, 3, "multiclass"),
    ],
)
def test_task_inferred_from_metric_and_column_count(save, read, three, metric, columns, task):
    content = dict(enumerate(three.a.T)) if columns == 3 else {"pred": three.a @ [0, 1, 2]}
    assert read(save("a.csv", content), metric=metric).labels.task == task


@pytest.mark.parametrize(
    ("y", "metric", "message"),
    [
        ([0.5, 1.5, 2.25], "accuracy", "'accuracy' is for.*fractions"),
        (["a", "b", "a"], "rmse", "'rmse' is for.*text for labels"),
        ([1, 1, 1], "accuracy", "a single class, '1', in all 3 rows"),
        ([0, np.inf, 1], "accuracy", r"missing or infinite in 1 row \(2\)"),
        ([None, None, None], "accuracy", "missing in every row"),
        ([], "accuracy", "a label for each row"),
    ],
)
def test_labels_unscorable_rejected(load, y, metric, message):
    with pytest.raises(InputError, match=message):
        load([[0.1, 0.2, 0.3]], y, metric)


def test_task_conflicting_with_metric_or_labels_rejected(load, three):
    with pytest.raises(InputError, match=r"'accuracy'.*--task.*'regression'"):
        load([three.a], three.y, task="regression")
    with pytest.raises(InputError, match=r"--task.*'binary'.*3 classes"):
        load([three.a], three.y, task="binary")


def test_one_hot_array_with_multiclass_task(load, three):
    assert_array_equal(load([three.a], np.eye(3)[three.y], task="multiclass").labels.y, three.y)


def test_classes_sorted_by_value_with_original_text(save, read, three):
    save("train.csv", {"target": np.array(["02", "9", "10"])[three.y]})
    assert read(save("a.npy", three.a)).labels.classes == ("02", "9", "10")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("with_ids", [True, False])
def test_text_labels_with_optional_header(save, read, three, header, with_ids):
    columns = {"image": three.ids} if with_ids else {}
    save("train.csv", columns | {"species": np.array(["ant", "bee", "cow"])[three.y]}, header=header)
    assert_array_equal(read(save("a.npy", three.a)).labels.y, three.y)


def test_target_ambiguous_or_misspelled_rejected(save, read, binary):
    save("train.csv", {"id": binary.ids, "age": 3, "churn": binary.y})
    file = save("a.npy", binary.a)
    with pytest.raises(InputError, match="--target"):
        read(file)
    with pytest.raises(InputError, match="Did you mean 'churn'"):
        read(file, target="chrun")


def test_sample_metadata_read_from_columns(save, read):
    save("train.csv", "y,w,g,f,t\n0,1,b,10,2024-10-01\n1,0.5,a,9,2024-9-30\n0,0,b,10,2023-12-31\n")
    labels = read(save("a.npy", [0.1, 0.8, 0.3]), weight="w", group="g", fold="f", time="t").labels
    assert_array_equal(
        [labels.weights, labels.groups, labels.folds, labels.times],
        [[1, 0.5, 0], [1, 0, 1], [1, 0, 1], [2, 1, 0]],
    )


def test_times_ambiguous_date_rejected(save, read):
    save("train.csv", "y,t\n0,01/02/2024\n1,02/01/2024\n")
    with pytest.raises(InputError, match="'01/02/2024'.*year first"):
        read(save("a.npy", [0.1, 0.8]), time="t")


@pytest.mark.parametrize(
    ("weights", "message"), [([1, -1], "negative"), ([0, 0], "zero in every row"), ([1], "2 labels")]
)
def test_sample_weights_invalid_rejected(load, weights, message):
    with pytest.raises(InputError, match=message):
        load([[0.1, 0.8]], [0, 1], weights=weights)


def test_one_hot_columns_default_to_multiclass(save, read, three):
    names = ["ant", "bee", "cow"]
    save("train.csv", {"id": three.ids, **dict(zip(names, np.eye(3, dtype=int)[three.y].T, strict=True))})
    file = save("a.csv", {"id": three.ids, **dict(zip(names[::-1], three.a.T[::-1], strict=True))})
    dataset = read(file)
    assert_array_equal(dataset.labels.y, three.y)
    assert_array_equal(dataset.pool.values[0], three.a)
    assert read(file, task="multilabel").labels.y.shape == (60, 3)


def test_target_inferred_from_prediction_name(save, read, binary):
    save("train.csv", {"id": binary.ids, "age": binary.b, "churn": binary.y})
    assert_array_equal(read(save("a.csv", {"id": binary.ids, "churn": binary.a})).labels.y, binary.y)
    with pytest.raises(InputError, match="--target"):
        read(save("b.csv", {"id": binary.ids, "age": binary.b, "pred": binary.a}))


def test_fold_column_read_from_candidate(save, read, binary):
    folds = np.arange(60) % 3
    file = save("a.csv", {"id": binary.ids[::-1], "fold": folds[::-1], "pred": binary.a[::-1]})
    assert_array_equal(read(file, fold="fold").labels.folds, folds)


def test_labels_stray_cell_reported(save, read, binary):
    save("train.csv", {"target": [*binary.y[:-1], "#REF!"]})
    with pytest.raises(InputError, match=r"train\.csv has the label '#REF!' only in row 60"):
        read(save("a.npy", binary.a))


def test_times_text_ordered_as_dates(load):
    assert load([[0.1, 0.8]], [0, 1], times=["2024-10-1", "2024-9-30"]).labels.times.tolist() == [1, 0]
    with pytest.raises(InputError, match="year first"):
        load([[0.1, 0.8]], [0, 1], times=["10/1/2024", "9/30/2024"])


def test_classes_over_limit_rejected(load):
    row_count = limits.MAX_CLASSES + 1
    with pytest.raises(InputError, match="more than 25,000 classes"):
        load([np.zeros(row_count)], np.arange(row_count))


@pytest.mark.parametrize("index", [True, False])
def test_labels_with_default_pandas_header(save, read, three, index):
    save("train.csv", three.y, index=index)
    dataset = read(save("a.csv", three.a, index=index))
    assert_array_equal(dataset.labels.y, three.y)
    assert_array_equal(dataset.pool.values[0], three.a)


def test_one_hot_labels_reordered_by_classes(load, three):
    dataset = load([three.a[:, [2, 0, 1]]], np.eye(3)[three.y], task="multiclass", classes=(2, 0, 1))
    assert np.array(dataset.labels.classes)[dataset.labels.y].tolist() == list(map(str, three.y))
