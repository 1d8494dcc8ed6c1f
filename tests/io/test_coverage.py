"""Rows without a label, and rows that some or all candidates do not predict."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.data.options import LabelOptions
from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError
from ensembler.io.embeddings.pool_loader import load_embedding_pool
from ensembler.io.inference_loader import load_inference_predictions


@pytest.fixture
def save_rows(save, regression):
    def save_candidate_rows(name, rows):
        return save(f"oof/{name}.csv", {"id": regression.ids[rows], "pred": getattr(regression, name)[rows]})

    return save_candidate_rows


@pytest.mark.parametrize("start", [10, 45])
def test_coverage_rows_absent_from_all_files_left_out(save_rows, read, regression, start):
    for name in "ab":
        save_rows(name, regression.shuffle[regression.shuffle >= start])
    dataset = read(metric="rmse")
    assert_allclose(dataset.pool.values, [regression.a[start:], regression.b[start:]])
    assert_array_equal(dataset.labels.y, regression.y[start:])
    assert dataset.ids.to_list() == regression.ids[start:].tolist()
    assert dataset.pool.coverage is None
    assert any(note.startswith(f"Left out (no candidate predicts them): {start} rows") for note in dataset.notes)


@pytest.mark.parametrize("filler", [np.nan, 0])
def test_coverage_unpredicted_rows_hold_mean_of_others(load, three, filler):
    other, partial = three.b[:, [0, 1, 2]] ** 2, three.a.copy()
    other /= other.sum(axis=1, keepdims=True)
    partial[10:20] = filler
    pool = load([partial, three.b, other], three.y).pool
    assert_allclose(pool.values[0][10:20], (three.b + other)[10:20] / 2)
    assert np.flatnonzero(~pool.coverage[0]).tolist() == list(range(10, 20))
    assert pool.coverage[1:] == [None, None]


def test_coverage_pandas_index_selects_rows(load, regression):
    rows = regression.shuffle[:40]
    pool = load({"a": pd.Series(regression.a[rows], index=rows), "b": regression.b}, regression.y, "rmse").pool
    assert_allclose(pool.values[0][pool.coverage[0]], regression.a[np.sort(rows)])


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kept_count", [20, 59])
def test_coverage_truncated_file_rejected(save_rows, read, regression, is_shuffled, kept_count):
    rows = regression.shuffle if is_shuffled else np.arange(60)
    save_rows("a", rows)
    save_rows("b", rows[:kept_count])
    with pytest.raises(InputError, match=rf"b\.csv predicts only {kept_count} of the 60 rows.*--allow-partial"):
        read(metric="rmse")
    assert read(metric="rmse", allow_partial=True).pool.coverage[1].sum() == kept_count


def test_coverage_truncated_file_in_its_own_order_rejected(save_rows, read, regression):
    save_rows("a", np.arange(60))
    save_rows("b", regression.shuffle[:-3])
    with pytest.raises(InputError, match=r"b\.csv predicts only 57 of the 60 rows"):
        read(metric="rmse")


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_coverage_absent_rows_accepted_unless_truncation_explains_them(save_rows, read, regression, is_shuffled):
    rows = regression.shuffle[regression.shuffle >= 12] if is_shuffled else np.flatnonzero(np.arange(60) % 5)
    save_rows("a", np.arange(60))
    save_rows("b", rows)
    assert_array_equal(np.flatnonzero(read(metric="rmse").pool.coverage[1]), np.sort(rows))


def test_coverage_ids_counted_after_dropping_rows_rejected(save, read, regression):
    save("train.csv", {"id": np.arange(60), "target": regression.y})
    for name in "ab":
        save(f"oof/{name}.csv", {"id": np.arange(50), "pred": getattr(regression, name)[10:]})
    with pytest.raises(InputError, match="fits the last 50 rows"):
        read(metric="rmse")


def test_coverage_inverted_partial_candidate_rejected(load, binary):
    with pytest.raises(InputError, match="candidate '1' was read as the probability of '1'"):
        load([binary.a, np.where(np.arange(60) < 15, np.nan, 1 - binary.b)], binary.y)


def test_coverage_folds_renumbered_after_rows_left_out(save, read, regression):
    folds = np.arange(60) // 20
    for name in "ab":
        table = pd.DataFrame({"id": regression.ids, "window": folds, "pred": getattr(regression, name)})
        save(f"oof/{name}.csv", table[20:])
    assert_array_equal(read(metric="rmse", fold="window").labels.folds, folds[20:] - 1)


def test_missing_labels_left_out_with_their_copies(save, read, binary):
    target = np.where(np.arange(60) % 7, np.array(["no", "yes"])[binary.y], "")
    save("train.csv", {"id": binary.ids, "target": target})
    dataset = read(save("a.csv", pd.DataFrame({"id": binary.ids, "target": target, "pred": binary.a})[::-1]))
    assert_array_equal(dataset.labels.y, binary.y[target != ""])
    assert_allclose(dataset.pool.values[0], binary.a[target != ""])


def test_missing_labels_do_not_hide_label_copy(load, regression):
    with pytest.raises(InputError, match="holds the labels themselves"):
        load([regression.y.astype(float)], np.where(np.arange(60) == 3, np.nan, regression.y), "rmse")


def test_missing_labels_left_out_of_embeddings(regression):
    features = np.c_[regression.a, regression.b]
    requirements = MetricRequirements("rmse", frozenset({"regression"}), "probabilities")
    dataset = load_embedding_pool([features], np.r_[np.nan, regression.y[1:]], LabelOptions(), requirements)
    assert_allclose(dataset.pool.values[0], features[1:], rtol=1e-6)


@pytest.mark.parametrize(("metric", "row_count"), [("roc_auc", 58), ("masked_auc", 59)])
def test_missing_label_cells_masked_if_metric_accepts_them(load, metric, row_count):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, (60, 3)).astype(float)
    predictions = 0.3 * y + 0.7 * rng.random((60, 3))
    y[0], y[1, 2] = np.nan, np.nan
    labels = load([predictions], y, metric).labels
    assert len(labels) == row_count
    assert (labels.label_mask is None) if metric == "roc_auc" else np.argwhere(~labels.label_mask).tolist() == [[0, 2]]


@pytest.fixture
def partial_layout(load, regression):
    return load({"a": np.r_[np.nan, regression.a[1:]], "b": regression.b}, regression.y, "rmse").layout


def test_inference_absent_row_of_partial_member_is_nan(partial_layout):
    inputs = {"a": pd.DataFrame({"id": ["y"], "pred": [30.5]}), "b": pd.DataFrame({"id": ["x", "y"], "pred": [1.5, 2]})}
    assert_array_equal(load_inference_predictions(inputs, partial_layout, "ab").values, [[np.nan, 30.5], [1.5, 2]])


@pytest.mark.parametrize(("members", "message"), [("ab", "'b' has a missing"), ("a", r"No member \(a\) has a")])
def test_inference_nan_rejected_without_another_member(partial_layout, members, message):
    with pytest.raises(InputError, match=message):
        load_inference_predictions({"a": [np.nan, 1.0], "b": [np.nan, 1.0]}, partial_layout, members)


def test_inference_nan_rejected_if_all_candidates_lacked_same_rows(load, regression):
    pool = {name: np.r_[np.nan, getattr(regression, name)[1:]] for name in "ab"}
    with pytest.raises(InputError, match="'a' has a missing"):
        load_inference_predictions({"a": [np.nan], "b": [1.0]}, load(pool, regression.y, "rmse").layout, "ab")
