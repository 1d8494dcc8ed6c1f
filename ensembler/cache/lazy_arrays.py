"""A sequence of arrays that are loaded on access."""

from collections.abc import Callable, Sequence
from copy import copy
from pathlib import Path
from typing import Any, TypeAlias

from ensembler.data.pool import Array

ArrayLoader: TypeAlias = Callable[[], Array]


class LazyArrays(Sequence[Array]):
    """Calls a loader on every access, so that a memory map and its file descriptor are released with the array."""

    def __init__(self, loaders: Sequence[ArrayLoader], paths: Sequence[Path] = ()) -> None:
        self._loaders = loaders
        self.paths = paths
        """The `.npy` file of each array, or empty if the arrays are not stored as such files."""

    def __len__(self) -> int:
        return len(self._loaders)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._loaders[index]()
        subset = copy(self)
        subset._loaders, subset.paths = self._loaders[index], self.paths[index]
        return subset
