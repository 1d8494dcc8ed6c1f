import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ensembler.errors import InputError


@pytest.mark.parametrize("name", ["id", " ID ", "image", "Unnamed: 0"])
def test_id_column_with_any_name(save, read, binary, name):
    frame = pd.DataFrame({"pred": binary.a, name: binary.ids}).iloc[binary.shuffle]
    dataset = read(save("a.csv", frame))
    assert_array_equal(dataset.pool.values[0], binary.a)
    assert dataset.ids.to_list() == binary.ids.tolist()


@pytest.mark.parametrize("names", [("customer", "customer"), ("customer", "client")])
@pytest.mark.parametrize("spelling", ["{}", "{}.0", "{:05}", "{:.6e}"])
def test_numeric_ids_matched_by_value(save, read, binary, names, spelling):
    numbers = np.arange(600, 660)
    save("train.csv", {"age": numbers % 7, names[0]: numbers, "target": binary.y})
    frame = pd.DataFrame({"pred": binary.a, names[1]: [spelling.format(number) for number in numbers]})
    assert_array_equal(read(save("a.csv", frame.iloc[binary.shuffle])).pool.values[0], binary.a)


def test_ids_distinct_by_padding_or_beyond_float_precision(save, read):
    save("train.csv", "id,y\n007,0\n7,1\n9007199254740993,0\n9007199254740992,1\n")
    file = save("a.csv", "id,p\n7,.2\n9007199254740992,.4\n007,.1\n9007199254740993,.3\n")
    assert read(file).pool.values[0].tolist() == [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("abc", "only 3 of the 4 rows.*truncated"),
        ("abcde", r"1 extra id \(e\)"),
        ("abcx", r"1 id missing \(d\) and 1 extra id \(x\)"),
        ("abcc", "1 repeated id: c"),
        ("wxyz", "no id in common"),
    ],
)
def test_mismatched_ids_reported(save, read, ids, message):
    save("train.csv", {"id": list("abcd"), "y": [0, 1, 0, 1]})
    with pytest.raises(InputError, match=rf"a\.csv.*{message}"):
        read(save("a.csv", {"id": list(ids), "p": 0.5}))


def test_repeated_label_ids_rejected(save, read):
    save("train.csv", {"id": list("abcc"), "y": [0, 1, 0, 1]})
    with pytest.raises(InputError, match=r"train\.csv has 1 repeated id: c"):
        read(save("a.npy", np.full(4, 0.5)))


def test_rows_without_ids_matched_by_position(save, read, binary):
    dataset = read(save("a.csv", {"pred": binary.a}, index=True))
    assert_array_equal(dataset.pool.values[0], binary.a)
    assert any("the labels' row order" in note for note in dataset.notes)
    with pytest.raises(InputError, match=r"a\.npy has 59 rows, but .*train\.csv has 60"):
        read(save("a.npy", binary.a[1:]))


def test_candidate_only_ids_require_one_order(save, read, binary):
    labels = save("y.npy", binary.y)
    save("oof/a.csv", {"id": binary.ids, "pred": binary.a})
    save("oof/b.csv", {"id": binary.ids, "pred": binary.b})
    assert_array_equal(read(labels=labels).pool.values, [binary.a, binary.b])
    save("oof/b.csv", {"id": binary.ids[::-1], "pred": binary.b[::-1]})
    with pytest.raises(InputError, match=r"b\.csv and .*a\.csv.*another order"):
        read(labels=labels)


def test_pandas_index_used_unless_stale(save, read, binary):
    shuffled = save("a.csv", pd.DataFrame({"pred": binary.a}).iloc[binary.shuffle], index=True)
    stale = save("b.csv", pd.DataFrame({"pred": binary.a}, index=binary.shuffle), index=True)
    assert_array_equal(read(shuffled).pool.values[0], binary.a)
    assert_array_equal(read(stale).pool.values[0], binary.a)


@pytest.mark.parametrize("name", ["target", "y_true"])
def test_label_copy_mismatch_rejected(save, read, binary, name):
    corrupted_labels = np.where(np.arange(60) == 3, 1 - binary.y, binary.y)
    frame = pd.DataFrame({"id": binary.ids, name: corrupted_labels, "pred": binary.a}).iloc[binary.shuffle]
    with pytest.raises(InputError, match=rf"a\.csv disagrees.*1 row \(ids {binary.ids[3]}\)"):
        read(save("a.csv", frame))


def test_label_copy_detects_shuffled_rows(save, read, regression):
    frame = pd.DataFrame({"actual": regression.y, "pred": regression.a}).iloc[regression.shuffle]
    with pytest.raises(InputError, match="disagrees"):
        read(save("a.csv", frame), metric="rmse")


@pytest.mark.parametrize("pattern", ["oof_{}_fold{}.csv", "{}/fold_{}/oof.csv", "{}_{}.csv"])
@pytest.mark.parametrize("labels", ["train.csv", None])
def test_fold_files_merged_into_one_candidate(save, read, binary, pattern, labels):
    for model, y_pred in (("m1", binary.a), ("m2", binary.b)):
        frame = pd.DataFrame({"id": binary.ids, "target": binary.y, "pred": y_pred})
        for fold in range(3):
            save("oof/" + pattern.format(model, fold), frame.iloc[fold::3])
    dataset = read(labels=labels)
    order = [binary.ids.tolist().index(row_id) for row_id in dataset.ids]
    assert [name.removeprefix("oof_") for name in dataset.pool.names] == ["m1", "m2"]
    assert_array_equal(dataset.pool.values, [binary.a[order], binary.b[order]])
    assert_array_equal(dataset.labels.y, binary.y[order])


def test_fold_files_without_ids_require_fold_column(save, read, binary):
    save("train.csv", {"target": binary.y, "kfold": np.arange(60) % 3})
    for fold in range(3):
        save(f"oof/m_fold{fold}.npy", binary.a[fold::3])
    with pytest.raises(InputError, match="--fold"):
        read(ignore_split_columns=True)
    assert_array_equal(read().pool.values, [binary.a])


def test_fold_files_with_all_rows_rejected(save, read, binary):
    for fold, y_pred in enumerate((binary.a, binary.b)):
        save(f"leaky/m_fold{fold}.csv", {"id": binary.ids, "pred": y_pred})
        save(f"oof/m_fold{5 + 5 * fold}.csv", {"id": binary.ids, "pred": y_pred})
    assert read().pool.names == ("m_fold10", "m_fold5")
    with pytest.raises(InputError, match="not out of fold"):
        read("leaky")


@pytest.mark.parametrize("format_path", [lambda name: name[:-4], "images/{}".format, "C:\\images\\{}".format])
@pytest.mark.parametrize("column", ["id", "picture"])
def test_path_ids_matched_without_directory_or_extension(save, read, binary, format_path, column):
    frame = pd.DataFrame({column: map(format_path, binary.ids), "pred": binary.a}).iloc[binary.shuffle]
    assert_array_equal(read(save("a.csv", frame)).pool.values[0], binary.a)


def test_path_ids_in_different_directories_rejected(save, read):
    save("train.csv", "id,y\ntrain/a.jpg,0\ntrain/b.jpg,1\n")
    with pytest.raises(InputError, match="no id in common"):
        read(save("a.csv", "id,p\ntest/a.jpg,.2\ntest/b.jpg,.7\n"))


@pytest.mark.parametrize("name", ["store", "store_id"])
def test_grouping_column_detects_reordered_rows(save, read, regression, name):
    frame = pd.DataFrame({name: np.arange(60) // 5, "week": np.arange(60) % 2})
    save("train.csv", frame.assign(target=regression.y))
    frame["pred"] = regression.a
    assert_array_equal(read(save("a.csv", frame), metric="rmse").pool.values[0], regression.a)
    with pytest.raises(InputError, match=rf"b\.csv has the values of '{name}' in another order.*--id"):
        read(save("b.csv", frame.iloc[regression.shuffle]), metric="rmse")


@pytest.mark.parametrize("pattern", ["m_fold{0}_auc0.8{0}5.csv", "m_f{0}_seed42.csv", "m/{0}/oof.csv"])
def test_fold_number_among_other_numbers(save, read, binary, pattern):
    frame = pd.DataFrame({"id": binary.ids, "pred": binary.a})
    for fold in range(3):
        save("oof/" + pattern.format(fold), frame.iloc[fold::3])
    for number in (1, 2):
        save(f"oof/z_{number}.csv", frame.assign(pred=binary.b / number))
    assert_array_equal(read().pool.values, [binary.a, binary.b, binary.b / 2])


def test_missing_fold_file_reported(save, read, binary):
    for fold in range(2):
        save(f"oof/m_fold{fold}.csv", {"id": binary.ids[fold::3], "pred": binary.a[fold::3]})
    with pytest.raises(InputError, match=r"m_fold0\.csv.*only 40 of the 60 rows.*lacked a fold"):
        read()


def test_label_copy_equal_to_decisions_rejected(save, read, binary):
    save("oof/a.csv", {"id": binary.ids, "target": binary.y, "pred": binary.a})
    save("oof/b.csv", {"id": binary.ids, "target": (binary.b > 0.5).astype(int), "pred": binary.b})
    with pytest.raises(InputError, match=r"b\.csv disagrees with .*a\.csv"):
        read(labels=None, target="target")


@pytest.mark.parametrize(
    ("ids", "name"),
    [([f"{n // 20}.{n % 20}" for n in range(60)], "a.csv"), (pd.date_range("2024", periods=60), "a.parquet")],
)
def test_ids_as_dates_or_decimals(save, read, binary, ids, name):
    save("train.csv", {"id": ids, "target": binary.y})
    frame = pd.DataFrame({"id": ids, "pred": binary.a}).iloc[binary.shuffle]
    assert_array_equal(read(save(name, frame)).pool.values[0], binary.a)


def test_long_format_with_labels_file_reports_model_column(save, read, binary):
    frame = {"setup": np.repeat(["a", "b"], 60), "id": np.tile(binary.ids, 2), "pred": np.r_[binary.a, binary.b]}
    with pytest.raises(InputError, match="--model-column"):
        read(save("a.csv", frame))
