import numpy as np
import pytest

from ensembler.vision.networks.keras_backend import build_without_initializers, keras, run_in_isolated_thread
from zoo_samples import assert_close, assign_random_weights, predict_in_full_precision

pytest.importorskip("onnx")

from ensembler.onnx_graph.builder import create_session
from ensembler.vision.networks.onnx_conversion import convert_keras_model

layers = keras.layers


def apply_convolutions(x):
    for activation in ("relu", "hard_silu"):
        x = layers.Activation(activation)(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    return layers.GlobalAveragePooling2D()(layers.MaxPooling2D(3, 2, "same")(x))


def apply_transformer(x):
    x = layers.LayerNormalization()(layers.Dense(8, "gelu")(layers.Reshape((36, 3))(x)))
    x = layers.MultiHeadAttention(2, 3)(x, x[:, :20])
    return layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)[:, 7]


def build_model(apply_layers):
    def build():
        return keras.Model(images := keras.Input((6, 6, 3)), apply_layers(images))

    return assign_random_weights(run_in_isolated_thread(lambda: build_without_initializers(build, seed=0)))


@pytest.mark.parametrize("apply_layers", [apply_convolutions, apply_transformer])
def test_convert_keras_model_matches_keras(apply_layers):
    model, x = build_model(apply_layers), np.random.default_rng(0).standard_normal((3, 6, 6, 3), np.float32)
    (actual,) = create_session(convert_keras_model(model)).run(None, {"input": x})
    assert_close(actual, predict_in_full_precision(model, x))


def test_convert_keras_model_transposes_only_the_input_of_convolutions():
    operators = [node.op_type for node in convert_keras_model(build_model(apply_convolutions)).graph.node]
    assert operators.count("Transpose") == 1
