"""`PoolMargins` for a large pool, in JAX, one batch of candidates at a time; and the accelerator's kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ensembler.extend import Array, CandidateBatches, DeviceKernel, choose_batch_width, is_cpu_device
from ensembler_plugins.sweeps.accuracy_margins import WeightGrid, compute_error_bound, compute_reciprocals

_MIN_BATCH_WIDTH = 8
"""Enough candidates in a batch to fill a CPU's SIMD lanes."""


class JaxPoolMargins:
    def __init__(self, values: Sequence[Array], margin_function: partial[Any]) -> None:
        self.chunk_size = min(1024 if is_cpu_device() else 32768, len(values[0]))
        device_function = jax.device_put(jax.tree_util.Partial(margin_function.func, *margin_function.args))
        width = choose_batch_width(values, max(2**24, min(_MIN_BATCH_WIDTH * values[0].size, 2**26)))
        self.batches = CandidateBatches(
            values, width, transform_batch=partial(_compute_batch_margins, margin_function=device_function)
        )
        self.has_errors = self.batches.map_batches(lambda _, margins: _find_misclassified_rows(margins))

    def count_changes(
        self, error_rows: Array, is_correct: Array, reciprocals: Array, counts: Array, grid: WeightGrid
    ) -> Array:
        device_arrays = jax.device_put((reciprocals, counts, grid.bins_per_unit))

        def count_batch_changes(batch_index: int, margins: Any) -> jax.Array:
            rows = np.concatenate([error_rows, np.flatnonzero(self.has_errors[batch_index] & is_correct)])
            chunks = np.zeros((-(-len(counts) // self.chunk_size), self.chunk_size), np.uint32)
            chunks.ravel()[: len(rows)] = rows
            return _count_interval_endpoints(
                margins, chunks, len(error_rows), len(rows), *device_arrays, grid.bin_count
            )

        return self.batches.map_and_concatenate(count_batch_changes)


def make_accuracy_kernel(margin_function: partial[Any], compute_row_counts: Callable[[Array], Array]) -> DeviceKernel:
    args = (jax.tree_util.Partial(margin_function.func, *margin_function.args),)
    return DeviceKernel(_compute_batch_margins, _estimate_device_trials, compute_row_counts, args)


def _estimate_device_trials(
    margins: jax.Array, blend: jax.Array, counts: jax.Array, weights: jax.Array, margin_function: Any
) -> tuple[jax.Array, Any]:
    """Count on all rows, since shapes must be fixed. Endpoints that change no count are dropped, to save atomics."""
    width, grid = margins.shape[2], WeightGrid.from_weights(weights)
    blend_margins = margin_function(blend.reshape(-1, 1))
    is_correct, reciprocals = (blend_margins > 0).all(axis=1), compute_reciprocals(blend_margins)
    ends = grid.find_interval_ends(margins, reciprocals)
    starts = grid.find_interval_starts(margins, reciprocals)
    histogram = jnp.zeros(len(weights) * width, jnp.int32)
    increments = jnp.broadcast_to(counts[:, None], ends.shape)
    is_counted = (increments > 0) & (is_correct | (starts < ends))
    histogram = histogram.at[jnp.where(is_counted & ~is_correct, starts, len(histogram))].add(increments, mode="drop")
    histogram = histogram.at[jnp.where(is_counted, ends, len(histogram))].add(-increments, mode="drop")
    correct_counts = (counts * is_correct[:, 0]).sum() + histogram.reshape(-1, width).cumsum(axis=0).T
    return correct_counts.astype(np.float64) / counts.sum(), compute_error_bound(counts)


@jax.jit
def _compute_batch_margins(batch: jax.Array, margin_function: jax.tree_util.Partial) -> jax.Array:
    return margin_function(batch.astype(np.float32).reshape(len(batch), -1).T)


@jax.jit
def _find_misclassified_rows(margins: jax.Array) -> jax.Array:
    return margins.min(axis=(1, 2)) <= 0


@jax.jit(static_argnames="bin_count")
def _count_interval_endpoints(
    margins: jax.Array,
    chunks: jax.Array,
    error_count: jax.Array,
    row_count: jax.Array,
    reciprocals: jax.Array,
    counts: jax.Array,
    bins_per_unit: jax.Array,
    bin_count: int,
) -> jax.Array:
    """`chunks` holds `row_count` row indices, then padding. The blend misclassifies the first `error_count`."""
    width, chunk_size, grid = margins.shape[2], chunks.shape[1], WeightGrid(bins_per_unit, bin_count)

    def add_chunk(has_errors: bool, chunk_index: jax.Array, histogram: jax.Array) -> jax.Array:
        margin, reciprocal, count = (
            array.at[chunks[chunk_index]].get(mode="promise_in_bounds") for array in (margins, reciprocals, counts)
        )
        positions = chunk_index * chunk_size + jnp.arange(chunk_size)
        count = jnp.where(positions < row_count, count, 0)[:, None]
        ends = grid.find_interval_ends(margin, reciprocal[..., None])
        if has_errors:
            increments = jnp.broadcast_to(jnp.where(positions[:, None] < error_count, count, 0), ends.shape)
            starts = jnp.minimum(grid.find_interval_starts(margin, reciprocal[..., None]), ends)
            histogram = histogram.at[starts].add(increments, mode="promise_in_bounds")
        return histogram.at[ends].add(jnp.broadcast_to(-count, ends.shape), mode="promise_in_bounds")

    error_chunk_count, chunk_count = -(-error_count // chunk_size), -(-row_count // chunk_size)
    histogram = jnp.zeros(bin_count * width, jnp.int32)
    histogram = jax.lax.fori_loop(0, error_chunk_count, partial(add_chunk, True), histogram)
    histogram = jax.lax.fori_loop(error_chunk_count, chunk_count, partial(add_chunk, False), histogram)
    return histogram.reshape(bin_count, width).T
