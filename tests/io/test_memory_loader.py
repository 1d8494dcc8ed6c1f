import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.data.options import SubmissionOptions
from ensembler.errors import InputError


def test_pool_order_sorted_for_dict_and_preserved_for_list(load, binary):
    assert load({"b": binary.b, "a": binary.a}, binary.y).pool.names == ("a", "b")
    candidates = [binary.a * scale for scale in np.linspace(0.5, 1, 12)]
    dataset = load(candidates, binary.y)
    assert dataset.pool.names == tuple(map(str, range(12)))
    assert_array_equal(dataset.pool.values, candidates)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_arrays_not_copied(load, three, dtype):
    stacked = np.stack([three.a, three.b]).astype(dtype)
    assert all(np.shares_memory(values, stacked) for values in load(stacked, three.y).pool.values)


def test_plain_arrays_import_no_table_library():
    code = """
import sys
from ensembler.data import options, pool
from ensembler.io import inference_loader, memory_loader, writers
needs = pool.MetricRequirements("accuracy", frozenset(["binary"]), "decisions")
layout = memory_loader.load_prediction_pool([[0.1, 0.8]], [0, 1], options.LabelOptions(), needs).layout
inference_loader.load_inference_predictions([[0.3]], layout, ["0"])
print({"polars", "pandas", "clevercsv"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("container", [jnp.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, np.asfortranarray])
def test_candidate_accepts_array_like(load, three, container):
    assert_allclose(load({"a": container(three.a)}, three.y).pool.values[0], three.a, rtol=1e-6)


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.array,
        pd.Series,
        pd.Categorical,
        pl.Series,
        lambda y: pd.Series(y, dtype="category"),
        lambda y: pl.Series(y, dtype=pl.Categorical),
    ],
)
def test_text_labels_accept_any_container(load, three, container):
    labels = load([three.a], container(np.array(["ant", "bee", "cow"])[three.y].tolist())).labels
    assert labels.classes == ("ant", "bee", "cow")
    assert_array_equal(labels.y, three.y)


def test_array_columns_default_to_sorted_classes(load, three):
    y = np.array(["low", "mid", "high"])[three.y]
    assert load([three.a[:, [2, 0, 1]]], y).labels.classes == ("high", "low", "mid")
    assert_array_equal(load([three.a], y, classes=["low", "mid", "high"]).labels.y, three.y)
    assert load([three.a], three.y.clip(0, 1)).labels.classes == ("0", "1", "2")
    with pytest.raises(InputError, match=r"shape \(60, 2\).*3 columns"):
        load([three.a[:, :2]], y)


@pytest.mark.parametrize("index", ["default", "numbers", "text"])
def test_pandas_frame_aligned_by_index_and_class(load, three, index):
    index = {"default": None, "numbers": three.shuffle * 3, "text": three.ids}[index]
    y = pd.Series(np.array(["ant", "bee", "cow"])[three.y], index)
    frame = pd.DataFrame(three.a, index, ["ant", "bee", "cow"]).iloc[three.shuffle, ::-1]
    weights = pd.Series(np.arange(60.0), index).iloc[::-1]
    dataset = load({"a": frame}, y, weights=weights)
    assert_array_equal(dataset.pool.values[0], three.a)
    assert_array_equal(dataset.labels.weights, np.arange(60))


def test_reset_index_with_shuffled_labels_keeps_row_order(load, binary):
    y = pd.Series(binary.y, binary.shuffle)
    assert_array_equal(load([pd.Series(binary.a)], y).pool.values[0], binary.a)
    assert_array_equal(load([pd.Series(binary.a, binary.shuffle).sort_index()], y).pool.values[0], binary.a)


def test_mismatched_indexes_rejected(load, binary):
    with pytest.raises(InputError, match="1 id missing"):
        load([pd.Series(binary.a, np.arange(11, 71))], pd.Series(binary.y, np.arange(10, 70)))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_matched_by_id_column(load, binary, frame):
    y = frame({"id": binary.ids, "churn": binary.y})
    a = frame({"id": binary.ids[::-1], "churn": binary.a[::-1]})
    assert_array_equal(load({"a": a}, y).pool.values[0], binary.a)


def test_single_frame_gives_candidate_per_column(load, binary):
    dataset = load(pd.DataFrame({"xgb": binary.b, "lgb": binary.a}), binary.y)
    assert dataset.pool.names == ("lgb", "xgb")
    assert_array_equal(dataset.pool.values, [binary.a, binary.b])


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ({}, "no candidates"),
        (np.zeros(2), "must have the shape"),
        ({"a": [[1], [1, 2]]}, "'a' is not a rectangular"),
        ({"a": ["x", "y"]}, "'a' must be an array of numbers"),
        ({"a": None}, "'a' must be"),
    ],
)
def test_invalid_candidates_rejected(load, candidates, message):
    with pytest.raises(InputError, match=message):
        load(candidates, [0, 1])


def test_reversed_numbered_columns_keep_classes(load, three):
    assert_array_equal(load([pd.DataFrame(three.a)[[2, 1, 0]]], three.y).pool.values[0], three.a)


def test_float_index_matches_integer_index(load, binary):
    numbers = binary.shuffle * 3
    a = pd.Series(binary.a, numbers.astype(float)).iloc[::-1]
    assert_array_equal(load([a], pd.Series(binary.y, numbers)).pool.values[0], binary.a)


@pytest.mark.parametrize("container", [np.array, jnp.array, pl.Series, pd.Series, pd.array, pd.Categorical])
def test_boolean_labels_accept_any_container(load, binary, container):
    labels = load([binary.a], container(binary.y == 1)).labels
    assert labels.classes == ("False", "True")
    assert_array_equal(labels.y, binary.y)


@pytest.mark.parametrize("y", [pd.array([0, None, 1]), np.ma.array([0, 1, 1], mask=[0, 1, 0]), pl.Series([0, None, 1])])
def test_missing_label_left_out_in_any_container(load, y):
    assert load([[0.1, 0.2, 0.3]], y).pool.values[0].tolist() == [0.1, 0.3]


def test_stacked_array_with_rows_first_gives_single_error(load, binary):
    with pytest.raises(InputError, match=r"^The array of candidates has the shape \(60, 2\), with the 60 rows first"):
        load(np.stack([binary.a, binary.b], axis=1), binary.y)


@pytest.mark.parametrize("paths", ["runs", "runs/*/oof.*", Path("runs"), ["runs/v2/oof.csv", "runs/v1/oof.npy"]])
def test_paths_accept_in_memory_labels_and_metadata(save, load, binary, paths):
    save("runs/v1/oof.npy", binary.a)
    save("runs/v2/oof.csv", {"id": binary.ids[::-1], "pred": binary.b[::-1]})
    save("runs/v2/submission.csv", {"id": ["x"], "pred": [0.5]})
    dataset = load(paths, pd.Series(binary.y, binary.ids), weights=np.arange(60), groups=np.arange(60) // 2)
    assert dataset.pool.names == ("v1", "v2")
    assert_array_equal(dataset.pool.values, [binary.a, binary.b])
    assert_array_equal([dataset.labels.weights, dataset.labels.groups], [np.arange(60), np.arange(60) // 2])


def test_paths_with_inline_labels_accept_in_memory_groups(save, load, binary):
    dataset = load(save("a.csv", {"y": binary.y, "pred": binary.a}), None, groups=np.arange(60) // 2)
    assert_array_equal([dataset.labels.y, dataset.labels.groups], [binary.y, np.arange(60) // 2])


def test_submission_scale_is_saved_for_arrays(load, regression):
    dataset = load([regression.a], regression.y, "rmse", submission=SubmissionOptions(scale=100))
    assert dataset.layout.submission_scale == 100
