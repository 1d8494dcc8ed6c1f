import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ensembler.cli import main
from ensembler.errors import InputError, RecipeError
from ensembler.vision.candidates import select_candidates
from ensembler.vision.extractor import ImageExtractor, load_extractor
from ensembler.vision.networks.keras_backend import keras, use_full_precision
from ensembler.vision.networks.serialization import build_extractor_model
from zoo_samples import (
    assert_close,
    build_small_model,
    find_noise_seeds,
    get_sample_registry,
    make_image_source,
    make_noise_image,
    write_noise_images,
)

ALL_TRANSFORMS = {"flip": True, "rotate": 20, "shift_y": 0.2, "brightness": 0.9, "contrast": 1.2, "filter": "blur"}


def create_extractor(backbones="pixels", **views):
    images = make_image_source("unused", backbones, **views)
    return ImageExtractor(images.list_candidates()[::-1])


def save_extractor(extractor, directory="run"):
    Path(directory).mkdir()
    for name, write_file in extractor.get_file_writers().items():
        with Path(directory, name).open("wb") as file:
            write_file(file)
    return Path(directory)


def test_embed_images_accepts_files_and_directories():
    write_noise_images("new", ["a.png", "more/b.png", "more/c.png"])
    inputs = create_extractor().embed_images(["new/more", Path("new/a.png")])
    assert (inputs.ids.to_list(), find_noise_seeds(inputs.values[0])) == (["b.png", "c.png", "a.png"], [1, 2, 0])


def test_select_candidates_rejects_unknown_name():
    with pytest.raises(RecipeError, match="Did you mean 'pixels_8x8'"):
        select_candidates(make_image_source("unused").list_candidates(), ["pixels_8x9"])


def test_saved_extractor_is_self_contained():
    model = build_small_model()
    model.save("custom.keras")
    backbone = {"use": "keras", "path": "custom.keras", "preprocess": "caffe"}
    original = create_extractor(backbone, views=[{"size": 6}, {"size": 8, "flip": True, "invert": True}])
    expected = [
        np.array(values) for values in original.embed_images(write_noise_images("new", ["a.png", "b.png"])).values
    ]
    moved = Path(shutil.move(save_extractor(original), "moved"))
    Path("custom.keras").unlink()
    main(["cache", "clear"])
    restored = load_extractor(moved, get_sample_registry())
    assert restored.names == original.names == ("custom_8x8_flip_invert", "custom_6x6")
    np.testing.assert_array_equal(restored.embed_images("new").values, expected)
    assert sorted(path.name for path in moved.iterdir()) == ["extractor.json", "extractor.safetensors"]
    assert len(safetensors.numpy.load_file(moved / "extractor.safetensors")) == len(model.weights)


def test_load_extractor_rejects_corrupt_files():
    directory = save_extractor(create_extractor(build_small_model(), views={"size": 8}))
    (directory / "extractor.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="extractor.safetensors is damaged"):
        load_extractor(directory, get_sample_registry())
    (directory / "extractor.json").write_text("{")
    with pytest.raises(InputError, match="extractor.json cannot be used"):
        load_extractor(directory, get_sample_registry())


def test_load_extractor_rejects_lambda_layer():
    path = save_extractor(create_extractor()) / "extractor.json"
    record = json.loads(path.read_text())
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x: x, output_shape=(8, 8, 3))])
    record["networks"][0]["architecture"] = model.to_json()
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match="cannot load safely"):
        load_extractor("run", get_sample_registry()).embed_images(write_noise_images("new", ["a.png"]))


def test_exported_model_runs_without_ensembler():
    extractor = create_extractor(["pixels", build_small_model()], views=[{"size": 8}, {"size": 8, **ALL_TRANSFORMS}])
    np.save("x.npy", np.array([make_noise_image(0, 8, 11), make_noise_image(1, 8, 11)], np.float32))
    with use_full_precision():
        build_extractor_model(extractor.members).save("exported.keras")
    script = (
        "import os, sys; os.environ['KERAS_BACKEND'] = 'jax'; sys.modules['ensembler'] = None;"
        "import keras, numpy as np;"
        "np.savez('y.npz', *keras.saving.load_model('exported.keras').predict_on_batch(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    embeddings = extractor.embed_images(write_noise_images("new", ["a.png", "b.png"], 8, 11)).values
    for exported, expected in zip(np.load("y.npz").values(), embeddings, strict=True):
        assert_close(exported, expected, 5e-3)


def test_embed_images_applies_non_portable_view():
    extractor = create_extractor(views={"invert": True})
    assert find_noise_seeds(255 - extractor.embed_images(write_noise_images("new", ["a.png"])).values[0]) == [0]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["new/b.png", "new/b.png", "new/a.png"], [("b.png", 1), ("b.png", 1), ("a.png", 0)]),
        (["new/b.png", "new"], [("b.png", 1), ("a.png", 0), ("b.png", 1)]),
    ],
)
def test_embed_returns_row_for_each_repeated_path(paths, expected):
    write_noise_images("new", ["a.png", "b.png"])
    inputs = create_extractor().embed_images(paths)
    assert list(zip(inputs.ids, find_noise_seeds(inputs.values[0]), strict=True)) == expected
