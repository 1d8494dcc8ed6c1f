import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ensembler
from encoder_samples import load_backbone, run_on_images, save_and_load
from ensembler.errors import InputError, PluginError, RecipeError
from ensembler.extend import OnnxGraph
from ensembler.testing import check_component
from ensembler.vision.encoder_files import convert_encoder, load_encoder

IMAGES = np.arange(24, dtype=np.float32).reshape(2, 2, 2, 3)


class MeanColor(ensembler.Encoder):
    name = "mean_color"
    size = 8
    scale: float = 1

    def load_image_function(self, height, width):
        return lambda images: self.scale * images.mean((1, 2))


class FailingConversion(MeanColor):
    def to_onnx(self, size=None):
        raise RuntimeError("Unsupported operator")


class WrongGraph(MeanColor):
    def to_onnx(self, size=None):
        onnx = pytest.importorskip("onnx")
        text = "g (float[N, H, W, 3] x) => (float[N, 3] y) {y = ReduceMax<axes = [1, 2], keepdims = 0>(x)}"
        return OnnxGraph(
            onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}').SerializeToString()
        )


def make_registry(encoder_type):
    registry = ensembler.Registry.installed()
    registry.add(encoder_type)
    return registry


def test_registered_encoder_loads_without_trust():
    saved = save_and_load(MeanColor(scale=2), (2, 2), registry=make_registry(MeanColor))
    np.testing.assert_array_equal(saved.load_image_function(2, 2)(IMAGES), 2 * IMAGES.mean((1, 2)))


def test_unregistered_encoder_needs_trust():
    with pytest.raises(InputError, match="--trust.*no backbone named 'mean_color'.*--plugin"):
        save_and_load(MeanColor(), (2, 2))


def test_failed_conversion_keeps_the_run(caplog):
    registry = make_registry(FailingConversion)
    result = run_on_images("mean_color", registry, out="run")
    assert "cannot be converted to ONNX: Unsupported operator" in caplog.text
    np.testing.assert_array_equal(ensembler.load("run", registry=registry).predict("images"), result.predict("images"))


def test_graph_with_other_features_is_rejected():
    with pytest.raises(RecipeError, match="the graph's features differ"):
        convert_encoder(WrongGraph(), (2, 2))


def test_changed_encoder_is_rejected(monkeypatch):
    saved = save_and_load(MeanColor(), (2, 2), registry=make_registry(MeanColor))
    monkeypatch.setattr(MeanColor, "load_image_function", lambda *_: lambda images: images.max((1, 2)))
    with pytest.raises(InputError, match="returns other features than when"):
        saved.load_image_function(2, 2)


def test_unpicklable_function_fails_only_on_raw_inputs():
    lock = threading.Lock()
    saved = save_and_load(load_backbone(lambda images: lock and images.mean((1, 2))), (2, 2))
    with pytest.raises(InputError, match="predicts only from embeddings"):
        saved.load_image_function(2, 2)


def test_edited_archive_is_rejected():
    saved = save_and_load(MeanColor(), (2, 2), trust=True)
    saved.file.write_bytes(saved.file.read_bytes() + b"0")
    with pytest.raises(InputError, match="is damaged"):
        load_encoder(saved.file, saved.digest, ensembler.Registry(), trust=True)


@pytest.mark.parametrize(("backbone", "module", "extra"), [("hf:a/b", "timm", "torch"), ("a.onnx", "onnx", "onnx")])
def test_missing_extra_is_named(backbone, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RecipeError, match=f"needs .*{module}.* Install the extra `{extra}`"):
        ensembler.embed(Path(), backbones=backbone)


def test_check_component_accepts_encoder():
    check_component(MeanColor)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images, "finite features of shape"),
        (lambda images: np.negative(images, out=images).mean((1, 2)), "must not modify the batch"),
        (lambda images: np.random.default_rng().random((len(images), 2)), "same features and fingerprint"),
        (lambda images: (images - images.mean()).mean((1, 2)), "independent of the other rows"),
    ],
)
def test_check_component_rejects_faulty_encoder(function, message):
    with pytest.raises(PluginError, match=message):
        check_component(type("Faulty", (MeanColor,), {"load_image_function": lambda *_: function}))
