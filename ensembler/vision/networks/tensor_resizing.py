"""`resize_image` on tensors whose height and width are dynamic, for exported models.

Resampling an axis is a matrix product. The matrices are computed from the input's size with tensor operations, so
one formula covers every filter, cropping and padding. `xp` is `keras.ops` or `jax.numpy`.
"""

from typing import Any

import numpy as np

from ensembler.vision.base import Resample, ResizeSpec, Tensor
from ensembler.vision.resizing import PADDING_LEVEL

_LANCZOS_RADIUS = 3
_FIXED_POINT_SCALE = 2.0**22
"""Pillow quantizes its weights, which decides the many sums that would otherwise lie halfway between two levels."""
_MIN_DISTANCE = 1e-6
"""Avoids 0 / 0 in `sin(x) / x`, and in the padding, where no input pixel has a weight."""


def resize_tensor(images: Tensor, frame: ResizeSpec, xp: Any, is_height_first: bool = False) -> Tensor:
    """Resize `(batch, height, width, 3)` one axis at a time, and round after each. In float64, this equals Pillow."""
    rows, columns = (xp.ones_like(line) for line in (images[0, :, 0, 0], images[0, 0, :, 0]))
    height, width = compute_resized_size(xp.sum(rows), xp.sum(columns), frame, xp)
    passes = [(columns, width, frame.width), (rows, height, frame.height)]
    x = xp.transpose(images, (0, 3, 2, 1) if is_height_first else (0, 3, 1, 2))
    for ones, resized_size, output_size in reversed(passes) if is_height_first else passes:
        positions = _compute_offset(resized_size - output_size, frame, xp) + np.arange(output_size, dtype=np.float32)
        x = xp.matmul(x, _compute_weights(ones, positions, resized_size, frame.resample, xp))
        x = xp.clip(xp.floor(x + 0.5), 0.0, 255.0)
        if frame.aspect == "pad":
            x = xp.where(xp.logical_and(positions >= 0, positions < resized_size), x, float(PADDING_LEVEL))
        x = xp.transpose(x, (0, 1, 3, 2))
    return xp.transpose(x, (0, 3, 2, 1) if is_height_first else (0, 2, 3, 1))


def compute_resized_size(image_height: Tensor, image_width: Tensor, frame: ResizeSpec, xp: Any) -> tuple[Any, Any]:
    """As in `ResizeSpec.compute_geometry`. Adding 0.5 to an integer dividend keeps rounding errors from the floor."""
    height, width = (xp.ones_like(image_height) * side for side in frame.get_scaled_size())
    if frame.aspect == "stretch":
        return height, width
    select_size = xp.maximum if frame.aspect == "crop" else xp.minimum
    return (
        xp.maximum(select_size(height, xp.floor((image_height * width + 0.5) / image_width)), 1.0),
        xp.maximum(select_size(width, xp.floor((image_width * height + 0.5) / image_height)), 1.0),
    )


def _compute_offset(excess: Tensor, frame: ResizeSpec, xp: Any) -> Tensor:
    return xp.round(excess / 2) if frame.offset_rounding == "even" else xp.floor(excess / 2)


def _compute_weights(ones: Tensor, positions: Tensor, resized_size: Tensor, resample: Resample, xp: Any) -> Tensor:
    """Return `(input pixels, output pixels)`. `ones` has the input's length, and `positions` index the resized axis."""
    input_size, indices = xp.sum(ones), xp.expand_dims(xp.cumsum(ones) - 1, 1)
    centers = xp.expand_dims((positions + 0.5) * input_size / resized_size, 0)
    if resample == "nearest":
        return xp.where(xp.equal(indices, xp.floor(centers)), xp.ones_like(centers), 0.0)
    # When an image shrinks, the filter widens by the same factor, which prevents aliasing.
    weights = _apply_filter(xp.abs(indices + 0.5 - centers) / xp.maximum(input_size / resized_size, 1.0), resample, xp)
    weights = weights / xp.maximum(xp.sum(weights, axis=0, keepdims=True), _MIN_DISTANCE)
    return xp.round(weights * _FIXED_POINT_SCALE) / _FIXED_POINT_SCALE


def _apply_filter(distance: Tensor, resample: Resample, xp: Any) -> Tensor:
    if resample == "bilinear":
        return xp.maximum(1 - distance, 0.0)
    if resample == "bicubic":  # Keys' kernel with a = -0.5, which is 0 from a distance of 2.
        x = xp.minimum(distance, 2.0)
        return xp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    angle = np.pi * xp.maximum(distance, _MIN_DISTANCE)
    sinc_product = _LANCZOS_RADIUS * xp.sin(angle) * xp.sin(angle / _LANCZOS_RADIUS) / (angle * angle)
    return xp.where(distance < _LANCZOS_RADIUS, sinc_product, 0.0)
