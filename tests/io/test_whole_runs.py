"""Loading, tested end to end through the CLI and the Python API."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

import ensembler
from ensembler.cli import main

FAST_OPTIONS = {"search": "greedy_blend", "holdout": 0}
BLEND_FLAGS = ["--metric", "log_loss", "--search", "greedy_blend", "--holdout", "0", "--out", "out"]


@pytest.fixture
def runs(save, binary):
    for run, y_pred in (("v1", binary.a), ("v2", binary.b)):
        save(f"runs/{run}/oof.csv", {"key": binary.ids, "churn": binary.y, "age": binary.a / 3, "lgb": y_pred})
        save(f"runs/{run}/submission.csv", {"key": ["007", "=1"], "lgb": y_pred[:2]})
    return binary


def test_submission_from_shell_expanded_test_files_matches_predict(runs):
    test_paths = ["runs/v1/submission.csv", "runs/v2/submission.csv"]
    columns = ["--target", "churn", "--id", "key", "--pred", "lgb"]
    assert main(["blend", "runs/v1/oof.csv", "runs/v2/oof.csv", "--test", *test_paths, *columns, *BLEND_FLAGS]) == 0
    weights = {
        member["name"]: member["weight"] for member in json.loads(Path("out/result.json").read_text())["members"]
    }
    expected = sum(weight * {"v1": runs.a, "v2": runs.b}[name][:2] for name, weight in weights.items())
    submission = pd.read_csv("out/submission.csv", dtype={"key": str})
    assert submission["key"].tolist() == ["007", "=1"]
    assert_allclose(submission["churn"], expected)
    assert main(["predict", "out", "runs", "--out", "new.csv"]) == 0
    assert_allclose(pd.read_csv("new.csv")["prob_1"], expected)


def test_invalid_file_exits_with_status_2_without_output(save, runs, capsys):
    save("runs/v3/oof.csv", "")
    assert main(["blend", "runs", "--target", "churn", "--pred", "lgb", *BLEND_FLAGS]) == 2
    assert "v3/oof.csv is empty" in capsys.readouterr().err
    assert not Path("out").exists()


def test_blend_result_independent_of_input_form_and_order(save, binary):
    files = [save("b.npy", binary.b), save("a.npy", binary.a)]
    expected = ensembler.blend({"a": binary.a, "b": binary.b}, binary.y, metric="log_loss", **FAST_OPTIONS)
    for paths in (files, files[::-1], "*.npy"):
        result = ensembler.blend(paths, binary.y, metric="log_loss", **FAST_OPTIONS)
        assert (result.weights, result.search_score) == (expected.weights, expected.search_score)


def test_log_loss_of_float16_extremes_matches_scikit_learn(save, binary):
    y_pred = binary.a.astype(np.float16)
    y_pred[:4] = [binary.y[0], binary.y[1], 1 - binary.y[2], 1 - binary.y[3]]
    result = ensembler.blend(save("a.npy", y_pred), binary.y, metric="log_loss", **FAST_OPTIONS)
    assert result.search_score == pytest.approx(log_loss(binary.y, y_pred.astype(np.float64)), rel=1e-6)
