"""How an image set's stored pixel values become 8-bit RGB. Importing this module does not load Pillow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from ensembler.data.options import Options
from ensembler.errors import InputError

Extrema: TypeAlias = tuple[float, float]
"""The minimum and maximum value of an image with more than 8 bits per channel."""

MAX_8_BIT = 255
MAX_16_BIT = 65535
DEFAULT_BACKGROUND = 128
"""Mid-gray, on which both black and white content is visible."""
_SENSOR_MAXIMA = tuple(2**bit_depth - 1 for bit_depth in (8, 10, 12, 14, 16))
_OUTLIER_FRACTION = 0.1
"""The fraction of images at each end that is excluded from the typical range."""
_MIN_RANGE_FRACTION = 1 / 16
"""An inferred range is rejected if the typical range is no larger a fraction of it: 16 of the 256 output levels."""


def _validate_range(bounds: Extrema) -> Extrema:
    if bounds[0] >= bounds[1]:
        raise ValueError(f"expected [black, white] with black < white; found {list(bounds)}.")
    return bounds


PixelRange = Annotated[tuple[float, float], AfterValidator(_validate_range)]
GrayLevel = Annotated[int, Field(ge=0, le=MAX_8_BIT)]


class PixelFormat(Options):
    """Inferred from the training images, saved with the run, and applied to test images and new images."""

    version: Literal[1, 2] = 2
    """Version 1 reads only the high byte of a 16-bit color image."""
    pixel_range: PixelRange | None = None
    """The values that become 0 and 255 in images with more than 8 bits per channel. None if the set has none."""
    clip: bool = False
    """Whether values outside `pixel_range` are clipped, as when the user sets it. Otherwise they are rejected."""
    background: GrayLevel | None = DEFAULT_BACKGROUND
    """The gray level that transparent pixels are composited on. None discards the alpha channel."""

    def fit_range(self, extrema: Mapping[Path, Extrema]) -> Self:
        """Return this format with the smallest sensor range that holds the training images, unless it has a range."""
        if self.pixel_range or not extrema:
            return self
        brightest_path, white = _infer_white_level(extrema)
        minima, maxima = zip(*extrema.values(), strict=True)
        low = np.quantile(minima, _OUTLIER_FRACTION, method="lower")
        high = np.quantile(maxima, 1 - _OUTLIER_FRACTION, method="higher")
        if white > MAX_8_BIT and 0 < high - low <= _MIN_RANGE_FRACTION * white:
            raise InputError(
                f"{brightest_path} has values up to {extrema[brightest_path][1]:g}, which needs the range 0 to "
                f"{white}, but most images lie within {low:g} to {high:g} and would keep at most 16 of 256 levels. "
                f"Set the values of black and white, as in candidates.pixel_range=[{low:g},{high:g}]."
            )
        return self.model_copy(update={"pixel_range": (0.0, float(white))})

    def validate_range(self, extrema: Mapping[Any, Extrema]) -> Self:
        """Return the format for test images or new images, which must lie within the training images' range."""
        if self.clip or not extrema:
            return self
        brightest_path, white = _infer_white_level(extrema)
        description = f"{brightest_path} has values up to {extrema[brightest_path][1]:g}, but the training images"
        hint = f"Convert the image, or run again with candidates.pixel_range=[0,{white}]."
        if self.pixel_range:
            if white > self.pixel_range[1]:
                raise InputError(f"{description} set the range 0 to {self.pixel_range[1]:g}. {hint}")
            return self
        if white not in (MAX_8_BIT, MAX_16_BIT):
            raise InputError(f"{description} have 8 bits per channel, so the value of white is unknown. {hint}")
        return self.model_copy(update={"pixel_range": (0.0, float(white))})


def _infer_white_level(extrema: Mapping[Any, Extrema]) -> tuple[Any, int]:
    """Return the image with the largest value, and the smallest sensor maximum that is no less than that value."""
    path = max(extrema, key=lambda path: extrema[path][1])
    return path, next(maximum for maximum in _SENSOR_MAXIMA if maximum >= extrema[path][1])


DEFAULT_PIXEL_FORMAT = PixelFormat()
FORMAT_1_PIXEL_FORMAT = PixelFormat(version=1, pixel_range=(0, MAX_16_BIT), background=None)
"""The decoding that format 1 runs were fitted with."""
