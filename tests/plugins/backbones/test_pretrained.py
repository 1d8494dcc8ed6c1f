import hashlib
import inspect
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from ensembler.errors import InputError, RecipeError
from ensembler.vision.base import IMAGENET_STD
from ensembler.vision.networks.builder import build_network
from ensembler.vision.networks.keras_backend import (
    build_without_initializers,
    keras,
    run_in_isolated_thread,
    use_full_precision,
)
from ensembler_plugins.backbones.model_specs import MODEL_SPECS
from zoo_samples import (
    Pixels,
    assert_close,
    assign_random_weights,
    get_single_embedding,
    make_image_source,
    make_noise_image,
    predict_in_full_precision,
    run_embed,
    set_value,
    write_class_directories,
)

APPLICATIONS = [spec for spec in MODEL_SPECS if spec.preprocessing]
X = np.array([make_noise_image(seed, 32, 33) for seed in range(2)], np.float32)


def build_application(name, weights=None):
    options = {"include_top": False, "weights": weights, "input_shape": X.shape[1:], "pooling": "avg"}
    return run_in_isolated_thread(
        lambda: build_without_initializers(lambda: getattr(keras.applications, name)(**options), seed=0)
    )


def create_backbone(name, **options):
    return make_image_source("unused", {"use": name, **options}).backbones[0]


def get_preprocess_function(name):
    return sys.modules[getattr(keras.applications, name).__module__].preprocess_input


def test_model_specs_cover_all_keras_applications():
    names = {name for name, _ in inspect.getmembers(keras.applications, inspect.isfunction)}
    assert {spec.name for spec in APPLICATIONS} == names


def test_model_specs_match_application_preprocessing():
    def preprocess_images(mode):
        backbone_type = type("Probe", (Pixels,), {"preprocessing": lambda self: mode, "__module__": __name__})
        return predict_in_full_precision(build_network(backbone_type(), 32, 33), X).reshape(X.shape)

    by_mode = {mode: preprocess_images(mode) for mode in ("none", "tf", "torch", "caffe")}
    for spec in APPLICATIONS:
        assert_close(by_mode[spec.preprocessing], get_preprocess_function(spec.name)(X.copy()), 1e-6)


@pytest.mark.parametrize("name", ["MobileNetV3Small", "VGG16"])
def test_weights_file_reproduces_keras_features(name):
    model = assign_random_weights(build_application(name))
    model.save_weights("custom.weights.h5")
    backbone = {"use": name, "weights": "custom.weights.h5"}
    features = get_single_embedding(
        run_embed(write_class_directories("pets", 2, 32, 33), backbones=backbone, views={"height": 32, "width": 33})
    )
    assert_close(features, predict_in_full_precision(model, get_preprocess_function(name)(X.copy())))
    assert features.shape[1] == create_backbone(name).spec.feature_count


def test_imagenet_weights_by_name_match_weights_file(monkeypatch):
    """The file has the legacy format of Keras's published weights, with the deviation stored as the variance."""
    from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

    model = assign_random_weights(build_application("EfficientNetB0"))
    set_value(model.get_layer("normalization").weights[1], IMAGENET_STD)
    with h5py.File("efficientnetb0_notop.h5", "w") as file:
        save_weights_to_hdf5_group(file, model)
    digest = hashlib.md5(Path("efficientnetb0_notop.h5").read_bytes()).hexdigest()
    monkeypatch.setattr("keras.src.applications.efficientnet.WEIGHTS_HASHES", {"b0": ("", digest)})
    monkeypatch.setattr("keras.src.utils.file_utils.get_file", lambda name, *_, **__: name)
    stem = {"layer": "block1a_project_bn"}
    by_name, by_file = (
        predict_in_full_precision(build_network(create_backbone("EfficientNetB0", weights=weights, **stem), 32, 33), X)
        for weights in ("imagenet", "efficientnetb0_notop.h5")
    )
    with use_full_precision():
        model.get_layer("normalization").finalize_state()
    mean = np.asarray(model.get_layer("normalization").weights[0])
    rescaled = 255 * ((X / 255 - mean) / np.sqrt(IMAGENET_STD) + mean)
    expected = predict_in_full_precision(
        keras.Model(model.input, model.get_layer(stem["layer"]).output), rescaled
    ).mean(axis=(1, 2))
    assert_close(by_name, expected)
    assert_close(by_file, expected)


def test_keras_download_failure_lists_alternatives(monkeypatch):
    def reject_download(*_, **__):
        raise Exception("URL fetch failure")

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", reject_download)
    with pytest.raises(InputError, match="URL fetch failure.*hf:timm/resnet50.a1_in1k, the path of a file, or random"):
        run_embed(write_class_directories(), backbones="ResNet50")


def test_random_weights_depend_on_seed():
    first, repeated, other = (
        create_backbone("VGG16", weights="random", seed=seed).build(32, 32).get_weights()[0] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_fingerprint_depends_on_file_content_not_name(tmp_path):
    for name, content in (("a.h5", "one"), ("b.h5", "one"), ("c.h5", "two")):
        (tmp_path / name).write_text(content)
    a, b, c = (create_backbone("VGG16", weights=f"{name}.h5").fingerprint() for name in "abc")
    assert a == b != c
    with pytest.raises(InputError, match="a.h5 does not contain weights for VGG16"):
        create_backbone("VGG16", weights="a.h5").build(32, 32)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("ResNet18", "imagenet", "Keras has no ImageNet weights for ResNet18.*hf:timm/resnet18.a1_in1k"),
        ("VGG16", "hf:timm/vgg16.tv_in1k", "only ConvNeXtTiny, .* accept hf:"),
        ("VGG16", "model.pth", "expected imagenet, random, hf:OWNER/NAME, or a file"),
    ],
)
def test_recipe_rejects_unsupported_weights(name, weights, message):
    with pytest.raises(RecipeError, match=message):
        create_backbone(name, weights=weights)


def test_random_weights_are_independent_of_other_layer_shapes():
    def build_weights(size):
        layers = [keras.Input((size,)), keras.layers.Dense(3), keras.layers.Dense(3)]
        return build_without_initializers(lambda: keras.Sequential(layers), seed=0).get_weights()

    np.testing.assert_array_equal(build_weights(2)[2], build_weights(5)[2])
