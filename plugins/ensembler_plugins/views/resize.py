"""Views that set the size, the resampling filter and the treatment of the aspect ratio."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from ensembler import View
from ensembler.extend import Aspect, Resample, ResizeSpec

ViewSideLength = Annotated[int, Field(ge=1, le=4096, examples=[224])]


class Size(View):
    """The height and width in pixels, unless `height` or `width` is set."""

    name = "size"
    value: ViewSideLength

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        return replace(frame, height=frame.height or self.value, width=frame.width or self.value)


class Height(View):
    """The height in pixels."""

    name = "height"
    value: ViewSideLength

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        return replace(frame, height=self.value)


class Width(View):
    """The width in pixels."""

    name = "width"
    value: ViewSideLength

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        return replace(frame, width=self.value)


class Resampling(View):
    """The resampling filter: bilinear, bicubic, lanczos or nearest. By default, the backbone's own, or bilinear."""

    name = "resample"
    value: Resample = Field(ResizeSpec().resample, examples=["bicubic"])

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        return replace(frame, resample=self.value)


class AspectMode(View):
    """How an image of another aspect ratio is resized: stretch, crop (the center) or pad (with gray)."""

    name = "aspect"
    value: Aspect = Field(examples=["crop"])

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        # A backbone's own crop fraction belongs to its own mode.
        return frame if frame.aspect == self.value else replace(frame, aspect=self.value, crop_fraction=1.0)


class CropFraction(View):
    """The fraction of each side that a center crop keeps after the resize, such as 0.875."""

    name = "crop_fraction"
    value: float = Field(ge=0.1, le=1, examples=[0.875])

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        return replace(frame, crop_fraction=self.value)
