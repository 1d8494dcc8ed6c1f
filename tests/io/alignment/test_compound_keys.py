"""Keys of several columns, and shared columns that contradict the order by position."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ensembler
from ensembler.cli import main
from ensembler.errors import InputError
from ensembler.io.alignment import id_index

FAST_OPTIONS = {"metric": "rmse", "search": "greedy_blend", "holdout": 0}


@pytest.fixture
def sales(save):
    """12 stores x 5 days, with the labels in train.csv."""
    rng = np.random.default_rng(0)
    keys = pd.DataFrame({"store": np.repeat(np.arange(12), 5), "day": np.tile(pd.date_range("2024", periods=5), 12)})
    y, test_y = rng.normal(size=(2, 60))
    save("train.csv", keys.assign(sales=y))
    test_keys = keys.assign(day=keys.day + pd.Timedelta(days=5))
    oof, test = y + 0.2 * rng.normal(size=(2, 60)), test_y + 0.2 * rng.normal(size=(2, 60))
    return SimpleNamespace(keys=keys, test_keys=test_keys, y=y, oof=oof, test=test, shuffle=rng.permutation(60))


def save_pool(save, sales, key_count=2):
    for index, name in enumerate("ab"):
        order = sales.shuffle if index else np.arange(60)
        save(f"runs/oof_{name}.csv", sales.keys.assign(pred=sales.oof[index]).iloc[order])
        save(f"runs/test_{name}.csv", sales.test_keys.iloc[:, :key_count].assign(pred=sales.test[index]).iloc[order])


def compute_expected(result, sales):
    return result.weights["oof_a"] * sales.test[0] + result.weights["oof_b"] * sales.test[1]


@pytest.mark.parametrize("id_option", [None, ("store", "day"), ("day", "store")])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_oof_rows_joined_on_compound_key(save, read, sales, id_option, suffix):
    frame = sales.keys.assign(pred=sales.oof[0]).iloc[sales.shuffle, ::-1].reset_index(drop=True)
    dataset = read(save(f"a.{suffix}", frame), metric="rmse", id=id_option)
    assert_allclose(dataset.pool.values[0], sales.oof[0])


def test_compound_key_matches_each_column_by_value(save, read, sales):
    frame = sales.keys.assign(store=sales.keys.store.map("{:03}".format), pred=sales.oof[0]).iloc[sales.shuffle]
    assert_allclose(read(save("a.csv", frame), metric="rmse").pool.values[0], sales.oof[0])


def test_compound_key_with_two_rows_per_id(save, read, sales):
    keys = pd.DataFrame({"id": np.arange(60) // 2, "side": ["left", "right"] * 30})
    save("train.csv", keys.assign(target=sales.y))
    file = save("a.csv", keys.assign(pred=sales.oof[0]).iloc[sales.shuffle])
    assert_allclose(read(file, metric="rmse").pool.values[0], sales.oof[0])


def test_compound_key_aligns_fold_files(save, read, sales):
    for fold in range(3):
        save(f"oof/m_{fold}.csv", sales.keys.assign(pred=sales.oof[0]).iloc[fold::3])
    assert_allclose(read(metric="rmse").pool.values, sales.oof[:1])


def test_compound_key_reports_missing_row(save, read, sales):
    with pytest.raises(InputError, match=r"1 id missing \(0/2024-01-01\) and 1 extra id"):
        table = sales.keys.assign(pred=sales.oof[0])
        table.iloc[0, 0] = 999
        read(save("a.csv", table), metric="rmse", id=tuple(sales.keys))


def test_compound_key_aligns_candidate_fold_column(save, read, sales):
    file = save("a.csv", sales.keys.assign(part=np.arange(60) % 4, pred=sales.oof[0]).iloc[sales.shuffle])
    assert_array_equal(read(file, metric="rmse", fold="part").labels.folds, np.arange(60) % 4)


def test_compound_key_written_to_every_output(save, sales):
    save_pool(save, sales)
    flags = ["--labels", "train.csv", "--metric", "rmse", "--id", "store", "--id", "day"]
    assert main(["blend", "runs", "--test", "runs", "--search", "greedy_blend", "--out", "out", *flags]) == 0
    assert main(["predict", "out", "runs", "--out", "out.csv"]) == 0
    expected = {"out/oof.csv": sales.keys, "out/held_out.csv": sales.keys}
    for path in ("out/oof.csv", "out/held_out.csv", "out/submission.csv", "out.csv"):
        keys = pd.read_csv(path, parse_dates=["day"])[["store", "day"]].sort_values(["store", "day"])
        assert_array_equal(keys, expected.get(path, sales.test_keys))


def test_submission_follows_sample_with_compound_key(save, sales):
    save_pool(save, sales)
    save("sample.csv", sales.test_keys.assign(sales=0.0).iloc[::-1])
    result = ensembler.blend(
        "runs", "train.csv", test="runs", sample_submission="sample.csv", out="out", **FAST_OPTIONS
    )
    assert_allclose(pd.read_csv("out/submission.csv").sales, compute_expected(result, sales)[::-1])


def test_predict_joins_frames_on_inferred_key(sales):
    result = ensembler.blend({"oof_a": sales.oof[0], "oof_b": sales.oof[1]}, sales.y, **FAST_OPTIONS)
    first, second = (sales.test_keys.assign(pred=values) for values in sales.test)
    new = {"oof_a": first, "oof_b": second.iloc[sales.shuffle].reset_index(drop=True)}
    assert_allclose(result.predict(new), compute_expected(result, sales))


def test_test_files_rejected_when_partial_key_contradicts_position(save, sales):
    save_pool(save, sales, key_count=1)
    with pytest.raises(InputError, match=r"test_b\.csv has the values of 'store' in another order"):
        ensembler.blend("runs", "train.csv", test="runs", **FAST_OPTIONS)


def test_candidates_rejected_when_partial_keys_disagree_without_label_ids(save, read, sales):
    for name, order in (("a", np.arange(60)), ("b", sales.shuffle)):
        save(f"oof/{name}.csv", sales.keys[["store"]].assign(pred=sales.oof[0]).iloc[order])
    with pytest.raises(InputError, match=r"b\.csv and .*a\.csv have the values of 'store' in another order"):
        read(labels=save("y.npy", sales.y), metric="rmse")


def test_regenerated_row_counter_rejected(save, read, sales):
    save("train.csv", sales.keys.assign(id=range(60), sales=sales.y))
    frame = sales.keys.assign(pred=sales.oof[0]).iloc[sales.shuffle].assign(id=range(60))
    with pytest.raises(InputError, match="in another order"):
        read(save("a.csv", frame), metric="rmse", target="sales")


def test_shuffled_row_numbers_rejected_without_label_ids(save, read, sales):
    file = save("a.csv", pd.DataFrame({"row": range(60), "pred": sales.oof[0]}).iloc[sales.shuffle])
    with pytest.raises(InputError, match="sorted by its row numbers in 'row'"):
        read(file, labels=save("y.npy", sales.y), metric="rmse")


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_encoded_column_checked_by_one_to_one_mapping(save, inspect, sales, is_shuffled):
    save("train.csv", {"store": sales.keys.store.map("store {}".format), "target": sales.y})
    frame = sales.keys[["store"]].assign(pred=sales.oof[0])
    errors = inspect(save("a.csv", frame.iloc[sales.shuffle] if is_shuffled else frame), metric="rmse").errors
    assert ["'store' in another order" in error for error in errors] == [True] * is_shuffled


def test_imputed_feature_does_not_contradict_position(save, read, sales):
    features = pd.DataFrame({"age": np.arange(60) // 2, "rooms": np.arange(60) % 2})
    save("train.csv", features.assign(age=features.age.mask(features.index == 7), target=sales.y))
    assert_allclose(read(save("a.csv", features.assign(pred=sales.oof[0])), metric="rmse").pool.values[0], sales.oof[0])


def test_per_model_rank_column_is_not_a_key(sales):
    result = ensembler.blend({"oof_a": sales.oof[0], "oof_b": sales.oof[1]}, sales.y, **FAST_OPTIONS)
    frames = [pd.DataFrame({"pred": values, "rank": values.argsort().argsort()}) for values in sales.test]
    assert_allclose(result.predict(frames), compute_expected(result, sales))


@pytest.mark.parametrize("empty_count", [60, 45])
def test_empty_ids_in_labels_rejected(save, read, binary, empty_count):
    save("train.csv", {"id": np.where(np.arange(60) < empty_count, "", binary.ids), "target": binary.y})
    with pytest.raises(InputError, match=rf"train\.csv has no id in {empty_count} rows"):
        read(save("a.csv", {"id": binary.ids[binary.shuffle], "pred": binary.a[binary.shuffle]}))


def test_embeddings_joined_on_compound_key(save, sales):
    features = pd.DataFrame(sales.oof.T).add_prefix("f")
    test = pd.concat([sales.test_keys, pd.DataFrame(sales.test.T).add_prefix("f")], axis=1)
    save("train/a.csv", pd.concat([sales.keys, features], axis=1).iloc[sales.shuffle])
    save("test/a.csv", test.iloc[sales.shuffle])
    save("sample.csv", sales.test_keys.assign(sales=0.0))
    options = {"metric": "rmse", "holdout": 0, "id": ["store", "day"], "target": "sales"}
    ensembler.concat("train", "train.csv", test="test", sample_submission="sample.csv", out="out", **options)
    expected = ensembler.concat([sales.oof.T], sales.y, metric="rmse", holdout=0).predict([sales.test.T])
    assert_allclose(pd.read_csv("out/submission.csv").sales, expected, atol=1e-5)


@pytest.mark.parametrize("labels_form", ["file", "series"])
def test_multi_index_joined_by_level_names(load, sales, labels_form):
    index = pd.MultiIndex.from_frame(sales.keys)
    y = "train.csv" if labels_form == "file" else pd.Series(sales.y, index)
    candidate = pd.Series(sales.oof[0], index).iloc[sales.shuffle].swaplevel()
    weights = pd.Series(np.arange(1.0, 61), index).iloc[::-1]
    dataset = load({"a": candidate}, y, "rmse", weights=weights)
    assert_allclose([dataset.pool.values[0], dataset.labels.weights], [sales.oof[0], np.arange(1, 61)])


def test_id_index_orders_hashes_that_differ_only_in_low_bits(monkeypatch):
    monkeypatch.setattr(id_index, "hash_columns", lambda columns: columns[0].cast(pl.UInt64))
    index = id_index.IdIndex(pl.Series(["2", "0", "1"]), "labels")
    assert index.find_order(pl.Series(["1", "2", "0"]), "candidate").tolist() == [1, 2, 0]
