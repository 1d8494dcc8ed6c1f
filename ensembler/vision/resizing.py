"""Resizes a decoded image to a network's input size."""

import numpy as np
from PIL import Image

from ensembler.data.pool import Array
from ensembler.vision.base import ResizeSpec

PADDING_LEVEL = 128
"""The gray level of the pixels that `aspect: pad` adds."""


def resize_image(image: Image.Image, frame: ResizeSpec) -> Array:
    """Return an RGB image as uint8 `(frame.height, frame.width, 3)`."""
    height, width, top, left = frame.compute_geometry(image.height, image.width)
    resized = image.resize((width, height), Image.Resampling[frame.resample.upper()])
    if (height, width) == (frame.height, frame.width):
        return np.asarray(resized)
    output = Image.new("RGB", (frame.width, frame.height), (PADDING_LEVEL,) * 3)
    output.paste(resized, (-left, -top))
    return np.asarray(output)
