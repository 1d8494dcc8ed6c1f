"""Memory-mapped cache of parsed pools, so that a pool may be larger than memory.

An entry is one file: the arrays, a JSON index, and the index's length. It needs one descriptor for any number of
arrays, and one rename publishes it atomically.
"""

import hashlib
import json
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np

from ensembler.cache.directory import (
    create_cache_directory,
    evict_lru_files,
    get_cache_directory,
    get_cache_limit,
    list_cache_files,
    mark_as_used,
)
from ensembler.data.pool import Array
from ensembler.errors import InputError

ARRAY_ALIGNMENT_BYTES = 64
_MAX_RESIDENT_BYTES = 1024**3
"""In a larger entry, each array's pages are released after verification to keep resident memory low."""
_MMAP_READAHEAD_BYTES = 2 * 1024**2
"""Reading one byte may map this many adjacent bytes."""
_PARTIAL_TIMEOUT_SECONDS = 3600
"""A partial entry that has not been written for this long was left by a killed run."""


def _evict_entries(directory: Path) -> None:
    evict_lru_files(directory, "*.pool")
    for path, status in list_cache_files(directory, "*.part"):
        if time.time() - status.st_mtime > _PARTIAL_TIMEOUT_SECONDS:
            with suppress(OSError):
                path.unlink()


def compute_cache_key(settings: Iterable[bytes], paths: Iterable[Path]) -> str:
    """Return a key that changes with any of the files, even if its size and modification time are preserved."""
    digest = hashlib.sha256()
    for setting in settings:
        digest.update(b"%d:%b" % (len(setting), setting))
    for path in paths:
        digest.update(os.fsencode(path))
        with suppress(OSError):
            status = path.stat()
            digest.update(f"|{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns},{status.st_ino}|".encode())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class ArraySlot:
    """The location of an array in an entry."""

    offset: int
    dtype: str
    shape: Sequence[int]
    checksum: int

    def to_array(self, mapped: mmap.mmap) -> Array:
        return np.ndarray(tuple(self.shape), self.dtype, mapped, self.offset)


def _compute_checksum(array: Array) -> int:
    return int(array.reshape(-1).view(np.uint32).sum(dtype=np.uint32))


def _verify_slot(slot: ArraySlot, mapped: mmap.mmap) -> bool:
    if slot.dtype not in ("<f4", "<f8"):
        return False
    values = slot.to_array(mapped)
    is_intact = _compute_checksum(values) == slot.checksum
    if len(mapped) > _MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
        start = max(0, slot.offset // _MMAP_READAHEAD_BYTES - 1) * _MMAP_READAHEAD_BYTES
        mapped.madvise(mmap.MADV_DONTNEED, start, slot.offset + values.nbytes - start)
    return is_intact


def load_archive(key: str) -> tuple[str, list[Array | None]] | None:
    """Return the description and the arrays stored under `key`, or None if the entry is missing or corrupt."""
    path = get_cache_directory("pools") / f"{key}.pool"
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        description, index = json.loads(mapped[-8 - int.from_bytes(mapped[-8:], "little") % len(mapped) : -8])
        slots = [ArraySlot(*fields) if fields else None for fields in index]
        if not all(_verify_slot(slot, mapped) for slot in slots if slot):
            return None
    except (OSError, ValueError, TypeError):
        return None
    mark_as_used(path)
    return description, [slot.to_array(mapped) if slot else None for slot in slots]


def _create_archive_file() -> tuple[IO[bytes] | None, Path | None]:
    """Create a partial entry, falling back to an anonymous temporary file and then to no file."""
    with suppress(OSError):
        if get_cache_limit() > 0:
            directory = create_cache_directory("pools")
            _evict_entries(directory)
            descriptor, name = tempfile.mkstemp(suffix=".part", dir=directory)
            return os.fdopen(descriptor, "w+b", buffering=0), Path(name)
    with suppress(OSError):
        return tempfile.TemporaryFile(buffering=0), None
    return None, None


class ArchiveWriter:
    """Thread-safe writer of one entry. Arrays that do not fit on the disk stay in memory."""

    def __init__(self) -> None:
        self._file, self._path = _create_archive_file()
        self._lock = threading.Lock()
        self._end_offset = 0
        self._is_disk_full = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
        if self._path:
            with suppress(OSError):
                self._path.unlink()

    def _append_bytes(self, data: memoryview) -> int | None:
        with self._lock:
            if self._file is None or self._is_disk_full:
                return None
            start = self._end_offset + -self._end_offset % ARRAY_ALIGNMENT_BYTES
            self._end_offset = start + len(data)
            try:
                self._file.seek(start)
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._is_disk_full = True
                return None
            return start

    def write_array(self, array: Array) -> ArraySlot | Array:
        contiguous = np.ascontiguousarray(array)
        offset = self._append_bytes(contiguous.data.cast("B"))
        if offset is None:
            return np.array(array)  # A copy, since a view of a mapped input would hold its file open.
        return ArraySlot(offset, array.dtype.str, array.shape, _compute_checksum(contiguous))

    def _publish_entry(self, source: Path, destination: Path) -> None:
        """Rename the entry before it is mapped. `self._file` is open on the same content afterwards."""
        assert self._file is not None
        try:
            # The open descriptor keeps the content if another run evicts or replaces the entry.
            source.replace(destination)
        except PermissionError:  # Windows renames no file that is open or mapped.
            written_status = os.fstat(self._file.fileno())
            self._file.close()
            with suppress(OSError):
                source = source.replace(destination)
            self._file = source.open("rb")
            if not os.path.samestat(written_status, os.fstat(self._file.fileno())):
                self._file.close()

    def commit_archive(
        self, arrays: Sequence[ArraySlot | Array | None], key: str | None, description: str
    ) -> list[Array | None]:
        """Return the arrays memory-mapped, and cache them under `key` if it is set and they fit the limit."""
        if self._file is None or not any(isinstance(array, ArraySlot) for array in arrays):
            return [None if isinstance(array, ArraySlot) else array for array in arrays]
        index = json.dumps(
            [description, [astuple(array) if isinstance(array, ArraySlot) else None for array in arrays]]
        ).encode()
        is_complete = self._append_bytes(memoryview(index + len(index).to_bytes(8, "little"))) is not None
        if key and self._path and is_complete and self._end_offset <= get_cache_limit():
            with suppress(OSError):
                self._publish_entry(self._path, get_cache_directory("pools") / f"{key}.pool")
                _evict_entries(self._path.parent)
        if self._file.closed:
            raise InputError(
                f"Another process replaced or removed this run's entry in {get_cache_directory('pools')}. Run again."
            )
        try:
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise InputError(
                f"The pool's {self._end_offset / 1e9:,.1f} GB cannot be mapped from the disk: {error.strerror}. "
                "Raise the limit on virtual memory (`ulimit -v`)."
            ) from error
        return [array.to_array(mapped) if isinstance(array, ArraySlot) else array for array in arrays]
