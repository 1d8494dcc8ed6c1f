import shutil
from pathlib import Path

import numpy as np
import pytest

from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError
from zoo_samples import (
    BUILT_SIZES,
    find_noise_seeds,
    load_image_dataset,
    make_noise_image,
    save_image,
    write_class_directories,
    write_noise_images,
)


def write_table(text, name="labels.csv"):
    Path(name).write_text(text)
    return name


def list_rows(dataset):
    labels = [dataset.labels.classes[y] for y in dataset.labels.y]
    return list(zip(dataset.ids, labels, find_noise_seeds(dataset.pool.values[0]), strict=True))


def test_class_directories_give_labels_and_system_files_are_ignored():
    write_noise_images("pets", ["dog/b.PNG", "cat/deep/a.png", "cat/.hidden/c.png", "__MACOSX/d.png"])
    for name in (".DS_Store", "cat/Thumbs.db", "dog/._b.jpg", "dog/e.heic"):
        Path("pets", name).write_text("no image")
    Path("pets/cat/loop").symlink_to(Path("pets").absolute())
    dataset = load_image_dataset("pets")
    assert list_rows(dataset) == [("a.png", "cat", 1), ("b.PNG", "dog", 0)]
    assert dataset.labels.groups is None
    assert dataset.notes[1:] == ("Left out 1 file (not images): dog/e.heic.",)


def test_duplicate_file_names_get_relative_path_ids():
    dataset = load_image_dataset(write_noise_images("digits", ["10/0.png", "2/0.png"]))
    assert list_rows(dataset) == [("10/0.png", "10", 0), ("2/0.png", "2", 1)]
    assert dataset.labels.classes == ("2", "10")


@pytest.mark.parametrize(
    "ids", [("010.png", "007.png"), ("010", "007"), ("10", "7"), ("10.0", "7.0"), ("flat\\010.png", "x/007.PNG")]
)
def test_label_table_ids_match_with_or_without_extension(ids):
    write_noise_images("flat", ["007.png", "010.png", "unlisted.png"])
    dataset = load_image_dataset("flat", {"path": write_table(f"id,label\n{ids[0]},b\n{ids[1]},a\n")})
    assert list_rows(dataset) == [(ids[0], "b", 1), (ids[1], "a", 0)]
    assert "Left out 1 file (no label): unlisted.png." in dataset.notes


def test_label_table_accepts_regression_targets():
    labels = {"path": write_table("file;age\na;1,5\nb;4\n"), "id": "file", "target": "age"}
    dataset = load_image_dataset(
        write_noise_images("flat", ["a.png", "b.png"]),
        labels,
        needs=MetricRequirements("rmse", frozenset({"regression"}), "scores"),
    )
    assert (dataset.labels.task, dataset.labels.y.tolist()) == ("regression", [1.5, 4])


@pytest.mark.parametrize(
    ("names", "text", "message"),
    [
        (["a.png", "b.png"], "id,label\na,0\nc,1\n", "1 id of 2 with no image in .*: c"),
        (["a.png", "a.bmp", "b.png"], "id,label\na,0\nb,1\n", "'a' matches several images"),
        (["a.png", "b.png"], "id,label\na,0\na.png,1\n", "'a' and 'a.png' both match"),
        (["a.png", "b.png"], "label\n0\n1\n", "no single column that names the images"),
        (["a.png", "cat/b.png", "dog/c.png"], None, "1 image outside any class directory"),
        (["train/cat/a.png", "test/cat/b.png"], None, "look like splits"),
        (["cat/a.png", "cat/b.png"], None, "a single class"),
        ([], None, "There is no directory"),
    ],
)
def test_load_rejects_images_that_mismatch_labels(names, text, message):
    with pytest.raises(InputError, match=message):
        load_image_dataset(write_noise_images("flat", names), {"path": write_table(text)} if text else None)


@pytest.mark.parametrize("corrupt_path", ["pets/cat/01.png", "new/b.png"])
def test_load_rejects_corrupt_image_before_building_models(corrupt_path):
    write_class_directories(), write_noise_images("new", ["a.png", "b.png"])
    Path(corrupt_path).write_bytes(Path(corrupt_path).read_bytes()[:100])
    BUILT_SIZES.clear()
    with pytest.raises(InputError, match=f"{corrupt_path} cannot be read as an image"):
        load_image_dataset("pets", test="new")
    assert not BUILT_SIZES


def test_skip_invalid_keeps_labels_aligned():
    write_noise_images("flat", ["a.png", "b.png", "c.png", "d.png"])
    Path("flat/c.png").write_text("oops")
    labels = {"path": write_table("id,label,w\nd,y,4\nc,z,3\nb,x,2\na,y,1\n"), "weight": "w"}
    for _ in ("cold", "cached"):
        dataset = load_image_dataset("flat", labels, skip_invalid=True)
        assert list_rows(dataset) == [("d", "y", 3), ("b", "x", 1), ("a", "y", 0)]
        assert (dataset.labels.weights.tolist(), dataset.labels.classes) == ([4, 2, 1], ("x", "y"))
        assert "Left out 1 file (not readable): c.png." in dataset.notes


def test_identical_images_share_group():
    shutil.copy(write_class_directories() / "cat/00.png", "pets/dog/copy.png")
    dataset = load_image_dataset("pets")
    assert dataset.labels.groups.tolist() == [0, 1, 2, 3, 0]
    assert "copy.png = 00.png. The labels differ in 1 pair." in dataset.notes[1]


def test_identical_images_merge_user_groups():
    write_noise_images("flat", [f"{name}.png" for name in "abcde"])
    save_image("flat/c.png", make_noise_image(1))
    labels = {"path": write_table("id,label,farm\na,0,p\nb,1,p\nc,1,q\nd,0,q\ne,0,r\n"), "group": "farm"}
    np.testing.assert_array_equal(load_image_dataset("flat", labels).labels.groups, [0, 0, 0, 0, 1])


def test_inference_follows_sample_order_and_computes_only_members():
    write_noise_images("new", ["a.png", "b.png", "c.png"])
    sample = write_table("image,label\nc,cat\na,cat\nb,cat\n", "sample.csv")
    dataset = load_image_dataset(write_class_directories(), sample=sample, test="new", views={"size": [4, 8]})
    BUILT_SIZES.clear()
    inputs = dataset.test(["pixels_8x8"])
    assert (inputs.ids.to_list(), inputs.id_name, find_noise_seeds(inputs.values[0])) == (
        ["c", "a", "b"],
        "image",
        [2, 0, 1],
    )
    assert BUILT_SIZES == [(8, 8)]


def test_load_rejects_test_images_inside_class_directories():
    with pytest.raises(InputError, match="would be a class"):
        load_image_dataset(write_class_directories(), test=str(write_noise_images("pets/new", ["a.png"])))


@pytest.mark.parametrize("options", [{}, {"train": {"epochs": 1}}])
def test_load_rejects_fold_column_that_splits_group(options):
    write_noise_images("flat", ["a.png", "b.png", "c.png", "d.png"])
    path = write_table("id,label,farm,split\na,0,p,0\nb,1,q,0\nc,0,q,1\nd,1,r,1\n")
    with pytest.raises(InputError, match="splits 1 group: b.png and c.png .*labels.fold"):
        load_image_dataset("flat", {"path": path, "group": "farm", "fold": "split"}, **options)


def test_load_lists_overlapping_test_images_once():
    write_noise_images("new", ["a.png", "b.png"])
    assert load_image_dataset(write_class_directories(), test=["new", "new/a.png"]).test(
        ["pixels_8x8"]
    ).ids.to_list() == ["a.png", "b.png"]
