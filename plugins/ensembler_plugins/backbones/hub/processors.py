"""Translates a library's image processor into a resize and a color transform, and verifies the translation."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from ensembler.errors import InputError
from ensembler.extend import Array, Aspect, ResizeSpec, resize_image
from ensembler_plugins.backbones.hub.model_directory import ModelDirectory
from ensembler_plugins.backbones.image_preprocessing import ColorTransform, parse_processor_resize

Processor: TypeAlias = Callable[[Image.Image], Array]
"""From an RGB image to the model's input `(3, height, width)`."""

_TEST_IMAGE_SHAPES = ((301, 410, 3), (413, 290, 3))
_MAX_MEAN_PIXEL_ERROR = 1.0
"""In levels of 255. A processor that resizes with torchvision rounds differently from Pillow."""


def _load_timm_processor(directory: ModelDirectory) -> tuple[Processor, ResizeSpec]:
    import timm.data

    config = directory.read_config()
    data: Any = timm.data.resolve_data_config(pretrained_cfg=config.get("pretrained_cfg", config))
    transform = timm.data.create_transform(**data)
    _, height, width = data["input_size"]
    aspect: Aspect = "stretch" if data["crop_mode"] == "squash" else "crop"
    resize = ResizeSpec(height, width, data["interpolation"], aspect, data["crop_pct"])
    return lambda image: transform(image).numpy(), resize


def _load_transformers_processor(directory: ModelDirectory) -> tuple[Processor, ResizeSpec]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(directory.path, backend="pil", trust_remote_code=directory.trust)
    resize = parse_processor_resize(processor.to_dict())
    return lambda image: np.asarray(processor(image)["pixel_values"][0]), resize


def _measure_color_transform(process: Processor) -> ColorTransform:
    """An affine map of colors is determined by its values at black, red, green and blue."""
    colors = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
    black, *primaries = (process(Image.new("RGB", (64, 64), color)).mean((1, 2), np.float64) for color in colors)
    return ColorTransform((np.array(primaries) - black) / 255, black)


def load_preprocessing(directory: ModelDirectory) -> tuple[ResizeSpec, ColorTransform]:
    """Return the model's preprocessing in a form that runs without its library."""
    load_processor = _load_timm_processor if directory.get_library() == "timm" else _load_transformers_processor
    process, resize = load_processor(directory)
    colors = _measure_color_transform(process)
    for shape in _TEST_IMAGE_SHAPES:
        image = Image.fromarray(np.random.default_rng(0).integers(64, 192, shape, np.uint8))
        expected = process(image).transpose(1, 2, 0)
        actual = resize_image(image, resize) @ colors.matrix + colors.offset
        tolerance = _MAX_MEAN_PIXEL_ERROR * np.abs(colors.matrix).max()
        if actual.shape != expected.shape or np.abs(actual - expected).mean() > tolerance:
            raise InputError(
                f"The image processor of {directory.source} does more than resize to one size, crop and normalize. "
                "To use this model, pass a Python function that calls its processor as the backbone."
            )
    return resize, colors
