"""An ONNX model that resizes images of any size to the same pixels as `resize_image`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from PIL import Image

from ensembler.onnx_graph.builder import TensorSpec
from ensembler.onnx_graph.primitives import apply_operator
from ensembler.onnx_graph.tracing import convert_function
from ensembler.vision.base import ResizeSpec, Tensor
from ensembler.vision.networks.tensor_resizing import compute_resized_size, resize_tensor


def convert_resizing(frame: ResizeSpec) -> onnx.ModelProto:
    """Return a model from float32 `(batch, height, width, 3)` to the size of `frame`."""
    with jax.enable_x64(True):
        spec = TensorSpec("input", ("batch", "height", "width", 3))
        return convert_function(partial(_trace_resizing, frame), [spec], "Resizing")


def _trace_resizing(frame: ResizeSpec, images: Tensor) -> Tensor:
    image_height, image_width = (jnp.array(size, np.float64) for size in images.shape[1:3])
    height, width = compute_resized_size(image_height, image_width, frame, jnp)

    def resize_in_order(is_height_first: bool) -> Tensor:
        return resize_tensor(images.astype(np.float64), frame, jnp, is_height_first).astype(np.float32)

    def resize_images() -> Tensor:
        if not _can_pillow_resample_height_first():
            return resize_in_order(False)
        is_height_first = image_height - height > jnp.maximum(2 * (image_width - width), 0)  # Pillow's rule.
        return jax.lax.cond(is_height_first, partial(resize_in_order, True), partial(resize_in_order, False))

    if frame.crop_fraction != 1:
        return resize_images()
    keep_images = partial(apply_operator, "Identity", images, shape=(images.shape[0], frame.height, frame.width, 3))
    return jax.lax.cond((image_height == frame.height) & (image_width == frame.width), keep_images, resize_images)


def _can_pillow_resample_height_first() -> bool:
    """Older versions always start with the width. The order affects rounding, and probabilities by up to 0.03."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 8), np.uint8))
    return image.resize((7, 7)) != image.resize((7, 32)).resize((7, 7))
