"""Recognizes a data set's directory that holds its splits, such as `train/` and `test/`, instead of classes."""

from dataclasses import dataclass
from pathlib import Path

from ensembler.errors import InputError
from ensembler.io.formats import name_keywords
from ensembler.utils.messages import format_list

TRAINING_WORDS, TEST_WORDS = frozenset({"train", "training"}), frozenset({"test", "testing"})
VALIDATION_WORDS = frozenset({"val", "valid", "validation", "dev"})


@dataclass(frozen=True)
class SplitDirectories:
    train: Path
    test: Path | None
    """The test directory or, without one, the validation directory."""
    unused: tuple[Path, ...]


def find_split_directories(root: Path) -> SplitDirectories | None:
    """Return the splits in `root`, or None if its subdirectories are classes. A class may be named `train`."""
    directories = _list_subdirectories(root)
    train, test, validation = (
        [path for path in directories if name_keywords.has_word(path.name, words)]
        for words in (TRAINING_WORDS, TEST_WORDS, VALIDATION_WORDS)
    )
    evaluation = [path for path in test or validation if path not in train]
    has_only_splits = set(directories) == {*train, *test, *validation}
    if not train or not (evaluation or has_only_splits):
        return None
    if not any(map(_list_subdirectories, train)):
        if not has_only_splits:
            return None
        raise InputError(
            f"{root} contains {format_list([path.name for path in directories])}, which look like splits, but "
            f"{train[0]} has no class directories. Pass that directory, and a table of its labels with --labels."
        )
    if len(train) > 1 or len(evaluation) > 1:
        raise InputError(
            f"{root} has several directories for one split: {format_list([path.name for path in train + evaluation])}. "
            "Pass the training directory, and name the test directory with --test."
        )
    unused = tuple(path for path in directories if path not in (*train, *evaluation))
    return SplitDirectories(train[0], evaluation[0] if evaluation else None, unused)


def _list_subdirectories(directory: Path) -> list[Path]:
    try:
        return sorted(path for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    except OSError as error:
        raise InputError(f"The directory {directory} cannot be read: {error.strerror}.") from None
