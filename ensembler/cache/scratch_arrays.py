"""Disk-backed storage of embeddings, so that memory use does not grow with the pool."""

import weakref
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np

from ensembler.cache.array_archive import ARRAY_ALIGNMENT_BYTES, compute_cache_key
from ensembler.cache.directory import get_cache_directory, open_scratch_file
from ensembler.cache.lazy_arrays import ArrayLoader
from ensembler.data.pool import Array
from ensembler.errors import InputError, OutputError


def _map_array(file: Path | IO[bytes], offset: int, shape: tuple[int, ...]) -> Array:
    return np.asarray(np.memmap(file, np.float32, "r", offset, shape))


def _map_if_unchanged(path: Path, key: str, offset: int, shape: tuple[int, ...]) -> Array:
    if compute_cache_key([], [path]) != key:
        raise InputError(f"{path} was changed or removed after it was validated. Run again once it is complete.")
    return _map_array(path, offset, shape)


class ScratchArrayStore:
    """Stores converted arrays in one anonymous scratch file, which even a killed run does not leave behind."""

    @cached_property
    def _scratch_file(self) -> IO[bytes]:
        file = open_scratch_file()
        weakref.finalize(self, file.close)
        return file

    def _load_array(self, offset: int, shape: tuple[int, ...]) -> Array:
        return _map_array(self._scratch_file, offset, shape)

    def store_array(self, values: Array, path: Path | None) -> ArrayLoader:
        """Return a loader for validated `values`. If they came from the file `path`, they are not kept in memory."""
        if path is None:
            return lambda: values
        if isinstance(base := values.base, np.memmap) and base.offset % ARRAY_ALIGNMENT_BYTES == 0:
            return partial(_map_if_unchanged, path, compute_cache_key([], [path]), base.offset, values.shape)
        try:
            end = self._scratch_file.seek(0, 2)
            offset = self._scratch_file.seek(end + -end % ARRAY_ALIGNMENT_BYTES)
            self._scratch_file.write(values.data)
            self._scratch_file.flush()
        except OSError as error:
            raise OutputError(
                f"{path} cannot be converted in {get_cache_directory('pools')}: {error.strerror}. "
                "Free some space there, or save it as a float32 .npy in the labels' order, which is mapped directly."
            ) from error
        return partial(self._load_array, offset, values.shape)
