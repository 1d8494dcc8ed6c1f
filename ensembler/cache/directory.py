"""The cache directory: its subdirectories, size limit, usage, LRU eviction, clearing and scratch files.

Each subdirectory has its own limit, so one kind of entry never evicts another. Another process may remove any file
at any time. Importing this module does not load NumPy.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeAlias, get_args

from platformdirs import user_cache_path

from ensembler.errors import RecipeError

CacheKind: TypeAlias = Literal["pools", "embeddings", "models", "networks", "compiled", "tasks"]
CacheFile: TypeAlias = tuple[Path, os.stat_result]

CACHE_LIMIT_VARIABLE = "ENSEMBLER_CACHE_GB"
MAX_COMPILATION_CACHE_BYTES = 10**9
_DEFAULT_LIMIT_GB = 20


class _FilePatterns(NamedTuple):
    complete_entries: tuple[str, ...]
    all_files: tuple[str, ...]


_FILE_PATTERNS: dict[CacheKind, _FilePatterns] = {
    "pools": _FilePatterns(("*.pool",), ("*.pool", "*.part")),
    "embeddings": _FilePatterns(("*.npy",), ("*.*",)),
    "models": _FilePatterns(("*.safetensors",), ("*.*",)),
    "networks": _FilePatterns(("*.pickle",), ("*.*",)),
    "compiled": _FilePatterns(("*-cache",), ("*-cache",)),  # JAX writes and evicts these.
}
"""`tasks` has no entries: it holds one temporary directory for each run on an executor."""


class CacheUsage(NamedTuple):
    entry_count: int
    size_bytes: int
    limit_bytes: int


def get_cache_directory(kind: CacheKind) -> Path:
    return user_cache_path("ensembler") / kind


def create_cache_directory(kind: CacheKind) -> Path:
    directory = get_cache_directory(kind)
    directory.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # `parents` would ignore the mode.
    directory.mkdir(exist_ok=True, mode=0o700)
    return directory


def get_private_cache_directory(kind: CacheKind) -> Path | None:
    """Return a directory for executable code, or None if the cache is disabled or another user can write to it."""
    directory = get_cache_directory(kind)
    with suppress(OSError):
        if get_cache_limit() > 0:
            statuses = (create_cache_directory(kind).stat(), directory.parent.stat())
            if os.name == "nt" or all(item.st_uid == os.getuid() and not item.st_mode & 0o022 for item in statuses):
                return directory
    return None


def get_cache_limit() -> int:
    """Return the limit in bytes that applies to each of `pools`, `embeddings`, `models` and `networks`."""
    gigabytes = os.environ.get(CACHE_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError, OverflowError):
        if float(gigabytes) >= 0:
            return int(float(gigabytes) * 1e9)
    raise RecipeError(f"{CACHE_LIMIT_VARIABLE} must be a number of gigabytes, but it is {gigabytes!r}.")


def list_cache_files(directory: Path, *patterns: str) -> list[CacheFile]:
    """Return the files that match `patterns`, least recently used first."""
    files = []
    for pattern in patterns:
        for path in directory.glob(pattern):
            with suppress(OSError):
                files.append((path, path.stat()))
    return sorted(files, key=lambda file: file[1].st_mtime_ns)


def mark_as_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _sum_file_sizes(files: Iterable[CacheFile]) -> int:
    return sum(status.st_size for _, status in files)


def evict_lru_files(
    directory: Path, pattern: str, required_bytes: int = 0, is_in_use: Callable[[Path], bool] = lambda path: False
) -> None:
    """Delete the least recently used files that match `pattern`, until `required_bytes` more fit the limit."""
    files = list_cache_files(directory, pattern)
    excess_bytes = required_bytes + _sum_file_sizes(files) - get_cache_limit()
    for path, status in files:
        if excess_bytes > 0 and not is_in_use(path):
            with suppress(OSError):
                path.unlink()
                excess_bytes -= status.st_size


def get_cache_usage(kind: CacheKind) -> CacheUsage:
    patterns = _FILE_PATTERNS[kind]
    files = list_cache_files(get_cache_directory(kind), *patterns.all_files)
    entry_count = sum(any(map(path.match, patterns.complete_entries)) for path, _ in files)
    limit_bytes = MAX_COMPILATION_CACHE_BYTES if kind == "compiled" else get_cache_limit()
    return CacheUsage(entry_count, _sum_file_sizes(files), limit_bytes)


def get_usage_by_directory() -> dict[Path, CacheUsage]:
    return {get_cache_directory(kind): get_cache_usage(kind) for kind in _FILE_PATTERNS}


def clear_cache(kind: CacheKind) -> None:
    directory = get_cache_directory(kind)
    if kind == "pools":  # Keep the directory, in which a running process may be about to create a file.
        for path, _ in list_cache_files(directory, *_FILE_PATTERNS[kind].all_files):
            path.unlink(missing_ok=True)
    else:
        shutil.rmtree(directory, ignore_errors=True)


def clear_all_caches() -> None:
    for kind in get_args(CacheKind):
        clear_cache(kind)


def open_scratch_file() -> IO[bytes]:
    """Open an anonymous file on the cache's disk, or else in the system's temporary directory."""
    with suppress(OSError):
        return tempfile.TemporaryFile(dir=create_cache_directory("pools"))
    return tempfile.TemporaryFile()
