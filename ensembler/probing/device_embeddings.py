"""Transfer of embeddings to a device or to workers."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ensembler.cache.lazy_arrays import LazyArrays
from ensembler.cache.resumable_array import MappedArrays
from ensembler.data.pool import Array, Pool
from ensembler.errors import OutputError
from ensembler.runtime import device
from ensembler.scoring.backend import should_multiply_in_numpy

R = TypeVar("R")

MAX_OPEN_EMBEDDINGS = 64
"""This many stay memory-mapped between products, since mapping a file again costs as much as a product."""
_CHUNK_VALUES = 2**17
"""A chunk of this size stays in a CPU core's cache."""


class DeviceEmbeddings:
    """A pool of embeddings that are copied to the device on demand. All outer folds share one instance.

    On a CPU nothing is copied, and kernels run in NumPy, whose tall-and-skinny matrix products are faster there.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.index_by_name = pool, {name: index for index, name in enumerate(pool.names)}
        self.is_on_host = should_multiply_in_numpy(pool.values)
        cache_bytes = 0 if self.is_on_host else device.get_device_memory() // 3
        self.get_device_array = lru_cache(cache_bytes // pool.values[0].nbytes)(
            lambda name: self.to_device(np.asarray(self[name]))
        )

    def __getitem__(self, name: str) -> Array:
        return self.pool.values[self.index_by_name[name]]

    def to_device(self, arrays: Any) -> Any:
        if self.is_on_host:
            return arrays
        import jax

        return jax.device_put(arrays)

    def bind_kernel(self, function: Callable[..., R], *static_args: Any) -> Callable[..., R]:
        """Bind the leading arguments of an array-API function, and compile it unless it runs in NumPy."""
        return partial(function, *static_args) if self.is_on_host else _compile_kernel(function, *static_args)

    def compute_mean_and_scale(self, name: str, sample_weight: Array) -> tuple[Array, Array]:
        """Return the weighted mean and inverse standard deviation (0 if constant) of each column of `name`."""
        weights = (sample_weight / sample_weight.sum()).astype(np.float32)
        x, compute_moments = self.get_device_array(name), self.bind_kernel(_compute_moments)
        # Shifting by one of the rows makes a constant column's variance exactly 0, and avoids cancellation.
        origin, size = self[name][weights.argmax()], max(1, _CHUNK_VALUES // x.shape[1]) if self.is_on_host else len(x)
        chunks = (slice(start, start + size) for start in range(0, len(x), size))
        shift, square = np.asarray(sum(compute_moments(x[rows], origin, weights[rows]) for rows in chunks))
        mean, variance = origin + shift, square - shift**2
        return mean, np.divide(1, np.sqrt(abs(variance)), where=variance > 0, out=0 * mean)


def _compute_moments(x: Any, origin: Any, weights: Any) -> Any:
    deviations = x - origin[None]
    shift = weights @ deviations
    deviations *= deviations
    return x.__array_namespace__().stack([shift, weights @ deviations])


@cache
def _compile_kernel(function: Callable[..., R], *static_args: Any) -> Callable[..., R]:
    import jax

    return jax.jit(jax.default_matmul_precision("highest")(partial(function, *static_args)))


def write_pool_for_workers(pool: Pool, directory: Path) -> Pool:
    """Return the pool as files that workers can memory-map. Embeddings that are already cached are not copied."""
    files = list(pool.values.paths) if isinstance(pool.values, MappedArrays) else []
    try:
        for index in range(len(files), len(pool)):
            files.append(directory / f"{index}.npy")
            np.save(files[-1], pool.values[index])
    except OSError as error:
        raise OutputError(f"Cannot write the workers' copy of the pool to {directory}: {error}") from error
    return Pool(pool.names, LazyArrays([partial(np.load, file, "r") for file in files]))
