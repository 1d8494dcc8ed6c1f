"""Converts Keras models to ONNX. The layers that ONNX has one fast operator for are replaced by it."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import onnx

from ensembler.errors import InputError
from ensembler.onnx_graph.builder import TensorSpec
from ensembler.onnx_graph.primitives import apply_operator
from ensembler.onnx_graph.tracing import convert_function
from ensembler.vision.base import Model, Tensor
from ensembler.vision.networks.cpu_kernels import is_standard_layer
from ensembler.vision.networks.graph import flatten_model
from ensembler.vision.networks.keras_backend import IS_JAX_BACKEND, keras

layers = keras.layers

_OPERATOR_BY_ACTIVATION = {keras.activations.gelu: "Gelu", keras.activations.hard_silu: "HardSwish"}


def convert_keras_model(model: Model, description: str = "The network") -> onnx.ModelProto:
    """Convert a functional model with one input and one output. The batch size is dynamic."""
    spec = TensorSpec("input", ("batch", *model.input_shape[1:]))
    return convert_function(partial(trace_keras_model, model), [spec], description)


def trace_keras_model(model: Model, x: Tensor) -> Tensor:
    """Call `model` inside a function that `convert_function` is tracing."""
    if not IS_JAX_BACKEND:
        raise InputError(f"Keras runs on {keras.config.backend()}, but conversion to ONNX needs KERAS_BACKEND=jax.")
    graph = flatten_model(model)
    return graph.run_calls([partial(_call_layer, call.operation) for call in graph.calls], [x])[0]


def _apply_activation(layer: Any, x: Tensor) -> Tensor:
    if layer.activation not in _OPERATOR_BY_ACTIVATION:
        return layer.activation(x)
    return apply_operator(_OPERATOR_BY_ACTIVATION[layer.activation], x.astype(jnp.float32))


def _call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else next(iter(kwargs.values()))
    if is_standard_layer(layer, layers.Activation):
        return _apply_activation(layer, x)
    if is_standard_layer(layer, layers.Dense):  # Unlike the layer itself, this keeps a float64 input's precision.
        x = x @ jnp.asarray(layer.kernel)
        return _apply_activation(layer, x + layer.bias.value if layer.use_bias else x)
    if is_standard_layer(layer, layers.GlobalAveragePooling2D):
        batch_size, _, _, channels = x.shape
        x = apply_operator("GlobalAveragePool", x.transpose(0, 3, 1, 2), shape=(batch_size, channels, 1, 1))
        return x.transpose(0, 2, 3, 1) if layer.keepdims else x.reshape(batch_size, channels)
    if is_standard_layer(layer, layers.LayerNormalization) and _is_affine_last_axis_norm(layer, x.ndim):
        weights = layer.gamma.value, layer.beta.value
        return apply_operator("LayerNormalization", x.astype(jnp.float32), *weights, epsilon=float(layer.epsilon))
    if _is_plain_attention(layer, args, kwargs):
        return _apply_attention(layer, *args)
    return layer(*args, **kwargs)


def _is_plain_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is attention from a query to a value, over one axis and without masks or other options."""
    if not (is_standard_layer(layer, layers.MultiHeadAttention) and [x.ndim for x in args] == [3, 3]):
        return False
    options = [*kwargs.values(), *map(layer.get_config().get, ("use_gate", "sliding_window"))]
    return all(option is None or option is False for option in options)


def _apply_attention(layer: Any, query: Tensor, value: Tensor) -> Tensor:
    queries = layer.query_dense(query) * layer.key_dim**-0.5
    weights = apply_operator("Softmax", jnp.einsum("bqhd,bkhd->bhqk", queries, layer.key_dense(value)))
    outputs = weights @ layer.value_dense(value).transpose(0, 2, 1, 3)
    return layer.output_dense(outputs.transpose(0, 2, 1, 3))


def _is_affine_last_axis_norm(layer: Any, rank: int) -> bool:
    return list(layer.axis) in ([-1], [rank - 1]) and layer.scale and layer.center and not layer.rms_scaling
