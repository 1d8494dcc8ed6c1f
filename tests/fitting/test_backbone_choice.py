from types import SimpleNamespace

import pytest
from PIL import Image

from ensembler.fitting import backbone_choice, default_backbones
from ensembler.fitting.backbone_choice import BackboneChooser
from ensembler.fitting.workload import Workload

SECONDS_AT_224 = {"EfficientNetB0": 10, "DINOv2Small": 100, "ConvNeXtTiny": 100}


@pytest.fixture(autouse=True)
def stop_clock(monkeypatch):
    monkeypatch.setattr(backbone_choice, "time", SimpleNamespace(perf_counter=lambda: 0.0))


@pytest.fixture
def choose_views(tmp_path):
    def estimate_seconds(options):
        (grid,) = options["views"]
        return SECONDS_AT_224[options["use"]] * grid["height"] * grid["width"] / 224**2

    def choose_image_views(seconds, use_extra_views=False, image_size=(8, 6)):
        Image.new("RGB", image_size).save(path := tmp_path / "image.png")
        chooser = BackboneChooser(Workload(None, None, 0, [[path]]), estimate_seconds, seconds)
        backbones = chooser.choose_image_backbones(use_extra_views)
        return {item["use"]: [(grid["height"], grid["width"]) for grid in item["views"]] for item in backbones}

    return choose_image_views


def make_text_chooser(text, seconds=10):
    return BackboneChooser(Workload(None, None, 0, text_columns=[[text]]), lambda _: 5, seconds)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (1000, {"EfficientNetB0": [224, 288], "DINOv2Small": [224]}),
        (115, {"EfficientNetB0": [224], "DINOv2Small": [224]}),
        (50, {"EfficientNetB0": [224], "DINOv2Small": [126]}),
        (12, {"EfficientNetB0": [224]}),
        (6, {"EfficientNetB0": [160]}),
        (0, {"EfficientNetB0": [64]}),
    ],
)
def test_image_backbones_fit_in_available_time(choose_views, seconds, expected):
    assert choose_views(seconds) == {name: [(side, side) for side in sides] for name, sides in expected.items()}


def test_extra_views_add_backbone(choose_views):
    assert "ConvNeXtTiny" in choose_views(1000, use_extra_views=True)


def test_views_of_elongated_images_keep_their_shape(choose_views):
    assert choose_views(1000, image_size=(40, 10))["DINOv2Small"] == [(112, 448)]


@pytest.mark.parametrize(("text", "name"), [("My card is late", "all-MiniLM"), ("Моя карта", "multilingual")])
def test_text_encoder_follows_alphabet(monkeypatch, text, name):
    monkeypatch.setattr(default_backbones, "find_spec", lambda _: True)
    (encoder,) = make_text_chooser(text).choose_text_backbones()
    assert name in encoder


@pytest.mark.parametrize(("spec", "seconds", "advice"), [(None, 10, "extra `torch`"), (True, 1, "--time-limit")])
def test_text_without_encoder_gets_advice(monkeypatch, spec, seconds, advice):
    monkeypatch.setattr(default_backbones, "find_spec", lambda _: spec)
    chooser = make_text_chooser("My card is late", seconds)
    assert chooser.choose_text_backbones() == [] and advice in chooser.notes[0]
