"""The JAX backend: a pool in equal batches of candidates, so that one compiled program serves any pool size."""

import mmap
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from platformdirs import user_cache_path

from ensembler.data.pool import Array
from ensembler.errors import OutputError
from ensembler.runtime import device
from ensembler.runtime.device import is_cpu_device
from ensembler.runtime.threads import map_in_threads

MAX_IN_MEMORY_BYTES = 3 * 2**29
"""Batches beyond this total are stored in a memory-mapped scratch file."""
XLA_ALIGNMENT_BYTES = 64
"""XLA uses a CPU array without a copy only if it has this alignment."""
MAX_CPU_BATCH_WIDTH, MAX_GPU_BATCH_WIDTH = 32, 1024
CENTERED_CPU_BATCH_VALUES, GPU_BATCH_VALUES = 2**20, 2**26
MAX_BATCHED_CANDIDATE_VALUES = 2**16
"""On a CPU, a larger candidate is a batch by itself, which can avoid a copy."""


def map_leading_rows(count: jax.Array, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Inside `jax.jit`, map `function` over the rows of `arrays`. Only the first `count` results are valid."""
    if not is_cpu_device():
        return jax.vmap(function)(*arrays)

    def compute_row(index: jax.Array, outputs: jax.Array) -> jax.Array:
        return outputs.at[index].set(function(*(array[index] for array in arrays)))

    return jax.lax.fori_loop(0, count, compute_row, jnp.zeros_like(jax.eval_shape(jax.vmap(function), *arrays)))


def choose_batch_width(values: Sequence[Array], cpu_elements: int) -> int:
    """Return the candidates per batch: a power of two that fits a CPU's caches or saturates a GPU."""
    max_width, max_elements = (
        (MAX_CPU_BATCH_WIDTH, cpu_elements) if is_cpu_device() else (MAX_GPU_BATCH_WIDTH, GPU_BATCH_VALUES)
    )
    width = max(1, min(max_width, max_elements // values[0].size, 2 * len(values) - 1))
    return 1 << (width.bit_length() - 1)


class CandidateBatches:
    """Float32 batches of `width` candidates. The last is padded with copies of the last candidate.

    `transform_candidate` is applied on the host before the cast to float32, and `transform_batch` then to a whole
    batch.
    """

    def __init__(
        self,
        values: Sequence[Array],
        width: int,
        transform_candidate: Callable[[Array], Array] | None = None,
        transform_batch: Callable[[Array], Any] | None = None,
    ) -> None:
        self.width, self.candidate_count = width, len(values)
        self.batch_count = -(-len(values) // width)

        def prepare_batch(index: int) -> Any:
            candidates = [values[min(index * width + lane, len(values) - 1)] for lane in range(width)]
            batch = np.stack(list(map(transform_candidate or np.asarray, candidates)), dtype=np.float32)
            return transform_batch(batch) if transform_batch else batch

        self.is_zero_copy = (
            is_cpu_device()
            and width == 1
            and not (transform_candidate or transform_batch)
            and values[0].dtype == np.float32
        )
        """Whether each batch is a view of one candidate's array."""
        self.get_batch: Callable[[int], Any] = (
            (lambda index: np.asarray(values[index], np.float32)[None])
            if self.is_zero_copy
            else _cache_batches(prepare_batch, self.batch_count)
        )

    def map_batches(self, kernel: Callable[[int, Any], Any]) -> list[Array]:
        """Return `kernel(index, batch)` for every batch, as NumPy arrays."""
        return map_in_threads(lambda index: np.asarray(kernel(index, self.get_batch(index))), range(self.batch_count))

    def map_and_concatenate(self, kernel: Callable[[int, Any], Any]) -> Array:
        """Concatenate the results of `map_batches` along the candidate axis, and drop the padding."""
        return np.concatenate(self.map_batches(kernel))[: self.candidate_count]

    def map_candidates(self, function: Callable[..., Any], *shared_args: Array, among: Array | None = None) -> Array:
        """Return `function(candidate, *shared_args)`, compiled in float32, for all candidates or those in `among`."""
        device_args = jax.device_put([array.astype(np.float32, copy=False) for array in shared_args])
        if among is None:
            outputs = self.map_and_concatenate(lambda _, batch: _apply_to_batch(function, batch, *device_args))
            return outputs.astype(np.float64)
        batch_indices, offsets = np.divmod(among, self.width)

        def map_selected(batch_index: int) -> Array:
            selected = offsets[batch_indices == batch_index].astype(np.int32)
            batch, padded = self.get_batch(batch_index), np.resize(selected, self.width)
            outputs = _apply_to_indices(function, batch, padded, len(selected), *device_args)
            return np.asarray(outputs, np.float64)[: len(selected)]

        outputs = np.concatenate(map_in_threads(map_selected, np.unique(batch_indices)))
        return outputs[batch_indices.argsort(kind="stable").argsort()]


@jax.jit(static_argnames="function")
def _apply_to_batch(function: Callable[..., Any], batch: jax.Array, *shared_args: jax.Array) -> jax.Array:
    """Map sequentially on a CPU, for cache locality, and vectorized on a GPU."""

    def apply_function(candidate: jax.Array) -> jax.Array:
        return function(candidate, *shared_args)

    return jax.lax.map(apply_function, batch) if is_cpu_device() else jax.vmap(apply_function)(batch)


@jax.jit(static_argnames="function")
def _apply_to_indices(
    function: Callable[..., Any], batch: jax.Array, offsets: jax.Array, count: jax.Array, *shared_args: jax.Array
) -> jax.Array:
    return map_leading_rows(count, lambda offset: function(batch[offset], *shared_args), offsets)


def make_centered_batches(values: Sequence[Array], origin: Array | float | None) -> CandidateBatches:
    """Batch the candidates, subtracting `origin` if it is not None."""
    is_unbatched = is_cpu_device() and values[0].size > MAX_BATCHED_CANDIDATE_VALUES
    width = 1 if is_unbatched else choose_batch_width(values, CENTERED_CPU_BATCH_VALUES)
    return CandidateBatches(values, width, None if origin is None else lambda candidate: candidate - origin)


def _cache_batches(prepare_batch: Callable[[int], Any], batch_count: int) -> Callable[[int], Any]:
    """Prepare every batch once, and store it on the device, in memory or on disk: the first with enough space."""
    first_batch = prepare_batch(0)
    shape, batch_bytes = first_batch.shape, first_batch.nbytes

    def get_batch(index: int) -> Any:
        return prepare_batch(index) if index else first_batch

    if batch_count * batch_bytes < device.get_device_memory() / 3:
        return map_in_threads(lambda index: jax.device_put(get_batch(index)), range(batch_count)).__getitem__
    if batch_count * batch_bytes > MAX_IN_MEMORY_BYTES:
        return _store_in_scratch_file(get_batch, batch_count, shape, batch_bytes)

    # One NumPy allocation gets huge pages, which are much faster to fault in than XLA's allocations.
    stride = -(-batch_bytes // XLA_ALIGNMENT_BYTES) * XLA_ALIGNMENT_BYTES
    arena = np.empty(batch_count * stride + XLA_ALIGNMENT_BYTES, np.uint8)
    start = -arena.ctypes.data % XLA_ALIGNMENT_BYTES

    def store_batch(index: int) -> Any:
        view = np.ndarray(shape, np.float32, arena.data, start + index * stride)
        view[...] = get_batch(index)
        return jax.device_put(view, may_alias=True) if is_cpu_device() else view

    return map_in_threads(store_batch, range(batch_count)).__getitem__


def _store_in_scratch_file(
    get_batch: Callable[[int], Any], batch_count: int, shape: tuple[int, ...], batch_bytes: int
) -> Callable[[int], Array]:
    directory = user_cache_path("ensembler")  # The temporary directory is often a RAM disk.
    stride = -(-batch_bytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 - it lives as long as the batches
        for index in range(batch_count):
            file.seek(index * stride)
            file.write(np.asarray(get_batch(index)).data)
        file.flush()
    except OSError as error:
        raise OutputError(
            f"{directory}: this pool needs {batch_count * stride / 1e9:.1f} GB of scratch space there "
            f"({error.strerror}). Free disk space, or set XDG_CACHE_HOME to a larger disk."
        ) from error

    def read_batch(index: int) -> Array:
        pages = mmap.mmap(file.fileno(), batch_bytes, access=mmap.ACCESS_READ, offset=index * stride)
        return np.frombuffer(pages, np.float32).reshape(shape)

    return read_batch
