"""Check the backbones against their references. The exit status is 1 if anything differs by more than 1e-4.

python benchmarks/zoo_checks.py rows [NAME ...]    each backbone builds, has its declared width, and matches Keras
python benchmarks/zoo_checks.py contracts [NAME ...]    each backbone passes `check_component`
python benchmarks/zoo_checks.py torch PYTHON       hf: weights against timm and transformers, in PYTHON's environment
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import ensembler
from ensembler.testing import check_component
from ensembler_plugins.backbones.model_specs import MODEL_SPECS, ModelSpec
from zoo_data import PEERS, compute_relative_error, randomize_vector_weights, write_jpegs

TOLERANCE = 1e-4


def load_pixels(directory: Path, height: int, width: int) -> np.ndarray:
    images = [
        Image.open(path).resize((width, height), Image.Resampling.BILINEAR) for path in sorted(directory.iterdir())
    ]
    return np.array(images, np.float32)


def extract_features(directory: Path, spec: ModelSpec, weights: str, height: int, width: int) -> np.ndarray:
    views = {"height": height, "width": width}
    (features,) = ensembler.embed(directory, backbones={"use": spec.name, "weights": weights}, views=views).values()
    assert features.shape[1] == spec.feature_count, (
        f"{spec.name} gives {features.shape[1]} features, not {spec.feature_count}"
    )
    return features


def compare_with_keras(directory: Path, *names: str) -> Iterator[tuple[str, float]]:
    """At the smallest height, and a width of the other parity. Preprocessing is the application's own function."""
    from ensembler.vision.networks.keras_backend import keras
    from ensembler_plugins.backbones.keras_applications import build_untrained_model

    for spec in (spec for spec in MODEL_SPECS if spec.name in names or not names):
        size, file = (spec.min_size, spec.min_size + 7), directory.with_name("model.weights.h5")
        if spec.preprocessing is None:
            extract_features(directory, spec, "random", *size)
            print(f"{spec.name}: {spec.feature_count} features; Keras has no such application")
            continue
        model = build_untrained_model(spec.name, *size, "avg", seed=0)
        randomize_vector_weights(model)
        model.save_weights(file)
        preprocess = sys.modules[getattr(keras.applications, spec.name).__module__].preprocess_input
        expected = model.predict_on_batch(preprocess(load_pixels(directory, *size)))
        yield (
            f"{spec.name}: {spec.feature_count} features",
            compute_relative_error(extract_features(directory, spec, str(file), *size), expected),
        )


def compare_with_torch(directory: Path, python: str) -> Iterator[tuple[str, float]]:
    sizes = {f"{height}x{width}": (height, width) for height, width in ((224, 224), (157, 203))}
    input_file, output_file = directory.with_name("images.npz"), directory.with_name("features.npz")
    np.savez(input_file, **{key: load_pixels(directory, *size) for key, size in sizes.items()})
    for spec in (spec for spec in MODEL_SPECS if spec.repo):
        subprocess.run([python, PEERS, "torch", spec.repo, input_file, output_file], check=True)
        for key, expected in np.load(output_file).items():
            features = extract_features(directory, spec, f"hf:{spec.repo}", *sizes[key])
            yield (
                f"{spec.repo} {key}: absolute {np.abs(features - expected).max():.1e}",
                compute_relative_error(features, expected),
            )


def check_contracts(*names: str) -> None:
    registry = ensembler.Registry.installed()
    for name in names or [spec.name for spec in MODEL_SPECS]:
        check_component(registry.get(ensembler.Backbone, name))
        print(f"{name} keeps its contract", flush=True)


if __name__ == "__main__":
    os.environ["ENSEMBLER_CACHE_GB"] = "0"
    if sys.argv[1] == "contracts":
        sys.exit(check_contracts(*sys.argv[2:]))
    with TemporaryDirectory() as scratch:
        check, passed = {"rows": compare_with_keras, "torch": compare_with_torch}[sys.argv[1]], True
        for title, relative_error in check(write_jpegs(Path(scratch, "images"), 4), *sys.argv[2:]):
            print(f"{title}, relative error {relative_error:.1e}", flush=True)
            passed &= relative_error <= TOLERANCE
    sys.exit(not passed)
