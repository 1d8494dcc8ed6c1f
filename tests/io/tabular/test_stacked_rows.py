import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ensembler.errors import InputError
from ensembler.io.inference_loader import load_inference_predictions


@pytest.fixture
def long_table(save, regression):
    """Two models' forecasts by store and day, with the labels in train.csv too."""
    rows = pd.DataFrame({"store": np.arange(60) // 10, "day": np.arange(60) % 10, "target": regression.y})
    save("train.csv", rows)
    return pd.concat([rows.assign(model=name, pred=getattr(regression, name)) for name in "ab"], ignore_index=True)


@pytest.mark.parametrize("labels", [None, "train.csv", "oof.csv"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_long_format_gives_candidate_per_model(save, read, long_table, regression, labels, is_shuffled):
    table = long_table.sample(frac=1, random_state=0) if is_shuffled else long_table
    dataset = read(save("oof.csv", table, index=True), labels, "rmse")
    rows = [10 * int(store) + int(day) for store, day in dataset.ids.struct.unnest().rows()]
    assert dataset.pool.names == ("a", "b")
    assert_allclose(
        [dataset.labels.y, *dataset.pool.values], np.array([regression.y, regression.a, regression.b])[:, rows]
    )


@pytest.mark.parametrize("labels", [None, "train.csv"])
def test_long_format_without_key_matched_by_position(save, read, long_table, regression, labels):
    dataset = read(save("oof.csv", long_table[["model", "target", "pred"]]), labels, "rmse")
    assert_allclose(dataset.pool.values, [regression.a, regression.b])


def test_long_format_labels_are_union_of_models(save, read, long_table):
    dataset = read(save("oof.csv", long_table.drop([0, 1, 70])), None, "rmse")
    assert [int(mask.sum()) for mask in dataset.pool.coverage] == [58, 59]
    assert len(dataset.labels) == 60


def test_long_format_frame_read_and_predicted(load, long_table, regression):
    table = long_table.rename(columns={"model": "setup"})
    dataset = load(table, None, "rmse", model_column="setup")
    inputs = load_inference_predictions(table.drop(columns="target"), dataset.layout, ["b", "a"])
    assert_allclose(inputs.values, [regression.b, regression.a])


def test_long_format_test_file_paired_by_model(save, read, long_table):
    test = save(
        "test.csv", {"store": 1, "day": [11, 12, 12, 11], "model": list("bbaa"), "pred": [41.5, 42.5, 52.5, 51.5]}
    )
    inputs = read(save("oof.csv", long_table), metric="rmse", test=test).test(["b", "a"])
    assert_allclose(inputs.values, [[41.5, 42.5], [51.5, 52.5]])


@pytest.mark.parametrize("key", [{"id": np.arange(60)}, {"day": np.arange(60) % 30}])
def test_feature_named_model_does_not_split_rows(save, read, regression, key):
    table = {**key, "model": np.repeat(["sedan", "van"], 30), "target": regression.y, "pred": regression.a}
    assert_allclose(read(save("oof.csv", table), None, "rmse").pool.values, [regression.a])


def test_model_column_absent_from_all_candidates_rejected(save, read, regression):
    with pytest.raises(InputError, match="No candidate has setup, which --model-column"):
        read(save("a.npy", regression.a), metric="rmse", model_column="setup")


@pytest.mark.parametrize("labels", [None, "train.csv"])
@pytest.mark.parametrize("columns", [{"repeat": np.arange(120) // 60}, {"fold": np.arange(120) // 20}])
def test_repeats_averaged(save, read, regression, columns, labels):
    rows = np.r_[np.arange(60), regression.shuffle]
    predictions = np.r_[regression.a, regression.b[regression.shuffle]]
    table = {"id": regression.ids[rows], **columns, "target": regression.y[rows], "pred": predictions}
    assert_allclose(read(save("oof.csv", table), labels, "rmse").pool.values, [(regression.a + regression.b) / 2])


def test_repeats_with_every_row_in_each_fold_rejected(save, read, regression):
    table = {"id": np.tile(regression.ids, 2), "fold": np.arange(120) // 60, "pred": np.r_[regression.a, regression.b]}
    with pytest.raises(InputError, match="60 repeated ids"):
        read(save("oof.csv", table), metric="rmse")


def test_long_format_with_one_missing_label_still_split(save, read, long_table):
    dataset = read(
        save("oof.csv", long_table.assign(target=long_table.target.mask(long_table.index == 0))), None, "rmse"
    )
    assert (dataset.pool.names, len(dataset.labels)) == (("a", "b"), 59)
