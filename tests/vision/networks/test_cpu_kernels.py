import jax
import numpy as np
import pytest

from ensembler.vision.networks import compilation, cpu_kernels
from ensembler.vision.networks.graph import flatten_model
from ensembler.vision.networks.keras_backend import (
    build_without_initializers,
    keras,
    run_in_isolated_thread,
    use_full_precision,
)
from zoo_samples import (
    assert_close,
    assign_random_weights,
    build_small_model,
    make_image_source,
    predict_in_full_precision,
)

layers = keras.layers
X = np.random.default_rng(0).normal(size=(2, 9, 12, 4)).astype(np.float32)


class DoubledConv2D(layers.Conv2D):
    def call(self, x):
        return 2 * super().call(x)


def build_supported_branches(x):
    convolutions = [
        layers.DepthwiseConv2D(3, strides=2, padding="same"),
        layers.DepthwiseConv2D((2, 5), use_bias=False),
        layers.Conv2D(4, 3, groups=4, padding="same"),
        layers.SeparableConv2D(5, 3, strides=2),
        layers.Conv2D(5, 1, strides=2),
        layers.Conv2D(5, (5, 3), strides=3, padding="same"),
        layers.Conv2D(5, 3, activation="silu"),
        layers.MaxPooling2D((3, 2), strides=2),
    ]
    return [
        layers.Activation("gelu")(layers.BatchNormalization(scale=index % 2)(layer(x)))
        for index, layer in enumerate(convolutions)
    ]


def build_unsupported_branches(x):
    shared, reused = layers.Conv2D(4, 1), layers.Conv2D(4, 1)(x)
    return [
        layers.DepthwiseConv2D(3, depth_multiplier=2)(x),
        layers.DepthwiseConv2D(3, dilation_rate=2)(x),
        layers.Conv2D(4, 3, groups=2)(x),
        DoubledConv2D(3, 1)(x),
        layers.BatchNormalization(center=False)(reused) + reused,
        layers.BatchNormalization(axis=1)(layers.Conv2D(4, 1)(x)),
        shared(layers.BatchNormalization()(shared(x))),
        keras.Sequential([layers.DepthwiseConv2D(3), layers.LayerNormalization()])(x),
        layers.Dropout(0.5)(x),
    ]


def build_branched_model(branches):
    def build():
        x = keras.Input(X.shape[1:])
        return keras.Model(x, layers.Concatenate()([layers.Flatten()(branch) for branch in branches(x)]))

    return assign_random_weights(run_in_isolated_thread(lambda: build_without_initializers(build, seed=0)))


@pytest.mark.parametrize("for_cpu", [True, False])
@pytest.mark.parametrize("branches", [build_supported_branches, build_unsupported_branches])
def test_lower_graph_matches_keras(branches, for_cpu):
    model = build_branched_model(branches)
    weights, call = cpu_kernels.lower_graph(flatten_model(model), for_cpu)
    with use_full_precision():
        assert_close(np.asarray(jax.jit(call)(weights, X)[0]), predict_in_full_precision(model, X), 1e-5)


@pytest.mark.parametrize(("height", "width", "padding"), [(13, 16, "same"), (23, 28, "valid"), (22, 21, "same")])
def test_lower_graph_with_winograd_convolution_matches_keras(height, width, padding):
    images = np.random.default_rng(0).normal(size=(2, height, width, 64)).astype(np.float32)

    def build():
        x = keras.Input(images.shape[1:])
        return keras.Model(x, layers.BatchNormalization()(layers.Conv2D(70, 3, padding=padding)(x)))

    model = assign_random_weights(run_in_isolated_thread(lambda: build_without_initializers(build, seed=0)))
    weights, call = cpu_kernels.lower_graph(flatten_model(model), for_cpu=True)
    with use_full_precision():
        program = jax.jit(call).lower(weights, images)
    assert "stablehlo.convolution" not in program.as_text()
    assert_close(np.asarray(program.compile()(weights, images)[0]), predict_in_full_precision(model, images), 1e-5)


def test_lower_graph_removes_grouped_convolutions_for_cpu():
    weights, call = cpu_kernels.lower_graph(flatten_model(build_branched_model(build_supported_branches)), for_cpu=True)
    with use_full_precision():
        text = jax.jit(call).lower(weights, X).as_text()
    assert text.count("stablehlo.convolution") == text.count("feature_group_count = 1 ") == 1


@pytest.mark.usefixtures("use_cpu_device")
def test_compiled_network_on_gpu_skips_cpu_kernels_and_uses_full_precision(monkeypatch):
    monkeypatch.setattr(compilation, "_is_cpu", lambda: False)
    monkeypatch.setattr(cpu_kernels, "_lower_for_cpu", None)
    network = compilation.CompiledNetwork(
        make_image_source("unused", build_small_model(), views={"size": 8}).list_candidates()[0]
    )
    predict, images = network.make_predict_function(2), X[:, :8, :8, :3]
    assert_close(np.asarray(predict(images)), predict_in_full_precision(network.model, images), 1e-5)
    assert "operand_precision={highest,highest}" in predict.func.as_text()
