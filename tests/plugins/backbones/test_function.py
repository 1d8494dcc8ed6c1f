import pickle

import numpy as np
import pytest

import ensembler
from encoder_samples import embed_images, load_backbone, run_on_images, write_images
from ensembler.errors import InputError, PluginError, RecipeError


def compute_mean_color(images):
    return images.mean((1, 2))


def test_function_gets_pixels_in_0_to_255():
    expected = np.stack(write_images(sizes=[(5, 5)] * 2)).mean((1, 2))
    np.testing.assert_allclose(embed_images(compute_mean_color, views={"size": 5}), expected, 1e-6)


@pytest.mark.parametrize(("cache_key", "expected"), [(None, 2), ("v1", 1)])
def test_features_are_reused_only_with_cache_key(cache_key, expected):
    write_images()
    state = {"value": 1}
    backbone = {"use": lambda images: np.full((len(images), 1), state["value"]), "cache_key": cache_key}
    embed_images(backbone)
    state["value"] = 2
    assert (embed_images(backbone) == expected).all()


def test_reused_instance_misses_the_cache():
    write_images()
    state = {"value": 1}
    backbone = load_backbone(lambda images: np.full((len(images), 1), state["value"]))
    embed_images(backbone)
    state["value"] = 2
    assert (embed_images(backbone) == 2).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images, r"returned the shape .* expected \(\d, features\)"),
        (lambda _: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_faulty_function_is_reported(function, message):
    write_images()
    with pytest.raises(PluginError, match=message):
        embed_images(function)


def test_function_takes_the_modality_of_its_source():
    backbone = load_backbone(lambda texts: [[len(text)] for text in texts]).with_default_modality("text")
    assert (backbone.get_modality(), backbone.load_text_function()(["ab", ""]).tolist()) == ("text", [[2], [0]])


def test_training_is_rejected():
    candidates = {"use": "images", "path": "images", "backbones": compute_mean_color, "train": {"epochs": 1}}
    with pytest.raises(RecipeError, match="`train` needs Keras backbones, and compute_mean_color is not one"):
        ensembler.run({"candidates": candidates, "metric": "accuracy"})


def test_saved_function_needs_trust():
    result = run_on_images(lambda images: images.mean((1, 2)), out="run")
    with pytest.raises(InputError, match="pickle, which can execute arbitrary code.*--trust"):
        ensembler.load("run")
    np.testing.assert_array_equal(ensembler.load("run", trust=True).predict("images"), result.predict("images"))


def test_result_with_lambda_is_picklable():
    result = run_on_images(lambda images: images.mean((1, 2)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).predict("images"), result.predict("images"))
