"""Files and candidates that are left out, and the names of the others."""

from pathlib import Path

import numpy as np
import pytest

from ensembler.errors import InputError
from ensembler.io.discovery.candidate_names import derive_candidate_names


@pytest.fixture
def runs(save, binary):
    save("runs/v1/oof.npy", binary.a)
    save("runs/v2/oof.npy", binary.b)


@pytest.mark.parametrize("pattern", ["bad", "b*", "runs/bad", "runs/bad/oof.csv", "*.csv"])
def test_exclude_leaves_out_and_lists_matches(save, read, runs, pattern):
    save("runs/bad/oof.csv", "id,pred\n")
    dataset = read("runs", exclude=pattern)
    assert dataset.pool.names == ("v1", "v2")
    assert "Left out (excluded): bad." in dataset.notes


@pytest.mark.parametrize(("pattern", "message"), [("v3", "'v3', which matches no"), ("v*", "matches every candidate")])
def test_exclude_matching_none_or_all_rejected(read, runs, pattern, message):
    with pytest.raises(InputError, match=message):
        read("runs", exclude=pattern)


def test_exclude_in_memory_keeps_positions_for_inference(load, binary):
    dataset = load([binary.a, binary.b], binary.y, exclude="0")
    assert (dataset.pool.names, dataset.layout.candidates) == (("1",), ("0", "1"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("catboost_info/learn_error.tsv", "iter\tLogloss\n" + "".join(f"{step}\t{0.99**step}\n" for step in range(60))),
        ("fold_0_validation_indices.npy", np.arange(12)),
        ("Ensemble/predictions_ensemble.csv", {"prediction": np.linspace(0, 1, 60)}),
        ("comparison.csv", {"name": ["x", "y"], "oof_auc": [0.5, 0.6], "oof_loss": [0.3, 0.2]}),
    ],
    ids=["log", "indices", "automl", "summary"],
)
def test_unrelated_file_left_out_and_listed(save, read, runs, binary, name, content):
    save("train.csv", {"id": np.arange(60), "target": binary.y})
    save(f"runs/{name}", content)
    dataset = read("runs")
    assert dataset.pool.names == ("v1", "v2")
    assert any(note.startswith("Left out") and name in note for note in dataset.notes)


@pytest.mark.parametrize("paths", [["a/oof_lgb", "a/oof_xgb"], ["runs/v1/oof", "runs/v2/oof"], ["runs/v1/oof"]])
@pytest.mark.parametrize("added", ["b/oof_knn", "other/v9/oof", "other/deep/v9/preds/oof"])
def test_candidate_names_unchanged_by_another_directory(paths, added):
    candidates = [((Path(f"/data/project/{path}.csv"),), "") for path in [*paths, added]]
    assert derive_candidate_names(candidates)[:-1] == derive_candidate_names(candidates[:-1])


def test_candidate_names_change_only_where_they_clash():
    candidates = [((Path(f"/project/{path}.csv"),), "") for path in ("a/oof_lgb", "a/oof_xgb", "b/oof_lgb")]
    assert derive_candidate_names(candidates) == ["a", "oof_xgb", "b"]
