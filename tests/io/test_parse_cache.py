import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ensembler.cache.directory import CACHE_LIMIT_VARIABLE, clear_cache, get_cache_directory, get_cache_usage
from ensembler.errors import InputError, RecipeError
from ensembler.io.formats.csv_reader import CsvReader
from ensembler.io.formats.file_reader import FileReader

resource = pytest.importorskip("resource")


@pytest.fixture
def pool(save, binary):
    values = [(binary.a * scale).round(4) for scale in np.linspace(0.5, 1, 8)]
    for name, y_pred in zip("abcdefgh", values, strict=True):
        save(f"oof/{name}.csv", {"id": binary.ids, "pred": y_pred})
    return values


@pytest.fixture
def opened_names(monkeypatch):
    names, original = [], FileReader.read_file
    monkeypatch.setattr(
        FileReader,
        "read_file",
        lambda self, path, **options: names.append(path.name) or original(self, path, **options),
    )
    return names


@pytest.fixture
def soft_limit():
    """Lowers one of the process's limits for the length of a `with` block."""

    @contextmanager
    def lower_limit(limit, value):
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (value, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(limit, before)

    return lower_limit


def test_cache_hit_with_another_metric(read, pool, opened_names):
    first = read()
    opened_names.clear()
    second = read(metric="roc_auc")
    assert opened_names == ["a.csv", "train.csv"]
    assert_array_equal(second.pool.values, pool)
    assert second.notes == first.notes
    assert not second.pool.values[0].flags.writeable


def test_cache_hit_still_validates_for_metric(save, read, pool):
    save("oof/z.npy", pool[0] * 9 - 4)
    read(metric="roc_auc")
    with pytest.raises(InputError, match="--logits"):
        read()


def test_cache_miss_when_content_changes_with_same_size_and_mtime(read, pool):
    read()
    path = Path("oof/h.csv")
    before = path.stat()
    path.write_text(path.read_text().replace(str(pool[-1][0]), str(pool[-1][0])[:-1] + "0", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert read().pool.values[-1][0] == float(str(pool[-1][0])[:-1]) != pool[-1][0]


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-20], lambda data: bytes(64) + data[64:]])
def test_corrupt_entry_parsed_again(read, pool, corrupt):
    read()
    (entry,) = get_cache_directory("pools").iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert_array_equal(read().pool.values, pool)


def test_cache_evicts_least_recently_used_entry(read, pool, monkeypatch, opened_names):
    read("oof/[ab].csv")
    monkeypatch.setenv(CACHE_LIMIT_VARIABLE, str(2.5 * get_cache_usage("pools")[1] / 1e9))
    for age, files in enumerate(("oof/[cd].csv", "oof/[ab].csv", "oof/[ef].csv")):
        for entry in get_cache_directory("pools").iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - age - 1))
        read(files)
    assert get_cache_usage("pools")[0] == 2
    opened_names.clear()
    read("oof/[ab].csv")
    assert "b.csv" not in opened_names
    clear_cache("pools")
    assert get_cache_usage("pools")[:2] == (0, 0)


def test_non_numeric_cache_limit_rejected(monkeypatch):
    monkeypatch.setenv(CACHE_LIMIT_VARIABLE, "lots")
    with pytest.raises(RecipeError, match=CACHE_LIMIT_VARIABLE):
        get_cache_usage("pools")


@pytest.mark.parametrize(("variable", "value"), [("XDG_CACHE_HOME", "train.csv"), (CACHE_LIMIT_VARIABLE, "0")])
def test_load_succeeds_without_cache(read, pool, monkeypatch, variable, value):
    monkeypatch.setenv(variable, str(Path(value).resolve()) if variable == "XDG_CACHE_HOME" else value)
    assert_array_equal(read().pool.values, pool)
    assert get_cache_usage("pools")[:2] == (0, 0)


def test_load_succeeds_when_disk_is_full(read, pool, soft_limit):
    with soft_limit(resource.RLIMIT_FSIZE, 1500):
        dataset = read()
    assert_array_equal(dataset.pool.values, pool)
    assert get_cache_usage("pools")[:2] == (0, 0)


def test_orphan_of_killed_run_removed(read, pool):
    code = "import os, numpy; from ensembler.cache.array_archive import ArchiveWriter; "
    code += "writer = ArchiveWriter(); writer.write_array(numpy.ones(9)); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    (orphan,) = get_cache_directory("pools").iterdir()
    os.utime(orphan, (0, 0))
    assert_array_equal(read().pool.values, pool)
    assert not orphan.exists()


def test_pool_exceeds_open_file_limit(save, read, binary, soft_limit):
    for index in range(200):
        save(f"oof/m{index:03}.npy", binary.a * (1 - index / 1000))
    with soft_limit(resource.RLIMIT_NOFILE, len(os.listdir("/dev/fd")) + 60):  # noqa: PTH208
        dataset = read()
    assert_array_equal(dataset.pool.values[199], binary.a * (1 - 199 / 1000))


def test_cache_miss_when_in_memory_labels_reordered(load, pool, binary):
    y = pd.Series(binary.y, binary.ids)
    assert_array_equal(load("oof", y).pool.values, pool)
    swap = np.arange(60)
    positive_rows = np.flatnonzero(binary.y)[:2]
    swap[positive_rows] = positive_rows[::-1]
    assert_array_equal(load("oof", y.iloc[swap]).pool.values, np.array(pool)[:, swap])


def test_cache_miss_when_labels_file_changes(save, read, pool, binary):
    read()
    save("train.csv", {"id": binary.ids[::-1], "target": binary.y[::-1]})
    assert_array_equal(read().pool.values, np.array(pool)[:, ::-1])


def test_transient_os_error_not_cached(read, pool, monkeypatch):
    def read_or_fail(self, path, **options):
        if path.name == "c.csv":
            raise OSError(errno.EIO, "Input/output error")
        return original(self, path, **options)

    original = CsvReader.read_table
    with monkeypatch.context() as patch, pytest.raises(InputError, match="c.csv cannot be read"):
        patch.setattr(CsvReader, "read_table", read_or_fail)
        read()
    assert_array_equal(read().pool.values, pool)


@pytest.mark.parametrize("gigabytes", ["0", "20"])
def test_file_pool_not_held_in_memory(save, read, monkeypatch, gigabytes):
    monkeypatch.setenv(CACHE_LIMIT_VARIABLE, gigabytes)
    rng = np.random.default_rng(0)
    labels, y_pred = save("y.npy", rng.integers(0, 2, 20_000)), rng.random((100, 20_000))
    for index, values in enumerate(y_pred):
        save(f"oof/m{index:03}.npy", values)
    tracemalloc.start()
    try:
        dataset = read(labels=labels, confirm_alignment=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < y_pred.nbytes / 4
    assert_array_equal(dataset.pool.values, y_pred)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cache_hits_when_open_files_cannot_be_renamed(pool, read, opened_names, monkeypatch):
    original_replace = Path.replace

    def replace_unless_open(path, destination):
        """Apply Windows's rule."""
        open_paths = {os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir()}
        if str(path) in open_paths or str(path) in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "The file is in use")
        return original_replace(path, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    assert_array_equal(read().pool.values, pool)
    opened_names.clear()
    assert_array_equal(read().pool.values, pool)
    assert "h.csv" not in opened_names
