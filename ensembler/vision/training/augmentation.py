"""Random data augmentation for training."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageEnhance

from ensembler.data.pool import Array
from ensembler.vision.base import ResizeSpec
from ensembler.vision.resizing import resize_image
from ensembler.vision.training.options import Augment

_MAX_ASPECT_RATIO = 4 / 3
_MAX_OVERSAMPLING = 4


@dataclass(frozen=True)
class EpochAugmentation:
    """Seeded by the epoch and the image, not by the fold or batch, so all folds can share frozen-layer activations."""

    augment: Augment
    seed: int
    epoch_index: int

    def augment_image(self, image: Image.Image, digest: str, frame: ResizeSpec) -> Array:
        augment, height, width = self.augment, frame.height, frame.width
        if frame.aspect != "stretch":
            # Crop or pad as prediction does, at a resolution that keeps the detail of the random crop below.
            scale = min(_MAX_OVERSAMPLING, augment.crop**-0.5)
            scaled_frame = replace(frame, height=round(height * scale), width=round(width * scale))
            image = Image.fromarray(resize_image(image, scaled_frame))
        draws = np.random.default_rng([self.seed, self.epoch_index, int(digest, 16)]).random(9).tolist()
        area = 1 - draws[0] * (1 - augment.crop)
        aspect, rotation, brightness, contrast = (2 * u - 1 for u in draws[1:5])
        width_fraction = min(1.0, max(area, (area * _MAX_ASPECT_RATIO**aspect) ** 0.5))
        crop_width, crop_height = width_fraction * image.width, area / width_fraction * image.height
        left, top = draws[5] * (image.width - crop_width), draws[6] * (image.height - crop_height)
        box = (left, top, min(left + crop_width, image.width), min(top + crop_height, image.height))
        image = image.resize((width, height), Image.Resampling.BILINEAR, box)
        if augment.rotate:
            image = image.rotate(rotation * augment.rotate, Image.Resampling.BILINEAR, fillcolor=(128, 128, 128))
        if augment.brightness:
            image = ImageEnhance.Brightness(image).enhance(1 + brightness * augment.brightness)
        if augment.contrast:
            image = ImageEnhance.Contrast(image).enhance(1 + contrast * augment.contrast)
        row_step = -1 if augment.flip_vertical and draws[7] < 0.5 else 1
        column_step = -1 if augment.flip and draws[8] < 0.5 else 1
        return np.asarray(image)[::row_step, ::column_step]
