"""Replaces the layers whose gradients XLA computes slowly on a CPU. Weights come from the current Keras scope."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ensembler.vision.base import Tensor
from ensembler.vision.networks import cpu_kernels
from ensembler.vision.networks.graph import LayerCall
from ensembler.vision.networks.keras_backend import keras


def _compute_channel_mean(x: Tensor) -> Tensor:
    """Uses a matrix product, which is several times faster than XLA's reduction."""
    rows = x.reshape(-1, x.shape[-1])
    return (jnp.full((1, len(rows)), 1 / len(rows), x.dtype) @ rows)[0]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalize_batch(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and the batch mean and variance. No gradient flows through the last two."""
    return _normalize_batch_forward(x, gamma, beta, epsilon)[0]


def _normalize_batch_forward(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Any, Any]:
    mean = _compute_channel_mean(x)
    variance = _compute_channel_mean((x - mean) ** 2)
    inverse_std = lax.rsqrt(variance + epsilon)
    return ((x - mean) * (inverse_std * gamma) + beta, mean, variance), (x, mean, inverse_std, gamma)


def _normalize_batch_backward(epsilon: float, residuals: Any, gradients: Any) -> tuple[Tensor, Tensor, Tensor]:
    """With h = (x - mean) * inverse_std, dx = gamma * inverse_std * (g - mean(g) - h * mean(g * h))."""
    (x, mean, inverse_std, gamma), g = residuals, lax.optimization_barrier(gradients[0])
    h, count = (x - mean) * inverse_std, x.size // x.shape[-1]
    mean_g, mean_gh = _compute_channel_mean(g), _compute_channel_mean(g * h)
    return gamma * inverse_std * (g - mean_g - h * mean_gh), mean_gh * count, mean_g * count


_normalize_batch.defvjp(_normalize_batch_forward, _normalize_batch_backward)


def _apply_batch_norm_layer(layer: Any, x: Tensor, **_: Any) -> Tensor:
    ones = jnp.ones(x.shape[-1], x.dtype)
    gamma, beta = layer.gamma.value if layer.scale else ones, layer.beta.value if layer.center else 0 * ones
    y, *batch_statistics = _normalize_batch(x, gamma, beta, layer.epsilon)
    for moving, current in zip((layer.moving_mean, layer.moving_variance), batch_statistics, strict=True):
        moving.assign(layer.momentum * moving.value + (1 - layer.momentum) * current)
    return y


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _apply_depthwise(x: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str) -> Tensor:
    return cpu_kernels.apply_depthwise_conv(x, kernel, strides, padding)


def _backpropagate_depthwise(
    strides: tuple[int, int], padding: str, residuals: Any, g: Tensor
) -> tuple[Tensor, Tensor]:
    """The kernel gradient is accumulated one pixel row at a time, so that all taps reuse the CPU cache."""
    (x, kernel), (batch, height, width, channels) = residuals, g.shape
    g = lax.optimization_barrier(g)  # Otherwise XLA recomputes it for each tap.
    kernel_height, kernel_width = kernel.shape[:2]
    padded = cpu_kernels.pad_input(x, kernel.shape[:2], strides, padding)

    def add_row(index: Tensor, sums: list[Tensor]) -> list[Tensor]:
        image, row, zero = lax.div(index, height), lax.rem(index, height), 0 * index
        window = lax.dynamic_slice(
            padded, (image, row * strides[0], zero, zero), (1, kernel_height, *padded.shape[2:])
        )[0]
        row_gradient = lax.dynamic_slice(g, (image, row, zero, zero), (1, 1, width, channels))[0]
        span = (width - 1) * strides[1] + 1
        return [
            total + lax.slice_in_dim(window, j, j + span, strides[1], 1) * row_gradient for j, total in enumerate(sums)
        ]

    sums = lax.fori_loop(
        0, batch * height, add_row, [jnp.zeros((kernel_height, width, channels), g.dtype)] * kernel_width
    )
    # The input gradient is g, dilated by the strides and convolved with the flipped kernel.
    leading_pads = [
        before for before, _ in lax.padtype_to_pads(x.shape[1:3], (kernel_height, kernel_width), strides, padding)
    ]
    sides = zip(x.shape[1:3], (height, width), (kernel_height, kernel_width), strides, leading_pads, strict=True)
    pads = [
        (k - 1 - before, size + before - (out - 1) * stride - 1, stride - 1) for size, out, k, stride, before in sides
    ]
    dilated = lax.pad(g, np.float32(0), [(0, 0, 0), *pads, (0, 0, 0)])
    input_gradient = cpu_kernels.apply_depthwise_conv(dilated, kernel[::-1, ::-1], (1, 1), "VALID")
    return input_gradient, jnp.stack(sums, axis=1).sum(axis=2, keepdims=True)


_apply_depthwise.defvjp(
    lambda x, kernel, *options: (cpu_kernels.apply_depthwise_conv(x, kernel, *options), (x, kernel)),
    _backpropagate_depthwise,
)


def get_cpu_rewrite(call: LayerCall, is_training: bool) -> Callable[..., Tensor] | None:
    """Return a faster implementation of `call`, or None if there is none."""
    layer = call.operation
    if is_training and cpu_kernels.is_channel_norm(call.node) and not getattr(layer, "renorm", False):
        return partial(_apply_batch_norm_layer, layer)
    if cpu_kernels.is_standard_layer(layer, keras.layers.Activation):
        return lambda x, **_: cpu_kernels.get_activation(layer)(x)
    if not (stages := cpu_kernels.split_convolution(layer, _apply_depthwise)):
        return None

    def apply_convolution(x: Tensor, **_: Any) -> Tensor:
        for step, kernel in stages:
            x = step(x, kernel)
        return cpu_kernels.get_activation(layer)(x + layer.bias.value if layer.use_bias else x)

    return apply_convolution
