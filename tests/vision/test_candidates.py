from pathlib import Path

import pytest
import yaml

from ensembler.errors import RecipeError
from ensembler.recipe.validation import read_recipe
from zoo_samples import get_sample_registry, make_image_source


def list_candidate_names(views, backbones="pixels"):
    return [candidate.name for candidate in make_image_source("images", backbones, views=views).list_candidates()]


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        ([], ["8x8"]),
        ({"height": [4, 6], "flip": [False, True]}, ["4x8", "4x8_flip", "6x8", "6x8_flip"]),
        ({"size": {"from": 4, "to": 9, "step": 2}}, ["4x4", "6x6", "8x8"]),
        ({"size": 6, "height": 5}, ["5x6"]),
        ({"size": range(4, 6)}, ["4x4", "5x5"]),
        ({"contrast": {"from": "0.9", "to": "1.1", "step": "0.1"}}, ["8x8", "8x8_contrast0.9", "8x8_contrast1.1"]),
        ([{"size": 8, "flip": "no"}, {"rotate": 0}, {"shift_x": -0.25}], ["8x8", "8x8_shift_x-0.25"]),
        ({"rotate": 15, "filter": "blur", "resample": "bicubic"}, ["8x8_bicubic_blur_rotate15"]),
    ],
)
def test_expand_candidates_gives_sorted_names(views, expected):
    assert list_candidate_names(views) == [f"pixels_{suffix}" for suffix in expected]


def test_expand_candidates_applies_backbone_views_layer_and_label():
    backbone = {"use": "ResNet18", "layer": "layer2.1", "pooling": "max", "views": {"size": 64}}
    names = list_candidate_names({"size": 40}, [backbone, {"use": "VGG16", "label": "old"}])
    assert names == ["ResNet18_layer2.1_max_64x64", "old_40x40"]


@pytest.mark.parametrize(
    ("views", "backbones", "message"),
    [
        ({"heigth": 8}, "pixels", "no view named 'heigth'. Did you mean 'height'"),
        ({"size": "0x224"}, "pixels", "size: expected a valid integer.*0x224"),
        ({"size": []}, "pixels", "at least one value"),
        ({"size": {"from": 9, "to": 4, "step": 1}}, "pixels", "increasing range"),
        ({"size": {"from": 4, "to": "inf", "step": 1}}, "pixels", "increasing range"),
        ({"size": {"from": 4, "to": "1e12", "step": 1}}, "pixels", "over 100,000"),
        ({"height": range(4, 404), "width": range(4, 404)}, "pixels", "over 100,000"),
        ({"height": range(40, 340), "width": range(40, 340)}, ["VGG16", "VGG19"], "over 100,000"),
        ([224], "pixels", "expected a grid"),
        ({"width": 70}, "Xception", "299x70 is too small for Xception, which needs at least 71x71"),
        ({}, ["ResNet5O"], "no backbone named 'ResNet5O'. Did you mean 'ResNet50'"),
        ({}, [{"use": "VGG16", "wieghts": "random"}], "Did you mean 'weights'"),
        ({}, ["VGG16", {"use": "VGG16", "weights": "random"}], "distinct `label`"),
        ({}, [{"use": "VGG16", "label": "../up"}], "label"),
    ],
)
def test_read_recipe_rejects_invalid_views_or_backbones(views, backbones, message):
    with pytest.raises(RecipeError, match=message):
        list_candidate_names(views, backbones)


def test_resolved_recipe_round_trips():
    recipe = read_recipe("beans", ["candidates.path=leaves"], get_sample_registry())
    Path("resolved.yaml").write_text(recipe.to_yaml())
    assert read_recipe("resolved.yaml", [], get_sample_registry()).candidates == recipe.candidates
    assert yaml.safe_load(recipe.to_yaml())["candidates"]["path"] == str(Path("leaves").absolute())
