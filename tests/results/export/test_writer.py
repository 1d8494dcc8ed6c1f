import json
import sys
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

import ensembler
from ensembler.cli import main
from ensembler.errors import InputError, RecipeError
from ensembler.vision.onnx_graph import OnnxGraph
from ensembler_plugins.heads.dense import Linear
from export_samples import export_and_predict
from samples import make_embeddings, make_predictions
from zoo_samples import (
    make_image_source,
    make_noise_image,
    make_training_recipe,
    run_with_sample_plugin,
    write_training_images,
)

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.usefixtures("use_cpu_device")

IMAGES = np.array([make_noise_image(seed, 21, 34) // 2 + 50 * np.eye(3, dtype="uint8")[seed] for seed in range(3)])


class ChannelMeans(ensembler.Encoder):
    name = "channel_means"
    size = 8

    def load_image_function(self, height, width):
        return lambda images: images.mean(axis=(1, 2))


class OnnxChannelMeans(ChannelMeans):
    batch_size: int | str = "batch"

    def to_onnx(self, size=None):
        text = f"""<ir_version: 7, opset_import: ["" : 13]>
            means (float[{self.batch_size}, 8, 8, 3] x) => (float[{self.batch_size}, 3] y) {{
                y = ReduceMean <axes = [1, 2], keepdims = 0> (x)
            }}"""
        return OnnxGraph(onnx.parser.parse_model(text).SerializeToString())


class UnfaithfulHead(Linear):
    def as_keras(self, parameters, x, task):
        return super().as_keras(parameters, x * 1.02, task)


def run_on_images(backbones, views=None):
    write_training_images(count=12)
    candidates = {"use": "images", "path": "leaves", "backbones": backbones, "views": views or {}}
    names = [
        candidate.name for candidate in make_image_source("leaves", backbones, views=views or {}).list_candidates()
    ]
    search = {"use": "fixed", "weights": dict.fromkeys(names, 1 / len(names))}
    labels = {"path": "leaves.csv", "id": "id", "target": "label"}
    recipe = {"candidates": candidates, "labels": labels, "metric": "log_loss", "search": search, "holdout": 0}
    return run_with_sample_plugin(recipe)


@pytest.mark.parametrize(
    ("suffix", "transforms"),
    [(".onnx", {"rotate": 20, "filter": "sharpen", "shift_x": 0.2, "contrast": 1.2}), (".keras", {})],
)
def test_export_of_images_with_views_matches_predict(suffix, transforms):
    views = [{"aspect": "pad", **transforms}, {"aspect": "crop", "crop_fraction": 0.8, "flip": True}]
    result = run_on_images("tiny", views)
    assert len(result.weights) == 2
    np.testing.assert_allclose(export_and_predict(result, [IMAGES], suffix), result.predict(IMAGES), atol=2e-3)


def test_export_of_fine_tuned_networks_matches_predict():
    write_training_images(count=12)
    result = run_with_sample_plugin(make_training_recipe({"epochs": 1}, {"target": "value"}, metric="rmse", holdout=0))
    np.testing.assert_allclose(export_and_predict(result, [IMAGES]), result.predict(IMAGES), atol=0.05)


@pytest.mark.parametrize("batch_size", ["batch", 1, 2])
def test_export_of_onnx_encoder_accepts_any_batch_size(batch_size):
    result = run_on_images([OnnxChannelMeans(batch_size=batch_size)], {"flip": [False, True]})
    np.testing.assert_allclose(export_and_predict(result, [IMAGES]), result.predict(IMAGES), atol=1e-3)


@pytest.mark.parametrize(
    ("backbone", "views", "file", "message"),
    [
        (OnnxChannelMeans(), {}, "model.keras", "only Keras backbones.*channel_means_8x8"),
        (ChannelMeans(), {}, "model.onnx", "channel_means has no ONNX graph"),
        (OnnxChannelMeans(), {"invert": True}, "model.onnx", "its view 'invert' is not written in keras.ops"),
    ],
)
def test_export_names_the_member_that_it_cannot_express(backbone, views, file, message):
    with pytest.raises(RecipeError, match=message):
        run_on_images([backbone], views).export(file)


@pytest.mark.parametrize("file", ["model.onnx", "model.keras"])
def test_export_that_disagrees_with_predict_replaces_nothing(file):
    result = ensembler.concat(*make_embeddings("multiclass", widths=(8,)), metric="log_loss", holdout=0)
    result = ensembler.Result(replace(result.model, heads=replace(result.model.heads, head=UnfaithfulHead())))
    Path(file).write_text("earlier")
    with pytest.raises(InputError, match="disagrees with `predict`.*the output differs"):
        result.export(file, overwrite=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {file: "earlier"}


def test_export_with_wrong_pixels_writes_nothing(monkeypatch):
    result = run_on_images([OnnxChannelMeans()], {"aspect": "pad"})
    monkeypatch.setattr("ensembler.vision.networks.tensor_resizing.PADDING_LEVEL", 100)
    with pytest.raises(InputError, match="the output of the member 'channel_means.*differs"):
        result.export("model.onnx")
    assert not list(Path().glob("*model*"))


def test_export_stores_classes_and_members_in_both_formats():
    pool, y = make_embeddings("multiclass", widths=(8,))
    result = ensembler.concat(pool, np.array(["a", "b,c", "é", "z"])[y], metric="accuracy", holdout=0)
    result.export("model.onnx")
    result.export("model.keras")
    expected = {"task": "multiclass", "classes": list(result.classes), "members": ["e0"], "inputs": "embeddings"}
    assert {entry.key: json.loads(entry.value) for entry in onnx.load("model.onnx").metadata_props} == expected
    with ZipFile("model.keras") as archive:
        assert json.loads(archive.read("ensembler.json")) == expected


def test_export_command_writes_valid_model_with_inputs_named_after_members():
    pool, y = make_predictions("binary", candidates=2)
    result = ensembler.blend(
        {"predictions": pool[0], "a/b": pool[1]},
        y,
        metric="brier",
        fixed_weights={"a/b": 0.7, "predictions": 0.3},
        out="run",
    )
    assert main(["export", "run", "--out", "model.onnx"]) == 0
    onnx.checker.check_model("model.onnx", full_check=True)
    assert [entry.name for entry in onnx.load("model.onnx").graph.input] == list(result.weights)


def test_export_without_onnx_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ensembler.EnsemblerError, match="ONNX export.*onnx"):
        ensembler.blend(*make_predictions("binary"), metric="brier", holdout=0).export("model.onnx")


def test_export_of_table_takes_embeddings_and_says_so(caplog):
    rows = [
        f"{'ab'[index % 2]},{['card is late', 'fee is high'][index % 2]} {index},{index % 7}" for index in range(40)
    ]
    Path("rows.csv").write_text("\n".join(["label,body,age", *rows]))
    candidates = {"use": "table", "path": "rows.csv", "text": "body", "tabular": "age", "backbones": []}
    result = ensembler.run({"candidates": candidates, "labels": {"target": "label"}, "metric": "brier", "holdout": 0})
    actual = export_and_predict(result, result.compute_embeddings("rows.csv").values())
    np.testing.assert_allclose(actual, result.predict("rows.csv"), atol=1e-6)
    assert "takes embeddings" in caplog.text


def test_export_of_table_with_only_an_image_column_takes_images():
    Path("rows.csv").write_text(write_training_images(count=12).read_text().replace("\n", "\nleaves/", 12))
    candidates = {"use": "table", "path": "rows.csv", "image": "id", "tabular": [], "backbones": [OnnxChannelMeans()]}
    result = ensembler.run({"candidates": candidates, "labels": {"target": "label"}, "metric": "brier", "holdout": 0})
    np.testing.assert_allclose(export_and_predict(result, [IMAGES]), result.predict(IMAGES), atol=1e-3)
