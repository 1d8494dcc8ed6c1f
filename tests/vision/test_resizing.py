import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image

from ensembler.vision.base import ResizeSpec
from ensembler.vision.resizing import PADDING_LEVEL, resize_image
from ensembler.vision.training.augmentation import EpochAugmentation
from ensembler.vision.training.options import NO_AUGMENTATION
from zoo_samples import make_image_source, make_noise_image, run_embed, write_noise_images

SIDES = st.integers(1, 60)


@given(SIDES, SIDES, SIDES, SIDES)
def test_crop_adds_no_padding(image_height, image_width, height, width):
    pixels = resize_image(Image.new("RGB", (image_width, image_height)), ResizeSpec(height, width, aspect="crop"))
    np.testing.assert_array_equal(pixels, np.zeros((height, width, 3)))


@given(SIDES, SIDES, SIDES, SIDES)
def test_pad_keeps_the_whole_image(image_height, image_width, height, width):
    frame = ResizeSpec(height, width, aspect="pad")
    geometry = frame.compute_geometry(image_height, image_width)
    is_image = resize_image(Image.new("RGB", (image_width, image_height)), frame)[..., 0] == 0
    assert is_image.sum() == geometry.height * geometry.width and (is_image.all(0).any() or is_image.all(1).any())


def test_aspect_views_match_numpy():
    pixels = make_noise_image(0, 4, 8)
    views = [{"size": 4, "aspect": "crop"}, {"size": 8, "aspect": ["pad", "stretch"]}]
    views.append({"size": 4, "aspect": "crop", "crop_fraction": 0.5, "resample": "nearest"})
    embeddings = run_embed(write_noise_images("one", ["a.png"], 4, 8), views=views)
    expected = {
        "pixels_4x4_crop": pixels[:, 2:6],
        "pixels_4x4_nearest_crop_center0.5": pixels[1:3, 3:5].repeat(2, 0).repeat(2, 1),
        "pixels_8x8": np.asarray(Image.fromarray(pixels).resize((8, 8), Image.Resampling.BILINEAR)),
        "pixels_8x8_pad": np.pad(pixels, [(2, 2), (0, 0), (0, 0)], constant_values=PADDING_LEVEL),
    }
    assert {name: embeddings[name][0].tolist() for name in embeddings} == {
        name: values.ravel().tolist() for name, values in expected.items()
    }


@pytest.mark.parametrize("aspect", ["crop", "pad"])
def test_training_resize_matches_prediction(aspect):
    image, frame = Image.fromarray(make_noise_image(0, 30, 50)), ResizeSpec(10, 12, aspect=aspect)
    augmented = EpochAugmentation(NO_AUGMENTATION, 0, 0).augment_image(image, "ab", frame)
    np.testing.assert_array_equal(augmented, resize_image(image, frame))


def test_each_aspect_is_trained_separately():
    source = make_image_source("images", views={"aspect": ["crop", "pad"], "flip": [False, True]}, train={"epochs": 1})
    candidates = source.list_candidates()
    assert len({(candidate.network_key, candidate.frame.aspect) for candidate in candidates}) == 2
    assert len({candidate.network_key for candidate in candidates}) == 2
