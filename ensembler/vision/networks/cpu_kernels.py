"""Lowers a Keras model to a pure JAX function, replacing the layers that XLA runs slowly on a CPU.

The model is not modified. Layers without a replacement use their Keras implementation.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from ensembler.data.pool import Array
from ensembler.vision.base import Tensor
from ensembler.vision.networks import winograd
from ensembler.vision.networks.graph import LayerCall, LayerGraph
from ensembler.vision.networks.keras_backend import keras

layers = keras.layers

_MAX_KERNEL_TAPS = 25
"""A larger kernel, such as a transformer's patch embedding, would compile slowly when unrolled."""


class LoweredFunction(NamedTuple):
    """`call(weights, *inputs)`. The weights are arguments, since XLA is slow to compile large constants."""

    weights: Any
    call: Callable[..., Any]


def _wrap_keras_operation(operation: Any) -> LoweredFunction:
    variables = getattr(operation, "weights", [])

    def call(weights: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return operation(*args, **kwargs)

    return LoweredFunction([variable.value for variable in variables], call)


def _apply_silu(x: Tensor) -> Tensor:
    """sigmoid(x) = (1 + tanh(x / 2)) / 2, and XLA's tanh is cheaper than its exponential."""
    half = x * 0.5
    return half + half * lax.tanh(half)


def _apply_gelu(x: Tensor) -> Tensor:
    """Uses erf, which XLA vectorizes, instead of erfc."""
    half = x * 0.5
    return half + half * lax.erf(x * 0.5**0.5)


def get_activation(layer: Any) -> Callable[[Tensor], Tensor]:
    return {keras.activations.silu: _apply_silu, keras.activations.gelu: _apply_gelu}.get(
        layer.activation, layer.activation
    )


def pad_input(x: Tensor, window: tuple[int, int], strides: tuple[int, int], padding: str) -> Tensor:
    pads = lax.padtype_to_pads(x.shape[1:3], window, strides, padding)
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *((before, after, 0) for before, after in pads), (0, 0, 0)])
    return lax.optimization_barrier(x)  # Otherwise XLA slices the center tap from the unpadded input and recomputes it.


def _iter_taps(x: Tensor, window: tuple[int, int], strides: tuple[int, int], padding: str) -> Iterator[Tensor]:
    """For each (i, j) of the window, x[r * stride + i, c * stride + j] over all the output's (r, c)."""
    x = x if window == (1, 1) else pad_input(x, window, strides, padding)
    batch, height, width, channels = x.shape
    for i, j in product(*map(range, window)):
        ends = (batch, height - window[0] + i + 1, width - window[1] + j + 1, channels)
        yield lax.slice(x, (0, i, j, 0), ends, (1, *strides, 1))


def apply_depthwise_conv(x: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str) -> Tensor:
    """Sum each tap times its per-channel weights. XLA fuses this into one vectorized loop."""
    offsets = product(*map(range, kernel.shape[:2]))
    vectors = (lax.slice(kernel, (i, j, 0, 0), (i + 1, j + 1, *kernel.shape[2:])) for i, j in offsets)
    return reduce(lax.add, map(lax.mul, _iter_taps(x, kernel.shape[:2], strides, padding), vectors))


def _apply_conv(x: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str) -> Tensor:
    """Use a matrix product if the kernel is 1x1 or larger than the output, where XLA's convolution is 10x slower."""
    window = kernel.shape[:2]
    sides = zip(x.shape[1:3], strides, window, strict=True)
    is_output_small = any((side - (1 if padding == "SAME" else k)) // stride + 1 < k for side, stride, k in sides)
    if window != (1, 1) and not (is_output_small and window[0] * window[1] <= _MAX_KERNEL_TAPS):
        return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    x = lax.concatenate(list(_iter_taps(x, window, strides, padding)), 3)
    return lax.dot(x.reshape(-1, x.shape[3]), kernel.reshape(-1, kernel.shape[3])).reshape(*x.shape[:3], -1)


def _get_variable_value(variable: Any) -> Any:
    """Return a NumPy array, whose operations need no compilation, unless the variable is being traced."""
    value = variable.value
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)


def split_convolution(
    layer: Any, depthwise: Callable[..., Tensor] = apply_depthwise_conv
) -> list[tuple[Callable[..., Tensor], Array]] | None:
    """Return one or two (function, kernel) stages with output channels last, or None if `layer` is unsupported."""
    if not is_standard_layer(layer, layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D):
        return None
    if layer.dilation_rate != (1, 1) or getattr(layer, "depth_multiplier", 1) != 1:
        return None
    layer_type = type(layer)
    options = {"strides": layer.strides, "padding": layer.padding.upper()}
    kernel = _get_variable_value(layer.depthwise_kernel if layer_type is layers.SeparableConv2D else layer.kernel)
    if layer_type is layers.Conv2D:
        if layer.groups == 1:
            return [(partial(_apply_conv, **options), kernel)]
        return [(partial(depthwise, **options), kernel)] if kernel.shape[2:] == (1, layer.groups) else None
    stages: list[tuple[Callable[..., Tensor], Array]] = [(partial(depthwise, **options), kernel.swapaxes(2, 3))]
    if layer_type is layers.SeparableConv2D:
        stages.append(
            (partial(_apply_conv, strides=(1, 1), padding="VALID"), _get_variable_value(layer.pointwise_kernel))
        )
    return stages


def is_standard_layer(layer: Any, *layer_types: type) -> bool:
    """Whether `layer` is exactly one of `layer_types` (not a subclass), in float32 and channels-last."""
    return (
        type(layer) in layer_types
        and layer.dtype_policy.name == "float32"
        and getattr(layer, "data_format", "channels_last") == "channels_last"
    )


def is_channel_norm(node: Any) -> bool:
    rank = len(node.input_tensors[0].shape)
    return is_standard_layer(node.operation, layers.BatchNormalization) and node.operation.axis in (-1, rank - 1)


def _compute_scale_and_shift(norm: Any) -> tuple[Array, Array]:
    scale = (np.asarray(norm.gamma) if norm.scale else 1) / np.sqrt(np.asarray(norm.moving_variance) + norm.epsilon)
    return scale, (np.asarray(norm.beta) if norm.center else 0) - np.asarray(norm.moving_mean) * scale


def _choose_winograd_tile_size(call: LayerCall) -> int | None:
    layer, output_size = call.operation, call.node.outputs[0].shape[1:3]
    if type(layer) is not layers.Conv2D or layer.strides != (1, 1) or None in output_size:
        return None
    return winograd.choose_tile_size(tuple(layer.kernel.shape), output_size)


def _lower_convolution(
    layer_call: LayerCall, stages: list[tuple[Callable[..., Tensor], Array]], norm: Any
) -> LoweredFunction:
    """Fold in batch normalization: (x * kernel + bias) * scale + shift = x * (kernel * scale) + bias * scale + shift"""
    layer = layer_call.operation
    steps, kernels = [step for step, _ in stages], [kernel for _, kernel in stages]
    bias = np.asarray(layer.bias) if layer.use_bias else np.zeros(kernels[-1].shape[3], np.float32)
    if norm:
        scale, shift = _compute_scale_and_shift(norm)
        kernels[-1], bias = kernels[-1] * scale, bias * scale + shift
    if tile_size := _choose_winograd_tile_size(layer_call):
        steps = [partial(winograd.apply_convolution, padding=layer.padding.upper())]
        kernels = [winograd.transform_kernel(kernels[0], tile_size)]
    activation = get_activation(layer)

    def call(weights: Any, x: Tensor, **_: Any) -> Tensor:
        x = x.astype(np.float32)
        for step, kernel in zip(steps, weights[0], strict=True):
            x = step(x, kernel)
        return activation(x + weights[1])

    return LoweredFunction((kernels, bias.reshape(1, 1, 1, -1)), call)


def _apply_global_average_pool(x: Tensor, keepdims: bool) -> Tensor:
    """Use a matrix product, which needs no compilation. XLA's reduction recomputes the operations fused with it."""
    batch, height, width, channels = x.shape
    averaging_matrix = np.repeat(np.eye(batch, dtype=np.float32), height * width, axis=1) / (height * width)
    means = lax.dot(averaging_matrix, x.astype(np.float32).reshape(-1, channels))
    return means.reshape(batch, 1, 1, channels) if keepdims else means


def _apply_max_pool(x: Tensor, window: tuple[int, int], strides: tuple[int, int]) -> Tensor:
    """An elementwise maximum of the taps is vectorized, unlike XLA's window reduction."""
    return reduce(lax.max, _iter_taps(x.astype(np.float32), window, strides, "VALID"))


def _lower_call(call: LayerCall) -> LoweredFunction:
    operation = call.operation
    is_unpadded_pool = is_standard_layer(operation, layers.MaxPooling2D) and operation.padding == "valid"
    if is_unpadded_pool and prod(operation.pool_size) <= _MAX_KERNEL_TAPS:
        return LoweredFunction((), lambda weights, x, **_: _apply_max_pool(x, operation.pool_size, operation.strides))
    if is_standard_layer(operation, layers.GlobalAveragePooling2D):
        return LoweredFunction((), lambda weights, x, **_: _apply_global_average_pool(x, operation.keepdims))
    if is_channel_norm(call.node):
        return LoweredFunction(_compute_scale_and_shift(operation), lambda weights, x, **_: x * weights[0] + weights[1])
    if is_standard_layer(operation, layers.Activation):
        return LoweredFunction((), lambda weights, x, **_: get_activation(operation)(x))
    return _wrap_keras_operation(operation)


def _lower_for_cpu(graph: LayerGraph) -> list[LoweredFunction]:
    use_counts = Counter([*graph.outputs, *(tensor_id for call in graph.calls for tensor_id in call.inputs)])
    sole_consumers = {
        tensor_id: call for call in graph.calls for tensor_id in call.inputs if use_counts[tensor_id] == 1
    }
    steps, folded = [], set()
    for call in graph.calls:
        if call.outputs in folded:
            steps.append(LoweredFunction((), lambda weights, x, **_: x))
        elif stages := split_convolution(layer := call.operation):
            consumer, norm = sole_consumers.get(call.outputs[0]), None
            if consumer and is_channel_norm(consumer.node) and layer.activation is keras.activations.linear:
                norm = consumer.operation
                folded.add(consumer.outputs)
            steps.append(_lower_convolution(call, stages, norm))
        else:
            steps.append(_lower_call(call))
    return steps


def lower_graph(graph: LayerGraph, for_cpu: bool) -> LoweredFunction:
    """Lower `graph` for inference. The result's `call` returns the list of the graph's outputs."""
    steps = _lower_for_cpu(graph) if for_cpu else [_wrap_keras_operation(call.operation) for call in graph.calls]
    calls = [step.call for step in steps]
    return LoweredFunction(
        [step.weights for step in steps], lambda weights, x: graph.run_calls(map(partial, calls, weights), [x])
    )
