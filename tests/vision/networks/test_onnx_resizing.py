from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, strategies as st
from PIL import Image

from ensembler.vision.base import ResizeSpec
from ensembler.vision.resizing import resize_image
from zoo_samples import make_noise_image

FRAMES = [
    ResizeSpec(9, 17, "bilinear"),
    ResizeSpec(64, 64, "nearest"),
    ResizeSpec(14, 14, "bicubic", "crop", 0.875),
    ResizeSpec(12, 15, "bilinear", "crop", 0.9, "down"),
    ResizeSpec(13, 10, "lanczos", "pad"),
    ResizeSpec(10, 10, "bicubic", "pad", 0.8),
]


@cache
def load_onnx_resizing(frame):
    from ensembler.onnx_graph.builder import create_session
    from ensembler.vision.networks.onnx_resizing import convert_resizing

    return create_session(convert_resizing(frame))


@pytest.mark.parametrize("frame", FRAMES)
@given(height=st.integers(1, 60), width=st.integers(1, 60))
@example(height=9, width=17)
@example(height=13, width=10)
def test_convert_resizing_equals_pillow_at_any_size(frame, height, width):
    pytest.importorskip("onnx")
    image = make_noise_image(0, height, width)
    (actual,) = load_onnx_resizing(frame).run(None, {"input": image[None].astype(np.float32)})
    np.testing.assert_array_equal(actual[0], resize_image(Image.fromarray(image), frame))
