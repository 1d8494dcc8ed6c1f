"""Decodes image files into batches. It may run in a subprocess, so it imports neither JAX nor Keras."""

from collections.abc import Collection
from typing import TypeAlias

import numpy as np

from ensembler.data.pool import Array
from ensembler.vision.base import ResizeSpec
from ensembler.vision.decoding import decode_image
from ensembler.vision.image_files import ImageFiles
from ensembler.vision.resizing import resize_image
from ensembler.vision.training.augmentation import EpochAugmentation

BatchFormat: TypeAlias = tuple[ResizeSpec, EpochAugmentation | None]


def load_image_batches(
    images: ImageFiles, formats: Collection[BatchFormat], batch_size: int
) -> dict[BatchFormat, Array]:
    """Decode each image once. Return a zero-padded uint8 batch `(batch_size, height, width, 3)` for each format."""
    batches = {
        (frame, epoch): np.zeros((batch_size, frame.height, frame.width, 3), np.uint8) for frame, epoch in formats
    }
    for row, (path, digest) in enumerate(zip(images.paths, images.digests, strict=True)):
        image = decode_image(path, digest, images.pixel_format)
        for (frame, epoch), batch in batches.items():
            batch[row] = epoch.augment_image(image, digest, frame) if epoch else resize_image(image, frame)
    return batches
