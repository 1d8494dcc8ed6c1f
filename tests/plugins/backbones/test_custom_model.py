from pathlib import Path

import numpy as np
import pytest

from ensembler.errors import EnsemblerError
from ensembler.vision.networks.keras_backend import keras
from zoo_samples import (
    assert_close,
    build_small_model,
    get_single_embedding,
    make_noise_image,
    predict_in_full_precision,
    run_embed,
    set_value,
    write_class_directories,
)

X = np.array([make_noise_image(seed) for seed in range(4)], np.float32)


def test_keras_model_object_and_file_give_same_pooled_features():
    model = build_small_model((8, 8, 3))
    model.save("custom.keras")
    embeddings = run_embed(write_class_directories(), backbones=[model, Path("custom.keras")])
    assert list(embeddings) == ["custom_8x8", "small_8x8"]
    for features in embeddings.values():
        assert_close(features, predict_in_full_precision(model, X).mean(axis=(1, 2)))


def test_keras_model_applies_layer_pooling_and_preprocess_options():
    model = build_small_model()
    backbone = {"use": "keras", "model": model, "layer": "first", "pooling": "max", "preprocess": "tf"}
    expected = predict_in_full_precision(keras.Model(model.input, model.get_layer("first").output), X / 127.5 - 1).max(
        axis=(1, 2)
    )
    assert_close(
        run_embed(write_class_directories(), backbones=backbone, views={"size": 8})["small_first_max_8x8"], expected
    )


def test_keras_model_misses_cache_after_weight_change():
    model = build_small_model((8, 8, 3))
    before = get_single_embedding(run_embed(write_class_directories(), backbones=model))
    set_value(model.get_layer("second").bias, np.asarray(model.get_layer("second").bias) + 100)
    assert_close(get_single_embedding(run_embed("pets", backbones=model)), before + 100)


def test_keras_model_accepts_subclassed_model():
    class GlobalMaxModel(keras.Model):
        def call(self, images):
            return keras.ops.max(images, axis=(1, 2))

    np.testing.assert_array_equal(
        get_single_embedding(run_embed(write_class_directories(), backbones=GlobalMaxModel(), views={"size": 8})),
        X.max(axis=(1, 2)),
    )


def save_lambda_model(path):
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x: x, output_shape=(8, 8, 3))]).save(path)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (save_lambda_model, "custom.keras cannot be loaded without running code"),
        (lambda path: Path(path).write_text("oops"), "custom.keras cannot be read as a Keras model"),
        (lambda path: None, "custom.keras cannot be read as a Keras model: No such file"),
        (
            lambda path: build_small_model((9, 9, 3)).save(path),
            "8x8 does not fit .*custom.keras, which accepts only 9x9",
        ),
        (lambda path: build_small_model((8, 8, 1)).save(path), "expected RGB images"),
        (lambda path: keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(1, 11)]).save(path), "8x8"),
    ],
)
def test_keras_model_rejects_invalid_file(write_file, message):
    write_file("custom.keras")
    with pytest.raises(EnsemblerError, match=message):
        run_embed(write_class_directories(), backbones="custom.keras", views={"size": 8})
