import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ensembler
from ensembler.errors import InputError, OutputError
from ensembler.io.output_directory import write_directory
from samples import make_predictions

POOL, Y = make_predictions("multiclass")


@pytest.fixture
def result():
    return ensembler.blend(POOL, Y, metric="log_loss", search="greedy_blend", holdout=2, out="run")


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_load_then_save_preserves_predictions_and_files(result):
    loaded = ensembler.load("run")
    np.testing.assert_array_equal(loaded.predict(POOL), result.predict(POOL))
    assert loaded.record == result.record
    loaded.save("copy")
    assert sorted(read_files("copy").values()) == sorted(read_files("run").values())


def test_save_replaces_run_only_with_overwrite(result):
    other, before = ensembler.blend(POOL, Y, metric="accuracy", search="greedy_blend", holdout=0), read_files()
    with pytest.raises(OutputError, match="holds an earlier run"):
        other.save("run")
    assert read_files() == before
    other.save("run", overwrite=True)
    assert {str(path) for path in read_files()} == {
        "run/result.json",
        "run/recipe.yaml",
        "run/oof.csv",
        "run/report.html",
        "run/candidates.csv",
    }


def test_overwrite_with_user_file_is_rejected(result):
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="no run wrote .notes.txt"):
        result.save("run", overwrite=True)


def test_save_on_full_disk_changes_nothing(result, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = read_files()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OutputError, match="No space left"):
        result.save("run", overwrite=True)
    assert read_files() == before


def test_write_directory_killed_preserves_existing_run(result):
    before = read_files("run")
    code = f"import os, pathlib; from {write_directory.__module__} import write_directory\n"
    code += "files = {'oof.csv': lambda f: f.write(b'x'), 'result.json': lambda f: os.kill(os.getpid(), 9)}\n"
    code += "write_directory(pathlib.Path('run'), files, print)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert read_files("run") == before


@pytest.mark.parametrize(("text", "cause"), [('{"format": 1', "damaged"), ("[]", "damaged"), ('{"format": 9}', "9")])
def test_load_of_damaged_or_newer_record_is_rejected(result, text, cause):
    Path("run/result.json").write_text(text)
    with pytest.raises(InputError, match=f"result.json .*{cause}"):
        ensembler.load("run")


def test_result_json_has_documented_keys(result):
    saved = json.loads(Path("run/result.json").read_text())
    assert (saved["format"], saved["metric"], saved["search_score"]) == (2, "log_loss", result.search_score)
    assert {member["name"]: member["weight"] for member in saved["members"]} == result.weights
    assert saved["steps"][-1]["score"] == pytest.approx(result.search_score) and saved["stop_reason"]
    assert {"ensemble", "best_single", "mean_of_all", "gain_interval"} <= saved["held_out"].keys()
