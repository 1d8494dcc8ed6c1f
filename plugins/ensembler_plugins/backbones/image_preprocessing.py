"""An encoder's image preprocessing, and how a transformers `preprocessor_config.json` describes its resize."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ensembler.extend import Array, Aspect, Resample, ResizeSpec

_FILTER_BY_PILLOW_CODE: dict[int, Resample] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_MIN_UNCROPPED_SIZE = 384
"""From this size on, a processor with `crop_pct` stretches instead of cropping."""


@dataclass(frozen=True, eq=False)
class ColorTransform:
    """The model's input is `pixels @ matrix + offset`, for RGB in 0-255. The shapes are `(3, 3)` and `(3,)`."""

    matrix: Array
    offset: Array

    @classmethod
    def from_statistics(cls, mean: float | Array, std: float | Array) -> Self:
        """Return `(pixels - mean) / std`."""
        scale = np.ones(3) / std
        return cls(np.diag(scale), -scale * mean)


def _parse_size(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if size.get("shortest_edge"):
        return size["shortest_edge"], size["shortest_edge"]
    return size["height"], size["width"]


def parse_processor_resize(config: Mapping[str, Any]) -> ResizeSpec:
    """Return the resize and crop of a transformers image processor. Raise `LookupError` if it has another form."""
    size, resample = config["size"], _FILTER_BY_PILLOW_CODE[int(config.get("resample", 2))]
    height, width = _parse_size(size)
    if crop_fraction := config.get("crop_pct"):
        if height >= _MIN_UNCROPPED_SIZE:
            return ResizeSpec(height, width, resample)
        return ResizeSpec(height, width, resample, "crop", crop_fraction, "down")
    if not config.get("do_center_crop"):
        return ResizeSpec(height, width, resample)
    crop_height, crop_width = _parse_size(config["crop_size"])
    keeps_aspect_ratio = isinstance(size, int) or size.get("shortest_edge")
    aspect: Aspect = "crop" if keeps_aspect_ratio else "stretch"
    return ResizeSpec(crop_height, crop_width, resample, aspect, crop_height / height, "down")
