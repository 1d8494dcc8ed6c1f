"""Expansion of files, directories and glob patterns to the readable files."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path

from ensembler.errors import InputError
from ensembler.io.formats import limits, name_keywords
from ensembler.io.formats.file_reader import SUPPORTED_SUFFIXES, UNSUPPORTED_SUFFIXES

MAX_LISTED_FILES = 100
"""The maximum number of skipped files that a note lists."""
_NON_DATA_SUFFIXES = (
    *(".py", ".pyc", ".ipynb", ".r", ".sh", ".md", ".rst", ".html", ".pdf", ".log", ".yaml", ".yml", ".toml", ".ini"),
    *(".cfg", ".lock", ".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".svg"),
)
"""Source code, documents, configuration and images. A file with any other suffix might hold predictions."""


@dataclass(frozen=True)
class DiscoveredFile:
    path: Path
    is_discovered: bool = False
    """Whether the file was matched by a directory or a glob pattern, rather than named."""
    is_from_directory: bool = False


def is_run_directory(directory: Path) -> bool:
    return (directory / "result.json").is_file() and (directory / "recipe.yaml").is_file()


def _is_ignored_name(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _is_data_file(name: str) -> bool:
    name = name.lower()
    if name.endswith(SUPPORTED_SUFFIXES) and not name.endswith(".txt"):
        return True
    return name.endswith((*UNSUPPORTED_SUFFIXES, ".txt")) and name_keywords.has_word(name, name_keywords.PREDICTION)


def _raise_walk_error(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}.")


def _record_skipped_file(directory: str | Path, name: str, skipped_paths: list[str]) -> None:
    if not name.lower().endswith(_NON_DATA_SUFFIXES):
        skipped_paths.append(os.path.join(directory, name))  # noqa: PTH118


def _walk_data_files(root: Path, skipped_paths: list[str]) -> Iterator[Path]:
    visited = set()
    for directory_name, subdirectories, names in os.walk(root, followlinks=True, onerror=_raise_walk_error):
        real_path = os.path.realpath(directory_name)
        subdirectories[:] = (
            [] if real_path in visited else sorted(name for name in subdirectories if not _is_ignored_name(name))
        )
        if real_path not in visited:
            visited.add(real_path)
            directory = Path(directory_name)
            for name in filterfalse(_is_ignored_name, names):
                if _is_data_file(name):
                    yield directory / name
                else:
                    _record_skipped_file(directory_name, name, skipped_paths)


def _expand_location(location: str, skipped_paths: list[str]) -> Iterator[DiscoveredFile]:
    path = Path(os.path.normpath(location))
    if os.path.isdir(path):  # noqa: PTH112, since `Path.is_dir` raises for a name that is too long
        yield from (
            DiscoveredFile(matched_path, is_discovered=True, is_from_directory=True)
            for matched_path in _walk_data_files(path, skipped_paths)
        )
    elif os.path.lexists(path):
        yield DiscoveredFile(path)
    else:
        root = next(parent for parent in path.parents if os.path.lexists(parent))
        pattern = str(path.relative_to(root))
        if not glob.has_magic(pattern):
            raise InputError(f"{path} does not exist.")
        matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        # Counting names first avoids a `stat` call for each match of an oversized pattern.
        limits.check_limit(limits.MAX_FILES, sum(map(_is_data_file, matches)), "files", location)
        for match in matches:
            matched_path = root / match
            if matched_path.is_dir():
                yield from (
                    DiscoveredFile(child, is_discovered=True, is_from_directory=True)
                    for child in _walk_data_files(matched_path, skipped_paths)
                )
            elif _is_ignored_name(matched_path.name):
                continue
            elif _is_data_file(match) or matched_path.suffix == path.suffix != "":
                yield DiscoveredFile(matched_path, is_discovered=True)
            else:
                _record_skipped_file(root, match, skipped_paths)


def scan_locations(locations: Iterable[str]) -> tuple[list[DiscoveredFile], list[Path]]:
    """Return the files at `locations`, each once and in order, and the skipped files that might hold data.

    A path that exists is never a pattern.
    """
    files: dict[Path, DiscoveredFile] = {}
    skipped_paths: list[str] = []
    for location in locations:
        matches = list(islice(_expand_location(os.path.abspath(location), skipped_paths), limits.MAX_FILES + 1))  # noqa: PTH100
        limits.check_limit(limits.MAX_FILES, len(matches), "files", location)
        if not matches:
            raise InputError(f"{location} matches no file that can be read ({', '.join(SUPPORTED_SUFFIXES)}).")
        for file in sorted(matches, key=lambda file: file.path.parts):
            if not file.is_discovered or file.path not in files:
                files[file.path] = file
        limits.check_limit(limits.MAX_FILES, len(files), "files", location)
    unread_paths = set(map(Path, skipped_paths)).difference(files)
    directories = {path.parent for path in unread_paths}
    run_directories = {
        directory for directory in directories if any(map(is_run_directory, (directory, *directory.parents)))
    }
    return list(files.values()), sorted(path for path in unread_paths if path.parent not in run_directories)


def expand_locations(locations: Iterable[str]) -> list[DiscoveredFile]:
    """Return the files at `locations`, deduplicated and in order."""
    return scan_locations(locations)[0]


def get_file_identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return path
    return status.st_dev, status.st_ino


def find_earlier_run_files(files: Sequence[DiscoveredFile]) -> set[Path]:
    """Return the outputs of earlier runs that were not named explicitly. They were fitted to every label."""
    run_directories = {directory for directory in {file.path.parent for file in files} if is_run_directory(directory)}
    # A shell expands `runs/*/oof.csv`, as if each file had been named.
    glob_siblings = {
        (file.path.parent.parent, file.path.name) for file in files if file.path.parent not in run_directories
    }
    return {
        file.path
        for file in files
        if file.path.parent in run_directories
        and (file.is_discovered or (file.path.parent.parent, file.path.name) in glob_siblings)
    }
