import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import ensembler
from ensembler.cache.directory import get_cache_directory
from ensembler.errors import InputError, PluginError
from ensembler.vision import batch_inference, image_predictor
from ensembler.vision.extraction import estimate_embedding_seconds
from ensembler.vision.extractor import ImageExtractor
from zoo_samples import (
    BUILT_SIZES,
    assert_close,
    find_noise_seeds,
    get_sample_registry,
    get_single_embedding,
    load_image_dataset,
    make_image_source,
    make_noise_image,
    make_training_recipe,
    run_embed,
    run_with_sample_plugin,
    write_class_directories,
    write_training_images,
)

IMAGES = np.array([make_noise_image(seed) for seed in range(6)])


class FlatPixels(ensembler.Encoder):
    """Each image advances `clock` by `seconds`."""

    name = "flat_pixels"
    size = 8

    seconds: float = 0

    def load_image_function(self, height, width):
        def encode_images(images):
            CLOCK.seconds += self.seconds * len(images)
            return images.reshape(len(images), -1)

        return encode_images

    def weights_fingerprint(self):
        return str(self.seconds)


CLOCK = SimpleNamespace(seconds=0.0)


@pytest.fixture
def use_fake_clock(monkeypatch):
    """One thread, and a clock that only `FlatPixels` advances."""
    monkeypatch.setattr(batch_inference, "time", SimpleNamespace(perf_counter=lambda: CLOCK.seconds))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)


def create_extractor(backbones="pixels", **options):
    return ImageExtractor(make_image_source("unused", backbones, **options).list_candidates())


def embed_seeds(extractor, images):
    return find_noise_seeds(extractor.embed_images(images).values[0])


@pytest.mark.parametrize("backbone", ["pixels", FlatPixels()])
def test_embed_images_keeps_order_of_mixed_inputs(backbone):
    directory = write_class_directories()
    images = [IMAGES[4:], directory / "dog", Image.fromarray(IMAGES[0]), (directory / "cat/01.png").read_bytes()]
    assert embed_seeds(create_extractor(backbone), images) == [4, 5, 2, 3, 0, 1]


def test_embed_images_from_many_threads_builds_network_once():
    extractor = create_extractor()
    BUILT_SIZES.clear()
    with ThreadPoolExecutor(6) as threads:
        seeds = list(threads.map(lambda image: embed_seeds(extractor, image), IMAGES))
    assert (seeds, BUILT_SIZES) == ([[seed] for seed in range(6)], [(8, 8)])


def test_embed_images_writes_no_features_to_cache():
    create_extractor().embed_images(write_class_directories())
    assert not get_cache_directory("embeddings").exists()


def test_embed_images_streams_large_request_to_scratch_file(monkeypatch):
    monkeypatch.setattr(image_predictor, "_MIN_BULK_ROWS", 20)
    monkeypatch.setattr(image_predictor, "_MAX_IN_MEMORY_BYTES", 1000)
    (features,) = create_extractor().embed_images(write_class_directories(count=37)).values
    assert isinstance(features, np.memmap) and find_noise_seeds(features) == list(range(37))


def test_embed_images_checks_range_of_16_bit_array():
    with pytest.raises(InputError, match=r"input\[1\] has values up to 3000, but the training images have 8 bits"):
        create_extractor(FlatPixels()).embed_images([IMAGES[0], np.full((8, 8), 3000, np.uint16)])


def test_encoder_applies_views():
    features = get_single_embedding(run_embed(write_class_directories(), backbones=FlatPixels(), views={"flip": True}))
    np.testing.assert_array_equal(features, IMAGES[:4, :, ::-1].reshape(4, -1))


def test_encoder_with_wrong_output_shape_is_rejected(monkeypatch):
    monkeypatch.setattr(FlatPixels, "load_image_function", lambda *args: lambda images: images)
    with pytest.raises(PluginError, match=r"returned the shape \(1, 8, 8, 3\)"):
        create_extractor(FlatPixels()).embed_images(IMAGES[0])


def test_network_cache_ignores_damaged_entries():
    create_extractor("tiny").embed_images(IMAGES[0])
    expected = create_extractor("tiny").embed_images(IMAGES).values[0]
    for path in get_cache_directory("networks").iterdir():
        content = path.read_bytes()
        path.write_bytes(content[:-400] + bytes(400))
    np.testing.assert_array_equal(create_extractor("tiny").embed_images(IMAGES).values[0], expected)


@pytest.mark.parametrize(("mode", "build_count"), [(0o700, 1), (0o777, 2)])
def test_network_cache_is_read_only_if_private(mode, build_count):
    BUILT_SIZES.clear()
    create_extractor().embed_images(IMAGES[0])
    get_cache_directory("networks").chmod(mode)
    create_extractor().embed_images(IMAGES[0])
    assert len(BUILT_SIZES) == build_count


def test_network_cache_does_not_store_executable_from_jax_cache():
    """Such an executable is serialized without its kernels, and fails when it is run."""
    script = """
import jax, numpy as np
from ensembler.vision.networks.executable_cache import load_executable, load_or_compile
jax.config.update("jax_compilation_cache_dir", "jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = np.ones(2, "f")
for key in "ab":
    load_or_compile(key, x.shape, lambda x: 2 * x + 1, lambda jitted: jitted.lower(x).compile())
print(load_executable("b", x.shape)(x))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3. 3.]\n"


def test_trained_result_predicts_arrays_when_fresh_pickled_and_loaded_without_keras():
    write_training_images(count=18), write_training_images("new", 3, seed=1)
    recipe = make_training_recipe({"layers": 1, "epochs": 1}, views={"flip": True}, test="new")
    result = run_with_sample_plugin(recipe, out="run")
    (test_file,) = Path("run/predictions/test").iterdir()
    expected = np.loadtxt(test_file, delimiter=",", skiprows=1, usecols=(1, 2, 3))
    images = np.array([Image.open(path) for path in sorted(Path("new").iterdir())])
    loaded = ensembler.load("run", registry=get_sample_registry())
    assert_close(result.model.read_inputs(images).values[0], expected)
    y_pred = result.predict(images)
    for restored in (loaded, pickle.loads(pickle.dumps(result))):
        assert_close(restored.predict(list(images)), y_pred)
    script = "import sys, ensembler; print(*ensembler.load('run').predict('new').ravel(), 'keras' in sys.modules)"
    *values, is_keras_imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert_close(np.array(values, float).reshape(3, 3), y_pred)
    assert is_keras_imported == "False"


@pytest.mark.usefixtures("use_fake_clock")
def test_dataset_costs_are_milliseconds_per_row_and_cached():
    backbones = [FlatPixels(seconds=0.002, label="fast"), FlatPixels(seconds=0.05, label="slow")]
    costs = load_image_dataset(write_class_directories(), backbones=backbones).costs
    start_seconds = CLOCK.seconds
    assert costs == load_image_dataset("pets", backbones=backbones).costs == {"fast_8x8": 2, "slow_8x8": 50}
    assert CLOCK.seconds == start_seconds


@pytest.mark.usefixtures("use_fake_clock")
def test_estimate_embedding_seconds_covers_only_uncached_candidates():
    backbones = [FlatPixels(seconds=1, label="cached"), FlatPixels(seconds=2, label="new")]
    run_embed(write_class_directories(), backbones=backbones[0])
    candidates = make_image_source("pets", backbones).list_candidates()
    seconds = estimate_embedding_seconds(candidates, sorted(Path("pets").glob("*/*.png")))
    assert seconds == pytest.approx({"cached_8x8": 0, "new_8x8": 8})


@pytest.mark.usefixtures("use_fake_clock")
def test_progress_is_weighted_by_network_cost():
    events, backbones = [], [FlatPixels(seconds=seconds, label=f"cost{seconds}") for seconds in (1, 2, 3, 4, 90)]
    run_embed(write_class_directories(), backbones=backbones, progress=events.append)
    fractions = [event.done / event.total for event in events if event.stage == "embedding"]
    assert fractions == pytest.approx([0, 0.1, 1])  # Four networks share the first chunk.
