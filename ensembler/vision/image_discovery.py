"""Finds image files, assigns ids to them, and matches them with the ids in a table."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path, PurePosixPath

from ensembler.errors import InputError
from ensembler.utils.messages import format_list, pluralize
from ensembler.vision.decoding import IMAGE_SUFFIXES

_IGNORED_FILE_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


@dataclass(frozen=True)
class ImageDirectory:
    root: Path
    images: list[Path]
    other_files: list[Path]
    """Files that are neither images nor ignored system files."""


def _walk_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Symbolic links are followed, except into cycles."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        if not (path.name.startswith(".") or path.name.lower() in _IGNORED_FILE_NAMES):
            yield from _walk_files(path, (*ancestors, resolved)) if path.is_dir() else [path]


def scan_image_directory(root: Path) -> ImageDirectory:
    """List the images under `root` recursively, sorted by path. `root` may also be a single file."""
    if root.is_file():
        return ImageDirectory(root.parent, [root], [])
    try:
        files = list(_walk_files(root, ()))
    except OSError as error:
        raise InputError(f"The image directory {error.filename or root} cannot be read: {error.strerror}.") from None
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_fifo()]
    if not images:
        raise InputError(f"{root} contains no images. Expected files that end in {', '.join(sorted(IMAGE_SUFFIXES))}.")
    return ImageDirectory(root, images, sorted(set(files) - set(images)))


def find_image_paths(location: str) -> list[Path]:
    """Return the paths that match `location`, a path or glob, if they contain more images than array files."""
    paths = [Path(location)] if Path(location).exists() else sorted(map(Path, glob(location, recursive=True)))  # noqa: PTH207
    with suppress(OSError):
        files = [file for path in paths for file in (_walk_files(path, ()) if path.is_dir() else [path])]
        array_file_count = sum(file.suffix.lower() in (".npy", ".npz", ".parquet") for file in files)
        return paths if sum(file.suffix.lower() in IMAGE_SUFFIXES for file in files) > array_file_count else []
    return []


def expand_image_inputs(locations: Sequence[str]) -> list[Path]:
    """Return the paths that match `locations`, in order, or an empty list if none of them contains images.

    If any location contains images, all are kept, so that a missing or invalid one raises an error later.
    """
    matches = [find_image_paths(location) for location in locations]
    if not any(matches):
        return []
    return [path for location, paths in zip(locations, matches, strict=True) for path in paths or [Path(location)]]


def deduplicate_images(directories: Sequence[ImageDirectory]) -> list[ImageDirectory]:
    """Keep each image only in the first of `directories` that lists it."""
    seen: set[Path] = set()
    unique_directories = []
    for directory in directories:
        unique_directories.append(replace(directory, images=[path for path in directory.images if path not in seen]))
        seen.update(directory.images)
    return unique_directories


def as_unicode(name: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def make_image_ids(paths: Sequence[Path]) -> list[str]:
    """Return the file names if they are unique, or else the paths relative to their common directory."""
    ids = [path.name for path in paths]
    if len(set(ids)) < len(ids):
        root = os.path.commonpath([path.parent for path in paths])
        ids = [path.relative_to(root).as_posix() for path in paths]
    return list(map(as_unicode, ids))


def _strip_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in IMAGE_SUFFIXES else name


def _get_base_name(name: str) -> str:
    return PurePosixPath(name).name


def _normalize_numeric_name(name: str) -> str:
    """Drop leading zeros and a zero fraction: a spreadsheet turns `007` into `7`, and pandas into `7.0`."""
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", _strip_image_suffix(_get_base_name(name))).casefold()


_ID_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    str,
    _strip_image_suffix,
    _get_base_name,
    lambda name: _strip_image_suffix(_get_base_name(name)),
    _normalize_numeric_name,
)
"""Normalizations for comparing an id with an image's path, strictest first."""


def _normalize_path_text(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/"))


def match_ids_to_images(ids: Sequence[str], origin: str, directory: ImageDirectory) -> list[Path]:
    """Return the image for each id. An id may omit the directories and the extension."""
    lookup_tables: list[dict[str, list[Path]]] = [defaultdict(list) for _ in _ID_NORMALIZERS]
    for path in directory.images:
        name = _normalize_path_text(path.relative_to(directory.root).as_posix())
        for normalize, table in zip(_ID_NORMALIZERS, lookup_tables, strict=True):
            table[normalize(name)].append(path)
    id_by_path: dict[Path, str] = {}
    missing_ids = []
    for image_id in ids:
        name = _normalize_path_text(image_id)
        matches = next(
            filter(
                None,
                (table.get(normalize(name)) for normalize, table in zip(_ID_NORMALIZERS, lookup_tables, strict=True)),
            ),
            [],
        )
        if len(matches) > 1:  # The id may include parents of the directory, as in `train/cats/1.jpg`.
            matches = [
                path
                for path in matches
                if _strip_image_suffix(path.as_posix()).endswith(f"/{_strip_image_suffix(name)}")
            ] or matches
        if not matches:
            missing_ids.append(image_id)
        elif len(matches) > 1:
            raise InputError(
                f"{origin}: the id {image_id!r} matches several images: {format_list(matches)}. Use the full path."
            )
        elif id_by_path.setdefault(matches[0], image_id) != image_id:
            raise InputError(f"{origin}: the ids {id_by_path[matches[0]]!r} and {image_id!r} both match {matches[0]}.")
    if missing_ids:
        raise InputError(
            f"{origin} has {pluralize(len(missing_ids), 'id')} of {len(ids):,} with no image in {directory.root}: "
            f"{format_list(missing_ids)}. Expected ids like {directory.images[0].name}."
        )
    return list(id_by_path)


def find_common_root(directories: Sequence[ImageDirectory]) -> Path:
    return Path(os.path.commonpath([directory.root for directory in directories]))
