"""Builds Keras Applications models and loads Keras weight files."""

import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from ensembler.errors import InputError
from ensembler.extend import IMAGENET_STD, Model, build_without_initializers, iter_layers, keras, summarize_error
from ensembler_plugins.backbones.weight_files import has_imagenet_rescaling, is_published_file


def _build_application(name: str, height: int, width: int, pooling: str | None, weights: str | None) -> Model:
    """The input size is fixed, because a model built for a dynamic size pads differently."""
    build = getattr(keras.applications, name)
    return build(include_top=False, weights=weights, input_shape=(height, width, 3), pooling=pooling)


def build_untrained_model(name: str, height: int, width: int, pooling: str | None, seed: int | None) -> Model:
    return build_without_initializers(partial(_build_application, name, height, width, pooling, None), seed)


def build_pretrained_model(name: str, height: int, width: int, pooling: str | None, hint: str) -> Model:
    """Keras selects, verifies and caches the ImageNet weights file."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`input_shape` is undefined or non-square")  # MobileNets, at most sizes
            return build_without_initializers(partial(_build_application, name, height, width, pooling, "imagenet"))
    except Exception as error:  # Keras raises a bare Exception for a failed download.
        cause = summarize_error(error)
        raise InputError(f"Keras could not download the ImageNet weights of {name}: {cause}. {hint}") from error


def _restore_rescaling(model: Model) -> None:
    """EfficientNet's ImageNet weights store the standard deviation in place of the variance.

    Keras compensates with a layer that it adds only for `weights="imagenet"`. Without that layer, squaring the stored
    values gives the same result.
    """
    for layer in iter_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            mean, variance, count = layer.get_weights()
            if np.allclose(variance, IMAGENET_STD):
                layer.set_weights([mean, variance**2, count])
                layer.finalize_state()


def load_keras_weights(model: Model, file: Path, name: str, force_rescaling: bool = False) -> None:
    """EfficientNet B0-B7 rescale as the model that saved `file` did, unless `force_rescaling` is set."""
    try:
        model.load_weights(file)
    except Exception as error:  # h5py, zipfile and Keras each raise their own exception types.
        cause = summarize_error(error)
        raise InputError(f"{file} does not contain weights for {name} without its classifier: {cause}.") from error
    if re.fullmatch(r"EfficientNetB\d", name) and (
        force_rescaling or has_imagenet_rescaling(file) or is_published_file(file)
    ):
        _restore_rescaling(model)
