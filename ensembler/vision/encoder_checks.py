"""Example inputs for an encoder, and the comparison of two versions of its features."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ensembler.data.pool import Array
from ensembler.vision.encoder import Encoder

InputSize: TypeAlias = tuple[int, int] | None
"""The `(height, width)` of an encoder's images, or None for text."""

_EXAMPLE_TEXTS = (
    "Hello",
    "  Zoë paid €12.50 for TWO tickets\nto 東京! ",
    "This exceeds most token limits. " * 100,
)
_EXAMPLE_IMAGE_COUNT = 3


def make_example_batch(size: InputSize) -> Any:
    """Return three images or strings. Saved runs store their features, so the values must never change."""
    if size is None:
        return list(_EXAMPLE_TEXTS)
    index, y, x, channel = np.ogrid[1 : _EXAMPLE_IMAGE_COUNT + 1, : size[0], : size[1], :3]
    return ((index * y + (channel + 1) * x + 40 * index * channel) % (256 // index)).astype(np.float32)


def load_encoder_function(encoder: Encoder, size: InputSize) -> Callable[[Any], Array]:
    return encoder.load_image_function(*size) if size else encoder.load_text_function()


def measure_difference(actual: Array, expected: Array) -> float:
    """Return the largest difference relative to the largest expected value, or infinity if they are incomparable."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))
