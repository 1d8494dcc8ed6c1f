"""Interprets an array as an image, and rejects one whose layout or scale is ambiguous."""

import numpy as np
from PIL import Image

from ensembler.data.pool import Array
from ensembler.vision.decoding import LoadedImage
from ensembler.vision.pixel_format import MAX_8_BIT, PixelFormat

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_NORMALIZED_VALUE = 4.0
"""Floats up to this are taken to be scaled to 0-1 or standardized. ImageNet's statistics map white to 2.64."""


def _validate_shape(array: Array) -> Array:
    """Return `array` as gray `(height, width)`, RGB or RGBA."""
    if array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS)):
        return array[..., 0] if array.shape[2:] == (1,) else array
    message = (
        f"its shape is {array.shape}, expected (height, width) or (height, width, channels) with 1, 3 or 4 channels"
    )
    if array.size and array.ndim == 3:
        if len(array) in _CHANNEL_COUNTS:
            message += ". If it has its channels first, pass np.moveaxis(array, -3, -1)"
        message += ". If it is a batch of gray images, pass array[..., None]"
    raise ValueError(message)


def _validate_scale(array: Array, pixel_format: PixelFormat) -> None:
    """Validate an array that is neither uint8 nor uint16, so that its type does not give its range."""
    if array.dtype.kind not in "iuf":
        raise ValueError(f"its type is {array.dtype}, expected uint8")
    if not np.isfinite(array).all():
        raise ValueError("it has NaN or infinite pixels")
    low, high = float(array.min()), float(array.max())
    description = f"its values ({array.dtype}, {low:g} to {high:g})"
    black, white = pixel_format.pixel_range if pixel_format.clip and pixel_format.pixel_range else (0, MAX_8_BIT)
    if array.dtype.kind == "f" and 0 < max(-low, high) <= _MAX_NORMALIZED_VALUE < max(-black, white):
        raise ValueError(
            f"{description} look normalized, expected {black:g} to {white:g}: the model does its own preprocessing. "
            "For values from 0 to 1, pass (array * 255).round().astype('uint8')"
        )
    if pixel_format.clip:
        return
    if pixel_format.version > 1 and pixel_format.pixel_range:
        raise ValueError(f"{description} may have 8 or 16 bits, like the training images. Pass uint8 or uint16")
    if low < black or high > white:
        raise ValueError(f"{description} are outside 0 to 255. Pass uint8, or uint16 for more than 8 bits per channel")


def load_image_array(array: Array, pixel_format: PixelFormat) -> LoadedImage:
    """Read uint8 and uint16 as a PNG file of that depth. Other types are in 0-255, or in the user's `pixel_range`."""
    array = _validate_shape(array)
    if array.dtype == np.uint8 or array.dtype == np.bool_:
        return Image.fromarray(array), None
    is_16_bit = array.dtype.name == "uint16"
    if not is_16_bit:
        _validate_scale(array, pixel_format)
        if not pixel_format.clip:
            return Image.fromarray(np.rint(array).astype(np.uint8)), None
    image = Image.new("L", array.shape[1::-1])  # Only its alpha channel is used.
    if array.shape[2:] != (4,):
        return image, array
    if not is_16_bit:
        raise ValueError(f"the range of its alpha channel is unknown for {array.dtype}. Pass uint8 or uint16")
    image.putalpha(Image.fromarray((array[..., 3] >> 8).astype(np.uint8)))
    return image, array[..., :3]
