import json
from pathlib import Path

import numpy as np
import pytest

from ensembler.cli import main
from ensembler.vision.networks.keras_backend import keras
from zoo_samples import find_noise_seeds, write_class_directories, write_noise_images

RECIPE = """
candidates: {use: images, path: pets, test: new, backbones: [own.keras], views: {flip: [false, true]}}
search: {use: greedy_concat, head: linear}
"""


@pytest.fixture(autouse=True)
def project(isolated_directories):
    write_class_directories("project/pets"), write_noise_images("project/new", ["a.png"])
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten()]).save("project/own.keras")
    Path("project/recipe.yaml").write_text(RECIPE)


def test_embed_writes_arrays_ids_and_labels(capsys):
    assert main(["embed", "project/recipe.yaml", "--out", "out"]) == 0
    assert sorted(path.name for path in Path("out").glob("*.npy")) == ["own_8x8.npy", "own_8x8_flip.npy"]
    assert (find_noise_seeds(np.load("out/own_8x8.npy")), find_noise_seeds(np.load("out/test/own_8x8.npy"))) == (
        [0, 1, 2, 3],
        [0],
    )
    assert Path("out/labels.csv").read_text() == "id,label\n00.png,cat\n01.png,cat\n02.png,dog\n03.png,dog\n"
    assert Path("out/test/ids.csv").read_text() == "id\na.png\n"
    assert json.loads(Path("out/embeddings.json").read_text())["widths"] == {"own_8x8": 192, "own_8x8_flip": 192}
    output = capsys.readouterr()
    assert "Wrote 2 embeddings" in output.out
    assert "2 to compute, 0 in the cache. Disk space needed" in output.err


def test_embed_on_terminal_shows_progress_and_time_left(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    main(["embed", "project/recipe.yaml", "--out", "out"])
    output = capsys.readouterr().err
    assert "100%" in output and "0:00:00 left" in output


def test_embed_of_invalid_image_exits_2_without_output(capsys):
    Path("project/pets/dog/03.png").write_text("oops")
    assert main(["embed", "project/recipe.yaml", "--out", "out"]) == 2
    assert "03.png cannot be read as an image" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["project"]
