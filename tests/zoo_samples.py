"""Small sample images, backbones and views for tests. The features of `Pixels` are its input pixels."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

import ensembler
from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler.recipe.validation import read_recipe
from ensembler.vision.networks.keras_backend import keras

ACCURACY_REQUIREMENTS = MetricRequirements("accuracy", frozenset({"binary", "multiclass"}), "decisions")
BUILT_SIZES = []


class Pixels(ensembler.Backbone):
    name = "pixels"
    size = 8
    smallest = 4

    def build(self, height, width):
        BUILT_SIZES.append((height, width))
        images = keras.Input((height, width, 3))
        return keras.Model(images, keras.layers.Flatten(name="flat")(images))


class Inverted(ensembler.View):
    name = "invert"
    value: bool = False

    def apply(self, images):
        return np.subtract(255, images, out=images)


class SamplePlugin:
    @ensembler.hookimpl
    def ensembler_backbones(self):
        return [Pixels, Tiny]

    @ensembler.hookimpl
    def ensembler_views(self):
        return [Inverted]


@cache
def get_sample_registry():
    registry = ensembler.Registry.installed()
    registry.add(SamplePlugin(), "samples")
    return registry


def make_noise_image(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return Path(path)


def write_noise_images(directory, names, *size):
    """Write noise images, each seeded by its index in `names`."""
    for seed, name in enumerate(names):
        save_image(Path(directory, name), make_noise_image(seed, *size))
    return Path(directory)


def write_class_directories(directory="pets", count=4, *size):
    return write_noise_images(
        directory, [f"{('cat', 'dog')[2 * index >= count]}/{index:02}.png" for index in range(count)], *size
    )


def find_noise_seeds(features):
    """Return the seed of the noise image in each row of `Pixels` features."""
    seed_by_pixels = {make_noise_image(seed).astype(np.float32).tobytes(): seed for seed in range(60)}
    return [seed_by_pixels[spec.tobytes()] for spec in features]


def run_embed(directory, *overrides, backbones="pixels", **options):
    return ensembler.embed(directory, *overrides, backbones=backbones, registry=get_sample_registry(), **options)


def get_single_embedding(embeddings):
    (features,) = embeddings.values()
    return np.array(features)


def make_image_source(path, backbones="pixels", **options):
    candidates = {"use": "images", "path": str(path), "backbones": backbones, **options}
    return read_recipe({"candidates": candidates, "metric": "accuracy"}, (), get_sample_registry()).candidates


def load_image_dataset(path, labels=None, sample=None, needs=ACCURACY_REQUIREMENTS, **options):
    return make_image_source(path, **options).load(
        LabelOptions(**labels or {}), SubmissionOptions(sample=sample), needs
    )


def assign_random_weights(model):
    """Randomize the 1-D weights, so that every bias, mean and scale affects the output."""
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.ndim == 1:
            center = 0 if variable.name in ("bias", "beta", "moving_mean", "mean") else 1
            set_value(variable, center + rng.uniform(-0.2, 0.2, variable.shape))
    return model


def set_value(variable, value):
    import jax

    variable.assign(jax.device_put(np.asarray(value, np.float32)))


def build_small_model(shape=(None, None, 3)):
    from ensembler.vision.networks.keras_backend import build_without_initializers, run_in_isolated_thread

    def build():
        images = keras.Input(shape)
        x = keras.layers.Conv2D(4, 3, name="first")(images)
        x = keras.layers.Activation("relu")(keras.layers.BatchNormalization()(x))
        return keras.Model(images, keras.layers.Conv2D(6, 1, name="second")(x), name="small")

    return assign_random_weights(run_in_isolated_thread(lambda: build_without_initializers(build, seed=0)))


def predict_in_full_precision(model, x):
    from ensembler.vision.networks.keras_backend import use_full_precision

    with use_full_precision():
        return model.predict_on_batch(np.asarray(x, np.float32))


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


class Tiny(ensembler.Backbone):
    """Has one of each layer type that training handles specially."""

    name = "tiny"
    size = 12

    def build(self, height, width):
        from ensembler.vision.networks.keras_backend import build_without_initializers

        def build_model():
            layers, images = keras.layers, keras.Input((height, width, 3))
            x = layers.Activation("relu")(
                layers.BatchNormalization()(layers.Conv2D(8, 3, 2)(layers.Rescaling(1 / 128, -1)(images)))
            )
            y = layers.Dropout(0.1)(layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(x)))
            return keras.Model(images, layers.Conv2D(8, 1, activation="silu")(x + y))

        return build_without_initializers(build_model, seed=0)


def write_training_images(directory="leaves", count=36, seed=0):
    """Write noise images tinted by class. Return the path of a table with a class, a value and one of three folds."""
    rng, lines = np.random.default_rng(seed), ["id,label,value,fold"]
    for index in range(count):
        tint = np.eye(3)[index % 3] * (strength := rng.uniform(40, 100))
        save_image(Path(directory, f"{index:02}.png"), (rng.integers(0, 150, (16, 16, 3)) + tint).astype(np.uint8))
        lines.append(f"{index:02}.png,{'rgb'[index % 3]},{1000 + strength:.1f},{index // 3 % 3}")
    Path(f"{directory}.csv").write_text("\n".join(lines) + "\n")
    return Path(f"{directory}.csv")


def make_training_recipe(train=None, labels=None, backbones="tiny", **options):
    """Return a recipe for `leaves`. `views` and `test` go to its candidates, and other options to the top level."""
    source_options = {key: options.pop(key) for key in ("views", "test") if key in options}
    train = {"epochs": 3, "batch_size": 8, "learning_rate": 0.03, **(train or {})}
    return {
        "labels": {"path": "leaves.csv", "id": "id", "target": "label", "fold": "fold", **(labels or {})},
        "candidates": {"use": "images", "path": "leaves", "backbones": backbones, "train": train, **source_options},
        "metric": "log_loss",
        "search": "greedy_blend",
        **options,
    }


def run_with_sample_plugin(recipe, **options):
    return ensembler.run(recipe, registry=get_sample_registry(), **options)
