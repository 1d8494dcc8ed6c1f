import numpy as np
from PIL import Image

from ensembler.vision.base import ResizeSpec
from ensembler.vision.resizing import resize_image
from ensembler.vision.training.augmentation import EpochAugmentation
from ensembler.vision.training.options import NO_AUGMENTATION, Augment
from zoo_samples import make_noise_image

IMAGE = Image.fromarray(make_noise_image(0, 30, 40))


def test_no_augmentation_matches_inference_resize():
    np.testing.assert_array_equal(
        EpochAugmentation(NO_AUGMENTATION, 0, 3).augment_image(IMAGE, "ab", ResizeSpec(10, 12)),
        resize_image(IMAGE, ResizeSpec(10, 12)),
    )


def test_augmentation_is_determined_by_seed_epoch_and_digest():
    def augment_image(seed, epoch, digest):
        return EpochAugmentation(Augment(), seed, epoch).augment_image(IMAGE, digest, ResizeSpec(10, 12)).tobytes()

    keys = [(0, 0, "a"), (0, 0, "a"), (1, 0, "a"), (0, 1, "a"), (0, 0, "b")]
    assert len({augment_image(*key) for key in keys}) == 4


def test_augmentation_flips_about_half_of_images():
    original = np.asarray(IMAGE)
    augmented = [
        EpochAugmentation(Augment(crop=1), 0, epoch).augment_image(IMAGE, "a", ResizeSpec(30, 40))
        for epoch in range(100)
    ]
    flipped_count = sum(np.array_equal(image, original[:, ::-1]) for image in augmented)
    assert (
        35 < flipped_count < 65 and sum(np.array_equal(image, original) for image in augmented) == 100 - flipped_count
    )
