"""Detects whether a Keras weights file was saved by an EfficientNet with ImageNet rescaling."""

import hashlib
import re
import zipfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import h5py  # type: ignore[import-untyped]


def is_published_file(path: Path) -> bool:
    """Whether `path` is one of Keras's own EfficientNet B0-B7 ImageNet files, by the MD5 hashes that Keras lists."""
    from keras.src.applications.efficientnet import WEIGHTS_HASHES

    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    return any(digest in hashes for hashes in WEIGHTS_HASHES.values())


def has_imagenet_rescaling(path: Path) -> bool:
    """Whether the saved model had the second rescaling layer, which Keras adds only for `weights="imagenet"`."""
    with ExitStack() as stack:
        source = path
        if path.suffix == ".keras":
            source = stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open("model.weights.h5"))  # type: ignore[assignment]
        file = stack.enter_context(h5py.File(source, "r"))
        attributes = file.get("model_weights", file).attrs
        if "layer_names" not in attributes:  # The current format numbers the layers of each class from zero.
            return "layers/rescaling_1" in file
        # The legacy format lists the layers in order. TensorFlow 2.9 rescales with a division operation.
        names = [name.decode() if isinstance(name, bytes) else name for name in attributes["layer_names"]]
    return any(
        first.startswith("normalization") and re.match(r"rescaling|tf\.math\.truediv", second)
        for first, second in pairwise(names)
    )
