"""Content-addressed cache of embeddings (one `.npy` file per candidate and image set) and trained models.

An entry grows batch by batch as `KEY.part` and is renamed when complete, so a killed run resumes from its last
batch. Two runs may fill one entry concurrently, since both write the same rows at the same offsets.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import ClassVar

import numpy as np

from ensembler.cache.directory import (
    CacheKind,
    create_cache_directory,
    evict_lru_files,
    get_cache_directory,
    get_cache_limit,
    mark_as_used,
)
from ensembler.cache.lazy_arrays import LazyArrays
from ensembler.data.pool import Array
from ensembler.errors import OutputError

_FEATURE_DTYPE = np.dtype("<f4")
_DISK_SPACE_HINT = "Free some space, or set XDG_CACHE_HOME to a directory on another disk."


def _build_npy_header(row_count: int, width: int) -> bytes:
    header = BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": _FEATURE_DTYPE.str, "fortran_order": False, "shape": (row_count, width)}
    )
    return header.getvalue()


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    row_count: int

    @property
    def _partial_path(self) -> Path:
        return self.path.with_suffix(".part")

    def get_width(self) -> int | None:
        """Return the column count, or None if the entry is incomplete."""
        with suppress(OutputError):
            return self.read_array().shape[1]
        return None

    def read_array(self) -> np.memmap:
        with suppress(OSError, ValueError):
            array = np.lib.format.open_memmap(self.path, mode="r")
            if array.dtype == _FEATURE_DTYPE and array.ndim == 2 and len(array) == self.row_count:
                return array
        raise OutputError(f"{self.path} was removed from the cache while in use. Run again to compute it.")

    def count_written_rows(self, width: int) -> int:
        with suppress(OSError):
            return max(0, self._partial_path.stat().st_size - len(_build_npy_header(self.row_count, width))) // (
                width * _FEATURE_DTYPE.itemsize
            )
        return 0

    def write_rows(self, start: int, features: Array) -> None:
        """Write `features` from row `start`. Rows must arrive in order, and the last row completes the entry."""
        width = features.shape[1]
        header = _build_npy_header(self.row_count, width)
        with self._translate_os_errors():
            if start == 0:
                self._partial_path.touch()
            with self._partial_path.open("r+b") as file:
                if self.count_written_rows(width) < start:
                    raise FileNotFoundError(0, "the cache was cleared during the run")
                file.write(header)
                file.seek(len(header) + start * width * _FEATURE_DTYPE.itemsize)
                file.write(features.astype(_FEATURE_DTYPE).tobytes())
                if is_complete := start + len(features) == self.row_count:
                    file.flush()
                    os.fsync(file.fileno())
            if is_complete:
                self._partial_path.replace(self.path)

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.get_width() is None:  # Otherwise another run has completed the entry.
                advice = "Run again." if isinstance(error, FileNotFoundError) else _DISK_SPACE_HINT
                raise OutputError(f"{self._partial_path}: cannot be written ({error.strerror}). {advice}") from error


class VisionCache:
    """One run's handle on a cache directory. While it is alive, this process never evicts the keys that it uses."""

    _instances: ClassVar[weakref.WeakSet["VisionCache"]] = weakref.WeakSet()

    def __init__(self, kind: CacheKind = "embeddings") -> None:
        self._instances.add(self)
        self._used_keys: set[str] = set()
        self.directory = get_cache_directory(kind)
        if get_cache_limit():
            with suppress(OSError):
                create_cache_directory(kind)
        if not (get_cache_limit() and os.access(self.directory, os.W_OK)):
            self.directory = Path(tempfile.mkdtemp(prefix="ensembler-"))
            weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)

    def get_entry(self, key: str, row_count: int) -> CacheEntry:
        return CacheEntry(self.reserve_path(key, ".npy"), row_count)

    def reserve_path(self, key: str, suffix: str) -> Path:
        """Return the path of `key`, marking it as recently used and protecting it from eviction."""
        self._used_keys.add(key)
        path = self.directory / f"{key}{suffix}"
        mark_as_used(path)
        return path

    def evict_entries(self, required_bytes: int) -> None:
        def is_in_use(path: Path) -> bool:
            return any(path.stem in cache._used_keys for cache in self._instances)

        evict_lru_files(self.directory, "*.*", required_bytes, is_in_use)


class _MappingOwner:
    """The base of a mapped array. It keeps `store` from deleting the file while it is mapped, which Windows refuses."""

    def __init__(self, array: Array, store: VisionCache) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array = array  # Attributes are released in order, so the file is unmapped before `store` is finalized.
        self._store = store


def _map_entry(entry: CacheEntry, store: VisionCache) -> Array:
    mapped = entry.read_array()
    array = np.asarray(_MappingOwner(mapped, store)).view(np.memmap)
    array.filename, array.offset, array.mode = mapped.filename, mapped.offset, mapped.mode
    return array


class MappedArrays(LazyArrays):
    """Cache entries as lazy arrays. The loaders keep `store`, and so its temporary directory, alive."""

    def __init__(self, store: VisionCache, entries: Sequence[CacheEntry]) -> None:
        super().__init__([partial(_map_entry, entry, store) for entry in entries], [entry.path for entry in entries])


def format_byte_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size, 1e5) / 1e6:,.1f} MB"


def check_disk_space(requirements: Iterable[tuple[Path, int]], description: str) -> None:
    """Raise `OutputError` unless each (directory, bytes) pair fits. Directories may be missing or share a disk."""
    bytes_by_device: dict[int, int] = {}
    for directory, size in requirements:
        existing_parent = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        device_id, free_bytes = existing_parent.stat().st_dev, shutil.disk_usage(existing_parent).free
        bytes_by_device[device_id] = bytes_by_device.get(device_id, 0) + size
        if bytes_by_device[device_id] > free_bytes:
            raise OutputError(
                f"{description} need {format_byte_size(bytes_by_device[device_id])} on the disk of {directory}, "
                f"which has {format_byte_size(free_bytes)} free. {_DISK_SPACE_HINT}"
            )
