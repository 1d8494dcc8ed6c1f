from pathlib import Path

import pytest

from ensembler.errors import InputError
from ensembler.fitting.split_directories import find_split_directories


def find_splits(directories):
    for directory in directories.split():
        Path("data", directory).mkdir(parents=True)
    return find_split_directories(Path("data"))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("train/a test/a", ("train", "test", [])),
        ("Training/a Testing", ("Training", "Testing", [])),
        ("train_set/a validation_set/a test_set/a output", ("train_set", "test_set", ["output", "validation_set"])),
        ("train/a val/a", ("train", "val", [])),
        ("train/a __MACOSX/a", ("train", None, [])),
    ],
)
def test_find_split_directories_assigns_roles(directories, expected):
    splits = find_splits(directories)
    assert (splits.train.name, splits.test and splits.test.name, [path.name for path in splits.unused]) == expected


@pytest.mark.parametrize("directories", ["cat dog", "bus train truck", "bus train/steam", "bus test_tube train"])
def test_find_split_directories_with_classes_returns_none(directories):
    assert find_splits(directories) is None


@pytest.mark.parametrize(
    ("directories", "message"), [("train test", "--labels"), ("train_1/a train_2/a test/a", "several directories")]
)
def test_find_split_directories_refuses_unusable_splits(directories, message):
    with pytest.raises(InputError, match=message):
        find_splits(directories)
