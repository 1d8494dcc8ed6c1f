import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ensembler
from ensembler.cli import main
from ensembler.errors import InputError, OutputError
from samples import make_embeddings, make_predictions
from zoo_samples import run_embed, write_class_directories

POOL, Y = make_predictions("regression")
OPTIONS = {"metric": "rmse", "search": "greedy_blend", "holdout": 0}


@pytest.fixture
def result():
    return ensembler.blend(POOL, Y, **OPTIONS, out="run")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def raise_interrupt_at_step_2(progress):
    if progress.stage == "searching" and progress.steps == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("content", ['{"cv": 0.91}', '{"format": 1, "files": ["oof.csv"]}', '{"digests": {}}', "{"])
def test_save_over_foreign_result_json_is_refused(result, content, overwrite):
    Path("mine").mkdir()
    Path("mine/result.json").write_text(content)
    Path("mine/oof.csv").write_text("id,pred\n1,0.5\n")
    with pytest.raises(OutputError, match="no run wrote"):
        result.save("mine", overwrite=overwrite)


@pytest.mark.parametrize("name", ["oof.csv", "recipe.yaml", "submission.csv"])
def test_overwrite_of_run_with_edited_or_added_file_is_refused(result, name):
    Path("run", name).write_text("mine")
    with pytest.raises(OutputError, match=name):
        result.save("run", overwrite=True)


def test_overwrite_of_run_with_deleted_file_succeeds(result):
    Path("run/oof.csv").unlink()
    result.save("run", overwrite=True)
    assert sorted(Path().glob("*/oof.csv")) == [Path("run/oof.csv")]


@pytest.mark.parametrize("name", ["labels.csv", "embeddings.json"])
def test_embed_overwrite_of_edited_directory_is_refused(name):
    run_embed(write_class_directories(), out="embedded")
    Path("embedded", name).write_text('{"files": ["labels.csv", "pixels_8x8.npy"]}')
    with pytest.raises(OutputError, match=name):
        run_embed("pets", out="embedded", overwrite=True)


def test_interrupted_run_is_saved_beside_complete_run(result, caplog):
    before = read_files("run")
    ensembler.blend(POOL, Y, **OPTIONS, out="run", overwrite=True, progress=raise_interrupt_at_step_2)
    assert read_files("run") == before
    assert ensembler.load("run.interrupted").record.interrupted and "run.interrupted" in caplog.text


def test_save_of_interrupted_result_returns_unused_directory(result):
    partial = ensembler.blend(POOL, Y, **OPTIONS, progress=raise_interrupt_at_step_2)
    names = [partial.save(directory, overwrite=True).name for directory in ("new", "run", "run")]
    assert names == ["new", "run.interrupted", "run.interrupted-2"]


def test_interrupted_command_reports_the_directory_it_wrote(result, monkeypatch, capsys):
    from ensembler import pipeline

    np.save("a.npy", POOL[0]), np.save("b.npy", POOL[1]), np.save("y.npy", Y)
    monkeypatch.setattr(pipeline, "report_progress", raise_interrupt_at_step_2)
    options = ["--labels", "y.npy", "--metric", "rmse", "--out", "run", "--overwrite", "--json"]
    assert main(["blend", "a.npy", "b.npy", *options]) == 130
    assert Path(json.loads(capsys.readouterr().out)["out"]).name == "run.interrupted"


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["members"].pop(),
        lambda record: record["layout"].update(scale=100.0),
        lambda record: record.pop("digests"),
    ],
)
def test_load_of_edited_result_json_is_refused(result, edit):
    edit(record := json.loads(Path("run/result.json").read_text()))
    Path("run/result.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="result.json is damaged"):
        ensembler.load("run")


def test_load_with_heads_of_another_run_is_refused():
    pool, y = make_embeddings("regression", widths=(8,))
    for directory, target in (("run", y), ("other", -y)):
        ensembler.concat(pool, target, metric="rmse", holdout=0, out=directory)
    shutil.copy("other/heads.npz", "run")
    with pytest.raises(InputError, match="heads.npz is damaged"):
        ensembler.load("run")


def test_load_with_edited_extractor_json_is_refused():
    ensembler.load(Path(__file__).parents[1] / "fixtures/format_1/runs/images_frozen").save("run")
    path = Path("run/extractor.json")
    path.write_text(path.read_text().replace('"bilinear"', '"nearest"'))
    with pytest.raises(InputError, match="extractor.json is damaged"):
        ensembler.load("run")


def test_load_with_only_reformatted_result_json_predicts(result):
    record = json.loads(Path("run/result.json").read_text())
    shutil.rmtree("run"), Path("run").mkdir()
    Path("run/result.json").write_text(json.dumps(record, indent=4), newline="\r\n")
    np.testing.assert_array_equal(ensembler.load("run").predict(POOL), result.predict(POOL))


def test_save_of_record_with_non_finite_value_is_refused(result):
    record = result.record.model_copy(update={"search_score": float("inf")})
    with pytest.raises(ensembler.EnsemblerError, match="`search_score`"):
        replace(result, model=replace(result.model, record=record)).save("copy")
