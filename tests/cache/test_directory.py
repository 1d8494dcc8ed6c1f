import os

import pytest

from ensembler.cache import directory as cache_directory

FILE_BYTES = 100


def write_cache_files(kind, *names):
    """Write files of `FILE_BYTES`, least recently used first."""
    directory = cache_directory.create_cache_directory(kind)
    for timestamp, name in enumerate(names):
        (directory / name).write_bytes(bytes(FILE_BYTES))
        os.utime(directory / name, (timestamp, timestamp))
    return directory


@pytest.mark.parametrize(
    ("required_bytes", "name_in_use", "expected_names"),
    [(0, None, ["a.npy", "b.npy"]), (FILE_BYTES, None, ["a.npy"]), (0, "c.npy", ["a.npy", "c.npy"])],
)
def test_eviction_removes_least_recently_used(monkeypatch, required_bytes, name_in_use, expected_names):
    monkeypatch.setenv(cache_directory.CACHE_LIMIT_VARIABLE, str(2.5 * FILE_BYTES / 1e9))
    directory = write_cache_files("embeddings", "c.npy", "b.npy", "a.npy")
    cache_directory.evict_lru_files(directory, "*.*", required_bytes, lambda path: path.name == name_in_use)
    assert sorted(path.name for path in directory.iterdir()) == expected_names


def test_usage_counts_partial_files_as_bytes_only():
    write_cache_files("pools", "a.pool", "b.part")
    write_cache_files("embeddings", "a.npy", "b.npy", "c.part")
    write_cache_files("models", "a.safetensors", "a.json")
    write_cache_files("compiled", "a-cache", "a-atime")
    usage = {path.name: usage[:2] for path, usage in cache_directory.get_usage_by_directory().items()}
    assert usage == {
        "pools": (1, 200),
        "embeddings": (2, 300),
        "models": (1, 200),
        "networks": (0, 0),
        "compiled": (1, 100),
    }


def test_clear_all_caches_removes_every_file():
    for kind in ("pools", "embeddings", "models", "compiled", "tasks"):
        directory = write_cache_files(kind, "a.part")
    cache_directory.clear_all_caches()
    assert not list(directory.parent.glob("*/*"))
