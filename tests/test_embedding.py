from pathlib import Path

import numpy as np
import pytest

import ensembler
from ensembler.errors import OutputError, RecipeError
from zoo_samples import BUILT_SIZES, find_noise_seeds, run_embed, write_class_directories, write_noise_images


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*.*"))


def test_embed_returns_mapping_with_ids_labels_and_test_set():
    embeddings = run_embed(write_class_directories(), test=write_noise_images("new", ["a.png"]))
    assert isinstance(embeddings["pixels_8x8"], np.memmap)
    assert (embeddings.ids[0], embeddings.labels.tolist()) == ("00.png", ["cat", "cat", "dog", "dog"])
    assert (embeddings.test.ids, embeddings.test.labels, find_noise_seeds(embeddings.test["pixels_8x8"])) == (
        ["a.png"],
        None,
        [0],
    )


def test_embed_accepts_flat_directory_without_labels():
    run_embed(write_noise_images("flat", ["b.png", "a.png"]), out="out")
    assert Path("out/ids.csv").read_text() == "id\na.png\nb.png\n"


def test_embed_escapes_formulas_but_not_numbers():
    Path("labels.csv").write_text("file,label,farm\n=1+1.png,-1,x\nb,@two,y\nc,-1,x\n")
    run_embed(
        write_noise_images("flat", ["=1+1.png", "b.png", "c.png"]),
        labels="labels.csv",
        id="file",
        group="farm",
        out="out",
    )
    assert Path("out/labels.csv").read_text() == "file,label,group\n'=1+1.png,-1,0\nb,'@two,1\nc,-1,0\n"


def test_embed_replaces_output_only_with_overwrite():
    run_embed(write_class_directories(), test="pets", out="out")
    BUILT_SIZES.clear()
    with pytest.raises(OutputError, match="holds earlier embeddings"):
        run_embed("pets", views={"size": 4}, out="out")
    assert not BUILT_SIZES
    run_embed("pets", views={"size": 4}, out="out", overwrite=True)
    assert list_files("out") == ["embeddings.json", "labels.csv", "pixels_4x4.npy"]
    assert sorted(path.name for path in Path().iterdir()) == ["out", "pets"]


def test_embed_keeps_previous_output_after_failed_write(monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    run_embed(write_class_directories(), out="out")
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(OutputError, match="No space left"):
        run_embed("pets", out="out", overwrite=True)
    assert find_noise_seeds(np.load("out/pixels_8x8.npy")) == [0, 1, 2, 3]
    assert sorted(path.name for path in Path().iterdir()) == ["out", "pets"]


def test_embed_never_overwrites_inputs_or_unrelated_files():
    Path("out").mkdir()
    run_embed(write_class_directories(), out="out")
    with pytest.raises(OutputError, match="labels.csv is an input"):
        run_embed("pets", labels="out/labels.csv", out="out", overwrite=True)
    np.save("out/mine.npy", np.zeros(1))
    for directory, expected_names in (("out", "mine.npy"), ("pets", "cat, dog")):
        with pytest.raises(OutputError, match=f"did not write \\({expected_names}"):
            run_embed("pets", out=directory, overwrite=True)


def test_embed_rejects_prediction_recipe():
    with pytest.raises(RecipeError, match="has no images to embed"):
        ensembler.embed("quickstart")


def test_embed_overrides_recipe_key_only_if_keyword_is_passed():
    recipe = {"candidates": {"use": "images", "path": write_class_directories(), "test": "pets"}}
    assert run_embed(recipe).test is not None
    assert run_embed(recipe, test=None).test is None
