"""Images and weights for the zoo's benchmarks, generated offline."""

from pathlib import Path

import numpy as np
from PIL import Image

PEERS = Path(__file__).with_name("zoo_peers.py")


def write_jpegs(directory: Path, count: int, side: int = 256) -> Path:
    """JPEGs with detail at several scales, so that they cost about as much to decode as real ones."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    scales = [
        Image.fromarray(rng.integers(0, 256, (resolution, resolution, 3), np.uint8))
        for resolution in (8, side // 8, side)
    ]
    layers = [np.asarray(image.resize((2 * side, 2 * side), Image.Resampling.BICUBIC)) for image in scales]
    scene = Image.fromarray(np.average(layers, axis=0, weights=(3, 2, 1)).astype(np.uint8))
    for index, (x, y) in enumerate(rng.integers(0, side, (count, 2)).tolist()):
        scene.crop((x, y, x + side, y + side)).save(directory / f"{index:06}.jpg", quality=90)
    return directory


def randomize_vector_weights(model, seed: int = 0) -> None:
    """Perturbs every bias, normalization and scale vector, whose initial 0 or 1 would hide errors."""
    from ensembler.vision.networks.keras_backend import set_weights

    rng = np.random.default_rng(seed)

    def randomize_variable(variable) -> np.ndarray:
        if variable.ndim != 1:
            return np.asarray(variable)
        center = 0 if variable.name in ("bias", "beta", "moving_mean", "mean") else 1
        return (center + rng.uniform(-0.2, 0.2, variable.shape)).astype(np.float32)

    set_weights(model, [randomize_variable(variable) for variable in model.weights])


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, relative to the largest feature."""
    return float(np.abs(actual - expected).max() / np.abs(expected).max())
