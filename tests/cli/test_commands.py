import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensembler
from ensembler.cli import main
from samples import write_competition_files

BLEND = "blend runs/*/oof.csv --labels train.csv --metric log_loss --search greedy_blend --holdout 2 --out out"


@pytest.fixture
def run_command(capsys):
    def run_command(line, expected_exit_code=0):
        exit_code = main(line.split())
        out, error = capsys.readouterr()
        assert exit_code == expected_exit_code, error
        return error if expected_exit_code else out

    return run_command


def test_quickstart_finds_gain_and_its_copy_matches(run_command):
    assert "Verdict: gain." in run_command("run quickstart holdout=2")
    assert len(pd.read_csv("runs/quickstart/submission.csv")) > 0
    run_command("cp quickstart mine")
    run_command("run mine/quickstart.yaml holdout=0")
    assert ensembler.load("runs/quickstart-2").weights == ensembler.load("runs/quickstart").weights


def test_submission_is_weighted_sum_in_sample_order(run_command):
    test_predictions = write_competition_files()
    ids = [f"row{index}" for index in range(149, 119, -1)]
    pd.DataFrame({"id": ids, "c3": 0.25, "c2": 0.25, "c1": 0.25, "c0": 0.25}).to_csv("sample.csv", index=False)
    output = run_command(BLEND + " --test runs/*/submission.csv --sample-submission sample.csv")
    weights, written = ensembler.load("out").weights, pd.read_csv("out/submission.csv", index_col="id")
    assert list(written.index) == ids and all(name in output for name in (*weights, "final weight"))
    np.testing.assert_allclose(
        written, sum(weight * test_predictions[name] for name, weight in weights.items())[::-1, ::-1], atol=1e-6
    )


def test_predict_from_moved_run_preserves_existing_files(run_command):
    test_predictions = write_competition_files(task="regression")
    run_command(BLEND.replace("log_loss", "rmse"))
    shutil.move("out", "moved")
    run_command("predict moved runs/*/submission.csv --out new.csv")
    expected = sum(weight * test_predictions[name] for name, weight in ensembler.load("moved").weights.items())
    np.testing.assert_allclose(pd.read_csv("new.csv").iloc[:, 1], expected, rtol=1e-6)
    assert "already exists" in run_command("predict moved runs/*/submission.csv --out new.csv", 2)
    assert "is an input" in run_command("predict moved runs/*/submission.csv --out moved/oof.csv --overwrite", 2)


def test_saved_recipe_reproduces_run_from_another_directory(run_command, monkeypatch):
    write_competition_files()
    run_command(BLEND + " --seed 3 --set search.step=0.1")
    monkeypatch.chdir("runs")
    run_command("run ../out/recipe.yaml --out ../again")
    for name in ("oof.csv", "held_out.csv"):
        assert Path("../again", name).read_bytes() == Path("../out", name).read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("log_loss", "logloss"), "Did you mean 'log_loss'"),
        (("train.csv", "trian.csv"), "trian.csv"),
        (("runs/*", "nowhere/*"), "nowhere"),
        (("--holdout 2", "--holdout two"), "--holdout: expected a valid integer"),
        (("--holdout 2", "--group nobody"), "'nobody'"),
        (("--holdout 2", "--test runs/m0/submission.csv"), "test"),
        (("--out out", "--out runs"), "holds files that no run wrote"),
    ],
)
def test_invalid_input_exits_2_without_output(run_command, change, cause):
    write_competition_files()
    before = set(Path().rglob("*"))
    assert cause in run_command(BLEND.replace(*change), 2)
    assert set(Path().rglob("*")) == before


def test_inspect_lists_candidates_and_all_errors(run_command):
    write_competition_files()
    output = run_command("inspect runs --labels train.csv")
    assert all(f"m{index}" in output for index in range(6)) and "accuracy" in output
    pd.read_csv("runs/m1/oof.csv")[:-3].to_csv("runs/m1/oof.csv", index=False)
    pd.read_csv("runs/m4/oof.csv").drop(columns="c2").to_csv("runs/m4/oof.csv", index=False)
    errors = run_command("inspect runs --labels train.csv", 2)
    assert "m1/oof.csv" in errors and "m4/oof.csv" in errors


def test_inspect_names_column_rule_in_table_and_json(run_command):
    write_competition_files()
    rule = json.loads(run_command("inspect runs --labels train.csv --json"))["candidates"][0]["column_rule"]
    table = run_command("inspect runs --labels train.csv").splitlines()[-7:]
    assert rule and table[1][table[0].index("column rule") :].startswith(rule)


def test_cache_shows_and_clears_entries(run_command):
    write_competition_files()
    run_command(BLEND)
    assert "pools: 1 entries" in run_command("cache") and "pools: 0 entries" in run_command("cache clear")


def test_run_of_copied_run_preserves_original(run_command):
    write_competition_files()
    run_command(BLEND)
    shutil.copytree("out", "copy")
    before = Path("out/result.json").read_bytes()
    run_command("run copy --overwrite")
    assert Path("out/result.json").read_bytes() == before
    assert ensembler.load("runs/copy").weights == ensembler.load("out").weights


@pytest.mark.parametrize(
    ("task", "metric", "cell"), [("regression", "quadratic_kappa", 7), ("multiclass", "map_at_k", "0 1 2")]
)
def test_submission_format_follows_metric(run_command, task, metric, cell):
    test_predictions = write_competition_files(task=task)
    pd.DataFrame({"id": [f"row{index}" for index in range(120, 150)], "label": cell}).to_csv("sample.csv", index=False)
    run_command(f"{BLEND} --test runs --sample-submission sample.csv --metric {metric}")
    y_pred, written = (
        ensembler.load("out").predict(test_predictions),
        pd.read_csv("out/submission.csv", dtype=str)["label"],
    )
    if task == "regression":
        assert list(written) == [str(int(value)) for value in np.clip(np.rint(y_pred), 5, 11)]
    else:
        assert list(written) == [" ".join(map(str, np.argsort(-row)[:3])) for row in y_pred]


def test_json_flag_prints_one_object(run_command, capsys):
    write_competition_files()

    def run_json(line):
        return json.loads(run_command(f"{line} --json"))

    assert run_json(BLEND).items() >= json.loads(Path("out/result.json").read_text()).items()
    assert run_json("predict out runs/*/submission.csv --out new.csv")["rows"] == 30
    assert [candidate["name"] for candidate in run_json("inspect runs --labels train.csv")["candidates"]][:2] == [
        "m0",
        "m1",
    ]
    assert run_json("validate quickstart")["recipe"]["metric"] == {"use": "rmse"}
    assert "accuracy" in run_json("ls metrics")["metrics"] and "$defs" in run_json("schema")
    assert run_json("cp beans")["out"] == "beans.yaml" and len(run_json("cache")) == 5
    assert main([*BLEND.split(), "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["error"] == "OutputError"
    assert main(["ls", "nothing", "--json"]) == 2 and "invalid choice" in json.loads(capsys.readouterr().out)["message"]


def test_compilation_cache_requires_private_directory():
    write_competition_files()
    directory, line = Path(os.environ["XDG_CACHE_HOME"], "ensembler/compiled"), [sys.executable, "-m", "ensembler"]
    line += [*BLEND.replace("log_loss", "mcc").split(), "--overwrite"]
    directory.mkdir(parents=True), directory.chmod(0o777)
    subprocess.run(line, check=True, capture_output=True)
    assert not any(directory.iterdir())
    directory.chmod(0o700)
    output = [subprocess.run(line, check=True, capture_output=True) for _ in range(2)]
    assert any(directory.glob("*-cache")) and output[0].stderr == output[1].stderr == b""


@pytest.mark.parametrize("arguments", [["--help"], ["ls"], ["validate", "cassava"]])
def test_non_compute_commands_import_no_large_library(arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    script += f"; from ensembler.cli import main; main({arguments})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert not {"jax", "keras", "polars", "scipy"} & set(loaded)
