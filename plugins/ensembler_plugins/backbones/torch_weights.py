"""Loads PyTorch tensors from a safetensors file into a model from `timm_architectures`."""

from collections.abc import Callable
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ensembler.errors import InputError
from ensembler.extend import Array, Model, keras, set_weights, unescape_layer_name
from ensembler_plugins.backbones.timm_architectures import PATCH_SIZE, POSITION_EMBEDDING_KEY

TensorGetter = Callable[[str], Array]

_IGNORED_KEY_PREFIXES = ("fc.", "classifier.", "head.fc.", "embeddings.mask_token")
_LAYER_SCALE_SUFFIXES = {
    ".mlp.fc2": (".gamma", ".layer_scale2.lambda1"),
    ".attention.output.dense": (".layer_scale1.lambda1",),
}
"""For each layer that a per-channel layer scale follows, the possible key suffixes of that scale."""


def _fold_scales(tensors: dict[str, Array]) -> None:
    for layer, scales in _LAYER_SCALE_SUFFIXES.items():
        for key in [key for key in tensors if key.endswith(scales)]:
            block = next(key.removesuffix(scale) for scale in scales if key.endswith(scale))
            factor = tensors.pop(key)
            tensors[f"{block}{layer}.weight"] = tensors[f"{block}{layer}.weight"] * factor[:, None]
            tensors[f"{block}{layer}.bias"] = tensors[f"{block}{layer}.bias"] * factor


def _build_bicubic_matrix(output_size: int, input_size: int) -> Array:
    """PyTorch's bicubic resize as an `(output_size, input_size)` matrix: Keys' kernel, a = -0.75, edges repeated."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centers[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((output_size, input_size))
    np.add.at(matrix, (np.arange(output_size)[:, None], taps.clip(0, input_size - 1)), weights)
    return matrix


def _interpolate_positions(pop_tensor: TensorGetter, height: int, width: int) -> Array:
    """Return the class token plus its position embedding, then the patch positions resized to this grid."""
    table = pop_tensor(POSITION_EMBEDDING_KEY)[0]
    side = isqrt(len(table) - 1)
    grid = table[1:].reshape(side, side, -1)
    resized = np.einsum(
        "yi,xj,ijd->yxd", _build_bicubic_matrix(height, side), _build_bicubic_matrix(width, side), grid, optimize=True
    )
    return np.concatenate([table[0] + pop_tensor("embeddings.cls_token").ravel(), resized.ravel()])[None]


def _convert_attention_weights(layer: Any, module_path: str, pop_tensor: TensorGetter) -> list[Array]:
    parts = ("attention.query", "attention.key", "attention.value", "output.dense")
    arrays = [pop_tensor(f"{module_path}.{part}.{suffix}").T for part in parts for suffix in ("weight", "bias")]
    return [array.reshape(variable.shape) for array, variable in zip(arrays, layer.weights, strict=True)]


def _convert_layer_weights(layer: Any, pop_tensor: TensorGetter) -> list[Array]:
    module_path = unescape_layer_name(layer.name)
    if isinstance(layer, keras.layers.MultiHeadAttention):
        return _convert_attention_weights(layer, module_path, pop_tensor)
    suffixes = ("weight", "bias", "running_mean", "running_var")[: len(layer.weights)]
    weight, *other_arrays = (pop_tensor(f"{module_path}.{suffix}") for suffix in suffixes)
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        return [weight.transpose(2, 3, 0, 1), *other_arrays]
    return [weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, *other_arrays]


def load_torch_weights(model: Model, file: Path, name: str) -> None:
    """Every tensor except the classifier's must be used, so that a deeper network's file is not partly loaded."""
    try:
        tensors = {key: np.asarray(value, np.float32) for key, value in safetensors.numpy.load_file(file).items()}
        _fold_scales(tensors)
        for layer in (layer for layer in model.layers if layer.weights):
            if unescape_layer_name(layer.name) == POSITION_EMBEDDING_KEY:
                grid = (side // PATCH_SIZE for side in model.input_shape[1:3])
                set_weights(layer, [_interpolate_positions(tensors.pop, *grid).astype(np.float32)])
            else:
                set_weights(layer, _convert_layer_weights(layer, tensors.pop))
        if unused_keys := [
            key for key in tensors if not key.startswith(_IGNORED_KEY_PREFIXES) and not key.endswith("batches_tracked")
        ]:
            raise ValueError(f"it has the unexpected tensor {min(unused_keys)!r}")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        cause = f"it lacks the tensor {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{file} does not contain weights for {name}: {cause}.") from error
