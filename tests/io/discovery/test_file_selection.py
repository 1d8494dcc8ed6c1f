from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ensembler.errors import InputError
from ensembler.io.discovery.file_selection import select_prediction_files
from ensembler.io.formats import limits


@pytest.fixture
def competition(save, binary):
    """Two models' outputs, an earlier run, and the other files of a competition directory."""
    for run, y_pred in (("v1", binary.a), ("v2", binary.b), ("blend", (binary.a + binary.b) / 2)):
        save(f"runs/{run}/oof.csv", {"id": binary.ids, "target": binary.y, "pred": y_pred})
        save(f"runs/{run}/submission.csv", {"id": binary.ids, "target": y_pred / 2})
    save("runs/blend/result.json", "{}")
    save("runs/blend/recipe.yaml", "")
    save("runs/v1/history.csv", {"epoch": [1, 2], "loss": [0.7, 0.5]})
    save("runs/v1/._oof.csv", b"\0\5")
    save("runs/.staged/oof.csv", "")
    save("train.csv", {"id": binary.ids, "age": binary.a / 3, "target": binary.y})
    save("test.csv", {"id": ["x", "y"], "age": [0.1, 0.2]})
    save("sample_submission.csv", {"id": binary.ids, "target": 0.5})
    return binary


@pytest.mark.parametrize("files", [".", "runs", "runs/*", "runs/*/oof.csv", "**/*.csv", "expanded"])
@pytest.mark.parametrize("labels", ["train.csv", None])
def test_selection_keeps_only_prediction_files(read, competition, files, labels):
    if files == "expanded":
        files = [str(path) for path in Path().glob("runs/[!.]*/[os]*.csv")]
    dataset = read(files, labels)
    assert dataset.pool.names == ("v1", "v2")
    assert_array_equal(dataset.pool.values, [competition.a, competition.b])
    assert any(note.startswith("Left out (earlier runs)") for note in dataset.notes)


@pytest.mark.parametrize("test", [".", "runs/*/submission.csv", ["runs/v2/submission.csv", "runs/v1/submission.csv"]])
def test_selection_finds_test_files_among_candidates(read, competition, test):
    dataset = read(".", test=test, sample="sample_submission.csv")
    assert_array_equal(dataset.test(["v2", "v1"]).values, [competition.b / 2, competition.a / 2])
    assert {"train.csv", "oof.csv", "submission.csv", "sample_submission.csv"} <= {path.name for path in dataset.inputs}


def test_selection_names_exclusion_rules(competition):
    selection = select_prediction_files(["."], ["runs/v1"], "train.csv", "sample_submission.csv")
    assert {path.relative_to(Path.cwd()).as_posix(): rule for path, rule in selection.exclusion_rules.items()} == {
        "sample_submission.csv": "sample_submission",
        "runs/v1/submission.csv": "matched_test_file",
        "runs/blend/oof.csv": "earlier_run",
        "runs/blend/submission.csv": "earlier_run",
        "runs/v2/submission.csv": "test_file_name",
        "test.csv": "test_file_name",
        "train.csv": "labels_file",
    }


def test_selection_keeps_explicit_earlier_run(save, read, competition):
    save("runs/blend/held_out.csv", {"id": competition.ids, "target": competition.y, "pred": competition.b})
    pool = read(["runs/blend/oof.csv", save("a.npy", competition.a)]).pool
    assert_array_equal(pool.values, [competition.a, competition.b])


def test_selection_keeps_candidate_used_as_labels(read, competition):
    assert read("runs/*/oof.csv", "runs/v1/oof.csv").pool.names == ("v1", "v2")


def test_selection_excludes_labels_listed_with_candidates(save, read, binary):
    labels = save("solution.csv", {"id": binary.ids, "ratio": binary.b, "target": binary.y})
    assert read([save("a.npy", binary.a), labels], labels).pool.names == ("a",)


def test_selection_rejects_invalid_discovered_candidate(save, read, competition):
    save("runs/v3/oof.csv", {"id": ["x", "y"], "pred": [0.1, 0.2]})
    with pytest.raises(InputError, match="v3.oof.csv has no id in common"):
        read("runs")


def test_selection_keeps_model_with_test_keyword(save, read, binary):
    save("oof/lgb.csv", {"id": binary.ids, "pred": binary.a})
    save("oof/xgb_sub_sample80.csv", {"id": binary.ids, "pred": binary.b})
    assert len(read().pool) == 2


def test_existing_path_with_brackets_is_not_glob(save, read, binary):
    save("runs[1]/a[0].npy", binary.a)
    save("runs1/b.npy", binary.b)
    for files in ("runs[1]", "runs[1]/*.npy", "runs[1]/a[0].npy"):
        assert read(files).pool.names == ("a[0]",)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"files": "b.csv"}, "b.csv does not exist"),
        ({"test": "sub*.csv"}, "matches no file"),
        ({"labels": "y.csv"}, "y.csv cannot be read"),
    ],
)
def test_missing_location_rejected(save, read, binary, options, expected_message):
    save("oof/a.npy", binary.a)
    with pytest.raises(InputError, match=expected_message):
        read(**options)


@pytest.mark.parametrize("name", ["x.npy", "meta.npy", "log_reg.npy", "lgb_train.csv", "all_features.csv", "oof.txt"])
def test_selection_keeps_model_with_data_keyword(save, read, binary, name):
    save("oof/a.npy", binary.a)
    save(f"oof/{name}", binary.b if name.endswith(".npy") else {"id": binary.ids, "pred": binary.b})
    assert sorted(values[0] for values in read().pool.values) == sorted([binary.a[0], binary.b[0]])


def test_selection_excludes_and_lists_auxiliary_files(save, read, binary):
    save("oof/a.csv", {"id": binary.ids, "lgb": binary.a})
    save("oof/user_features_v2.csv", {"id": binary.ids, "age": binary.b})
    save("oof/leaderboard.csv", {"model": ["a", "b"], "auc": [0.8, 0.7]})
    save("oof/X.npy", np.ones((60, 7)))
    save("oof/y.npy", binary.y)
    save("oof/requirements.txt", "numpy")
    dataset = read(metric="roc_auc")
    assert dataset.pool.names == ("a",)
    assert dataset.notes[-1].endswith("X.npy, leaderboard.csv, user_features_v2.csv, y.npy.")


@pytest.mark.parametrize("name", ["b.npy", "log_reg.npy", "b.csv"])
def test_selection_rejects_candidate_with_too_few_rows(save, read, binary, name):
    save("oof/a.npy", binary.a)
    save(f"oof/{name}", binary.b[:9] if name.endswith(".npy") else {"lgb": binary.b[:9]})
    with pytest.raises(InputError, match=f"{name} has 9 rows"):
        read()


def test_file_count_above_limit_rejected_before_reading(save, read, binary, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 3)
    for number in range(4):
        save(f"oof/m{number}.csv", "")
    with pytest.raises(InputError, match="more than 3 files"):
        read()


@pytest.mark.parametrize(
    ("name", "column"), [("pseudo_labels", "lgb"), ("xgb_5fold", "xgb"), ("lgb_log", "target"), ("knn_features", "knn")]
)
def test_selection_keeps_model_with_auxiliary_suffix(save, read, binary, name, column):
    save("oof/a.npy", binary.a)
    save(f"oof/{name}.csv", {"id": binary.ids, column: binary.b})
    assert read().pool.names == ("a", name)


def test_selection_excludes_submission_with_label_row_count(save, read, binary):
    save("oof/oof_a.npy", binary.a)
    save("oof/submission_final.npy", binary.b)
    assert read().pool.names == ("oof_a",)


@pytest.mark.parametrize("name", ["m1", "wrong_ids"])
def test_model_with_unknown_ids_rejected_not_grouped_as_fold(save, read, binary, name):
    save("oof/m0.csv", {"id": binary.ids, "lgb": binary.a})
    save(f"oof/{name}.csv", {"id": np.arange(60), "lgb": binary.b})
    with pytest.raises(InputError, match=rf"{name}\.csv has no id in common"):
        read()


@pytest.mark.parametrize("location", ["oof", "oof/*"])
@pytest.mark.parametrize("name", ["oof_b.zip", "oof_b.csv.zst", "b.csv.7z", "lgb.pkl", "b.txt", "b.arrow", "b"])
def test_discovery_lists_unread_file(save, read, binary, location, name):
    save("oof/a.npy", binary.a)
    save(f"oof/{name}", b"content")
    save("oof/train.py", b"content")
    assert f"Left out (in a format that is not read): {name}." in read(location).notes
