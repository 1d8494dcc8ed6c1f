"""What version 0.1.0 stored must load, and predict the same values, in every later version."""

import json
import pickle
import pickletools
import re
import shutil
import sys
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ensembler
from ensembler.errors import InputError, OutputError
from ensembler.results import pickle_migration
from ensembler.search.predictor import PostProcessor

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_1"
EXPECTED = dict(np.load(FIXTURE_DIRECTORY / "expected.npz"))
HEADS = ("linear", "ridge", "paper", "mlp", "knn", "sklearn", "keras")
RUN_INPUTS = {
    **dict.fromkeys(("blend_plain", "blend_cuts"), "ordinal"),
    **dict.fromkeys(("blend_logit", "blend_temperature"), "multiclass"),
    **dict.fromkeys(("blend_rank", "blend_nested", "blend_offsets"), "binary"),
    **dict.fromkeys((f"concat_{head}" for head in HEADS), "embeddings"),
    **dict.fromkeys(("images_frozen", "images_trained"), "images"),
}

pytestmark = pytest.mark.usefixtures("use_cpu_device")


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path):
    """The fixtures' paths are relative to the working directory."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def assert_predictions_match(result, name):
    new_rows = f"inputs/{RUN_INPUTS[name]}/test"
    tolerance = 1e-12 if name.startswith("blend") else 1e-5
    np.testing.assert_allclose(result.predict(new_rows), EXPECTED[name], rtol=0, atol=tolerance)
    expected_labels = EXPECTED[f"{name}.labels"].tolist()
    assert result.predict_labels(new_rows).tolist() == pytest.approx(expected_labels)


@pytest.mark.parametrize("name", RUN_INPUTS)
def test_load_format_1_run_predicts_the_same(name):
    assert_predictions_match(ensembler.load(f"runs/{name}", trust=True), name)


def test_concat_reads_format_1_embed_directory():
    result = ensembler.concat("embed", metric="log_loss", search="greedy_concat", holdout=0)
    np.testing.assert_array_equal(result.predict("embed/test").round(), EXPECTED["embed"].round())


def test_fixtures_contain_no_absolute_path():
    paths = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in paths if re.search(rb"/(tmp|home|root|work|Users)/", path.read_bytes())] == []


@pytest.mark.parametrize("name", ["blend_rank", "concat_knn", "images_trained"])
def test_save_of_format_1_run_writes_format_2_that_predicts_the_same(name):
    ensembler.load(f"runs/{name}").save("copy")
    copy = ensembler.load("copy")
    assert copy.record.format == 2
    assert_predictions_match(copy, name)


def test_overwrite_of_format_1_run_keeps_its_unverifiable_files():
    Path("runs/blend_plain/submission.csv").write_text("edited")
    ensembler.load("runs/blend_cuts").save("runs/blend_plain", overwrite=True)
    assert_predictions_match(ensembler.load("runs/blend_plain"), "blend_cuts")
    assert [path.read_text() for path in Path("runs").glob("blend_plain.replaced-*/submission.csv")] == ["edited"]


def test_overwrite_of_format_1_embed_directory_is_accepted():
    ensembler.embed(
        "inputs/images/train", backbones=["inputs/tiny.keras"], views={"size": 4}, out="embed", overwrite=True
    )
    assert [path.name for path in Path("embed").glob("*.npy")] == ["tiny_4x4.npy"]


def test_overwrite_of_format_1_run_with_added_file_is_refused():
    Path("runs/blend_plain/notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="notes.txt"):
        ensembler.load("runs/blend_cuts").save("runs/blend_plain", overwrite=True)


def swap_member_names(record):
    first, second = record["members"][:2]
    first["name"], second["name"] = second["name"], first["name"]


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("blend_plain", lambda record: record["members"].pop(), "sum to 0.51"),
        ("blend_nested", swap_member_names, "`members` and `tree`"),
        ("blend_rank", lambda record: record["knots"].pop("a"), "quantiles of the member 'a'"),
        ("blend_temperature", lambda record: record["finish"].update(offsets=[1]), "1 values, expected 3"),
        ("concat_linear", lambda record: record["embeddings"]["widths"].update(a=4), r"shape \(6,\), expected \(7,\)"),
        ("concat_linear", lambda record: record["embeddings"]["concats"][0].update(weight=2), "concats"),
        ("concat_linear", lambda record: record["layout"]["classes"].pop(), r"expected \(1, 2\)"),
    ],
)
def test_load_of_inconsistent_format_1_record_is_refused(name, edit, cause):
    path = Path("runs", name, "result.json")
    edit(record := json.loads(path.read_text()))
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match=cause):
        ensembler.load(path.parent)


def test_load_of_format_1_run_with_another_heads_parameters_is_refused():
    shutil.copy("runs/concat_knn/heads.npz", "runs/concat_linear")
    with pytest.raises(InputError, match="'linear' head cannot use heads.npz"):
        ensembler.load("runs/concat_linear")


@pytest.mark.parametrize(
    "name",
    [
        "blend_temperature",
        *(f"concat_{head}" for head in ("linear", "mlp", "knn", "sklearn", "keras")),
        *("images_frozen", "images_frozen_loaded", "images_trained_loaded"),
    ],
)
def test_load_of_released_pickle_saves_a_run_that_predicts_the_same(name):
    ensembler.load(f"pickles/{name}.pkl", trust=True).save("migrated")
    assert_predictions_match(ensembler.load("migrated", trust=True), name.removesuffix("_loaded"))


@pytest.mark.parametrize(("name", "method"), [("blend_classifier", "predict_proba"), ("concat_regressor", "predict")])
def test_load_of_released_estimator_pickle_predicts_the_same(name, method):
    estimator = pickle.loads(pickle.dumps(ensembler.load(f"pickles/{name}.pkl", trust=True)))
    np.testing.assert_allclose(getattr(estimator, method)(EXPECTED["estimator_input"]), EXPECTED[name], atol=1e-5)


def test_load_of_pickle_without_trust_is_refused():
    with pytest.raises(InputError, match="trust=True"):
        ensembler.load("pickles/blend_temperature.pkl")


def test_load_of_released_pickle_follows_a_moved_class_and_fills_new_fields(monkeypatch):
    class MovedPostProcessor(PostProcessor):
        added_field: int = 7

    monkeypatch.setitem(sys.modules, "moved", SimpleNamespace(Postprocessing=MovedPostProcessor))
    monkeypatch.setitem(pickle_migration.CLASS_PATHS, "ensembler.core.predictor:Finish", "moved:Postprocessing")
    monkeypatch.setitem(sys.modules, "ensembler.search.predictor", None)
    finish = ensembler.load("pickles/blend_temperature.pkl", trust=True).record.finish
    assert (finish.temperature, finish.added_field) == (0.25, 7)


def test_class_paths_resolve_every_internal_class_of_released_pickles():
    paths = {tuple(line.split(":")) for line in Path("component_classes.txt").read_text().split()}

    class RecordingUnpickler(pickle_migration._MigratingUnpickler):
        def find_class(self, module, name):
            if module.startswith("ensembler") and module != "ensembler.estimators":
                paths.add((module, name))
            return super().find_class(module, name)

    for path in Path("pickles").iterdir():
        RecordingUnpickler(BytesIO(path.read_bytes())).load()
    assert [path for path in paths if pickle_migration.resolve_class(*path) is None] == []


@pytest.mark.parametrize("name", ["blend_rank", "concat_sklearn", "images_frozen", "images_trained"])
def test_pickle_of_result_outlives_its_directory_and_names_no_internal_module(name):
    content = pickle.dumps(ensembler.load(f"runs/{name}", trust=True))
    shutil.rmtree("runs")
    strings = [argument for _, argument, _ in pickletools.genops(content) if isinstance(argument, str)]
    assert [string for string in strings if string.startswith("ensembler")] == ["ensembler"]
    assert_predictions_match(pickle.loads(pickle.dumps(pickle.loads(content))), name)
