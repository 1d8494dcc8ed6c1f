"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2016), which needs fewer multiplications.

For a tile d of (m + 2) x (m + 2) inputs and a kernel g, the m x m outputs are A' [(G g G') * (B' d B)] A. The product
`*` is elementwise, so summing it over the input channels is one matrix product for each of the (m + 2)^2 positions,
in place of 9 m^2: a factor of 4 for m = 4, and 2.25 for m = 2.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ensembler.data.pool import Array
from ensembler.vision.base import Tensor


class _Transforms(NamedTuple):
    """B', G and A'."""

    input: Array
    kernel: Array
    output: Array


def _compute_transforms(points: tuple[float, ...]) -> _Transforms:
    """The Toom-Cook matrices that evaluate polynomials at `points` and infinity, and interpolate their product."""

    def evaluate_powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    size = len(points) + 1
    interpolation = np.linalg.inv(evaluate_powers(size)).T.round(12)
    return _Transforms(*(m.astype("f") for m in (interpolation, evaluate_powers(3), evaluate_powers(size - 2).T)))


_TRANSFORMS = {2: _compute_transforms((0, 1, -1)), 4: _compute_transforms((0, 1, -1, 0.5, -2))}
"""By tile size. These points have a lower rounding error than 0, 1, -1, 2, -2."""
_MIN_OUTPUT_SIDES = {4: 20, 2: 7}
"""By tile size. With fewer tiles, reading the larger transformed kernel costs more than the multiplications saved."""
_MIN_CHANNELS = 64
"""With fewer input or output channels, the transforms cost more than the multiplications saved."""


def choose_tile_size(kernel_shape: tuple[int, ...], output_size: tuple[int, int]) -> int | None:
    """Return the fastest tile size for a convolution with stride 1, or None if a direct convolution is faster."""
    if kernel_shape[:2] != (3, 3) or min(kernel_shape[2:]) < _MIN_CHANNELS:
        return None
    return next((size for size, min_side in _MIN_OUTPUT_SIDES.items() if min(output_size) >= min_side), None)


def transform_kernel(kernel: Array, tile_size: int) -> Array:
    """From `(3, 3, inputs, outputs)` to `(tile_size + 2, tile_size + 2, inputs, outputs)`, columns first."""
    matrix = _TRANSFORMS[tile_size].kernel
    return np.einsum("ai,bj,ijcd->bacd", matrix, matrix, kernel, optimize=True).copy()


def _combine_slices(matrix: Array, slices: list[Tensor], axis: int) -> Tensor:
    """Multiply by `matrix` along a new `axis`. The barrier keeps XLA from recomputing this in the next step."""
    shape = [-1 if index == axis else 1 for index in range(slices[0].ndim + 1)]
    terms = (column.reshape(shape) * jnp.expand_dims(x, axis) for column, x in zip(matrix.T, slices, strict=True))
    return lax.optimization_barrier(reduce(jnp.add, terms))


def apply_convolution(x: Tensor, kernel: Tensor, padding: str) -> Tensor:
    """Convolve `(batch, height, width, channels)` with the result of `transform_kernel`."""
    window, border = len(kernel), int(padding == "SAME")
    tile_size = window - 2
    transforms = _TRANSFORMS[tile_size]
    batch, channels = len(x), x.shape[3]
    height, width = (side + 2 * border - 2 for side in x.shape[1:3])
    rows, columns = -(-height // tile_size), -(-width // tile_size)
    pads = [(border, border + -side % tile_size) for side in (height, width)]
    x = lax.optimization_barrier(jnp.pad(x, [(0, 0), *pads, (0, 0)]))
    for axis, count in ((1, rows), (3, columns)):
        slices = [lax.slice_in_dim(x, i, i + (count - 1) * tile_size + 1, tile_size, axis) for i in range(window)]
        x = _combine_slices(transforms.input, slices, 0)
    x = jnp.matmul(x.reshape(window**2, -1, channels), kernel.reshape(window**2, channels, -1))
    x = x.reshape(window, window, batch, rows, columns, -1)
    for axis in (4, 2):
        x = _combine_slices(transforms.output, list(x), axis)
    return x.reshape(batch, rows * tile_size, columns * tile_size, -1)[:, :height, :width]
