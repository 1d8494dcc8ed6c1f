"""The built-in views."""

from ensembler import View, hookimpl
from ensembler_plugins.views.resize import AspectMode, CropFraction, Height, Resampling, Size, Width
from ensembler_plugins.views.transforms import Brightness, Contrast, Filter, Flip, FlipVertical, Rotate, ShiftX, ShiftY


@hookimpl
def ensembler_views() -> list[type[View]]:
    resize_views = [Size, Height, Width, Resampling, AspectMode, CropFraction]
    return [*resize_views, Flip, FlipVertical, Rotate, ShiftX, ShiftY, Brightness, Contrast, Filter]
