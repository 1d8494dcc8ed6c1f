"""Views that transform resized images. They use only `keras.ops`, so they can be compiled and exported."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from ensembler import View
from ensembler.extend import Tensor

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_EDGE_GAIN = 8.0


class _PortableView(View):
    portable = True

    def apply(self, images: Tensor) -> Tensor:
        from ensembler.extend import keras  # Imported late, so that listing views does not load Keras.

        return keras.ops.clip(self.transform_images(images, keras.ops), 0.0, 255.0)

    @abstractmethod
    def transform_images(self, images: Tensor, ops: Any) -> Tensor: ...


class Flip(_PortableView):
    """Flip horizontally: false or true."""

    name = "flip"
    axis: ClassVar[int] = 2
    value: bool = Field(False, examples=[True])

    def transform_images(self, images: Tensor, ops: Any) -> Tensor:
        return ops.flip(images, axis=self.axis)


class FlipVertical(Flip):
    """Flip vertically: false or true."""

    name = "flip_vertical"
    axis = 1


class Rotate(_PortableView):
    """Rotate counterclockwise about the center by this many degrees. The corners are filled by reflection."""

    name = "rotate"
    value: float = Field(0, gt=-360, lt=360, examples=[10])

    def transform_images(self, images: Tensor, ops: Any) -> Tensor:
        cos, sin = (round(function(math.radians(self.value)), 12) for function in (math.cos, math.sin))
        y, x = ((side - 1) / 2 for side in images.shape[1:3])
        # Maps an output pixel to its source: the center plus the inversely rotated offset.
        transform = np.array([[cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, 0, 0]], np.float32)
        batch_ones = ops.ones_like(images[:, 0, 0, :1])
        return ops.image.affine_transform(images, ops.multiply(batch_ones, transform), "bilinear", "reflect")


class ShiftX(_PortableView):
    """Shift right by this fraction of the width, or left if negative. The border is filled by reflection."""

    name = "shift_x"
    axis: ClassVar[int] = 2
    value: float = Field(0, gt=-1, lt=1, examples=[0.1])

    def transform_images(self, images: Tensor, ops: Any) -> Tensor:
        side = images.shape[self.axis]
        source_indices = np.pad(np.arange(side, dtype=np.int32), side, "symmetric")[side - round(self.value * side) :]
        return ops.take(images, source_indices[:side], axis=self.axis)


class ShiftY(ShiftX):
    """Shift down by this fraction of the height, or up if negative. The border is filled by reflection."""

    name = "shift_y"
    axis = 1


class Brightness(_PortableView):
    """Multiply every pixel value by this factor."""

    name = "brightness"
    value: float = Field(1, gt=0, le=100, examples=[1.2])

    def transform_images(self, images: Tensor, ops: Any) -> Tensor:
        return images * self.value


def _to_grayscale(images: Tensor, ops: Any) -> Tensor:
    return ops.sum(ops.multiply(images, np.array([[[_LUMA_WEIGHTS]]], np.float32)), axis=-1, keepdims=True)


class Contrast(_PortableView):
    """Multiply each pixel value's deviation from the image's mean gray level by this factor."""

    name = "contrast"
    value: float = Field(1, gt=0, le=100, examples=[1.2])

    def transform_images(self, images: Tensor, ops: Any) -> Tensor:
        mean = ops.mean(_to_grayscale(images, ops), axis=[1, 2], keepdims=True)
        return mean + (images - mean) * self.value


def _apply_blur(images: Tensor, ops: Any) -> Tensor:
    """Apply the separable 3x3 binomial kernel."""
    padded = ops.pad(images, [[0, 0], [1, 1], [1, 1], [0, 0]], "symmetric")
    padded = padded[:, :-2] + padded[:, 1:-1] * 2.0 + padded[:, 2:]
    return (padded[:, :, :-2] + padded[:, :, 1:-1] * 2.0 + padded[:, :, 2:]) / 16.0


class Filter(_PortableView):
    """An image filter: none, blur, sharpen, edges or grey."""

    name = "filter"
    value: Literal["none", "blur", "sharpen", "edges", "grey"] = Field("none", examples=["sharpen"])

    @property
    def tag(self) -> str:
        return self.value

    def transform_images(self, images: Tensor, ops: Any) -> Tensor:
        match self.value:
            case "blur":
                return _apply_blur(images, ops)
            case "sharpen":
                return images * 2.0 - _apply_blur(images, ops)
            case "edges":
                return ops.abs(images - _apply_blur(images, ops)) * _EDGE_GAIN
            case "grey":
                return ops.repeat(_to_grayscale(images, ops), 3, axis=-1)
        return images
