import numpy as np
import pytest

from ensembler.errors import RecipeError
from ensembler.vision.networks.builder import build_network
from ensembler.vision.networks.keras_backend import build_without_initializers, keras, run_in_isolated_thread
from ensembler.vision.networks.serialization import deserialize_model
from ensembler_plugins.backbones import timm_architectures
from ensembler_plugins.backbones.model_specs import MODEL_SPECS
from zoo_samples import make_image_source, make_noise_image, predict_in_full_precision


def build_layer_network(name, layer):
    return build_network(
        make_image_source("unused", {"use": name, "weights": "random", "layer": layer}).backbones[0], 32, 32
    )


def build_dense_model(*names):
    def build_model():
        x = inputs = keras.Input((8, 8, 3))
        for name in names:
            x = keras.layers.Dense(3, name=name)(x)
        return keras.Model(inputs, x)

    return run_in_isolated_thread(lambda: build_without_initializers(build_model, seed=0))


@pytest.mark.parametrize("port", [spec.port for spec in MODEL_SPECS if spec.port])
def test_port_variable_paths_have_no_dot(port):
    """PyTorch uses these paths as parameter names."""
    assert [
        weight.path
        for weight in timm_architectures.build_ported_model(port, 32, 32, "avg", None).weights
        if "." in weight.path
    ] == []


@pytest.mark.parametrize(
    ("name", "layer", "width"), [("ResNet18", "layer3.1", 256), ("DINOv2Small", "encoder.layer.8", 384)]
)
def test_network_accepts_pytorch_layer_name(name, layer, width):
    assert build_layer_network(name, layer).output_shape == (None, width)


def test_network_suggests_pytorch_layer_name():
    with pytest.raises(RecipeError, match=r"Did you mean 'layer3\.1'"):
        build_layer_network("ResNet18", "layer3.11")


@pytest.mark.parametrize(
    ("names", "expected"), [(["a.0", "a.0.b"], ["a-0", "a-0-b"]), (["a.0", "a-0"], ["a.0", "a-0"])]
)
def test_deserialize_model_escapes_layer_names(names, expected):
    original = build_dense_model(*names)
    model = deserialize_model(original.to_json(), original.get_weights(), "saved")
    assert [layer.name for layer in model.layers[1:]] == expected
    np.testing.assert_array_equal(
        predict_in_full_precision(model, [make_noise_image(0)]),
        predict_in_full_precision(original, [make_noise_image(0)]),
    )
