from pathlib import Path

from ensembler.vision.image_discovery import expand_image_inputs
from zoo_samples import write_noise_images


def test_expand_image_inputs_keeps_missing_path():
    write_noise_images(".", ["a.png", "b.png"])
    assert expand_image_inputs(["b.png", "typo.png", "*.png"]) == list(
        map(Path, ["b.png", "typo.png", "a.png", "b.png"])
    )
