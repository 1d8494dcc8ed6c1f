"""Products with the kernel `K = X X'` of a concatenation, which is all that a dual solver needs of its features.

Each embedding is standardized and gets an equal share of a row's unit squared length, so that a wide one does not
outweigh a narrow one. Vectors have the shape `(outputs, rows)`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from operator import iadd
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ensembler.data.pool import Array
from ensembler.probing.device_embeddings import MAX_OPEN_EMBEDDINGS
from ensembler.probing.projection import MAX_GRAM_ROWS
from ensembler.runtime.threads import map_in_threads

if TYPE_CHECKING:
    from ensembler.probing.probe import Probe

MIN_GRAM_WIDTH_FRACTION = 0.25
"""For features that are narrower than this fraction of the row count, two thin products beat one with `K`."""
MAX_MATRIX_VECTOR_OUTPUTS = 4
"""Up to this many, matrix-vector products beat one matrix product, for which BLAS first copies the matrix."""
PARTITION_COUNT = 4
"""Projections are too narrow for BLAS threads, so this many partial sums of their products run in parallel."""
MAX_COPIED_BYTES = 2**29
"""Up to this size, the training rows are copied, so that an iteration does not read the other rows."""
MAX_IMPLICIT_MEAN = 100
"""In standard deviations. Features with a larger mean are centered explicitly, to avoid cancellation in float32."""

FeatureBlock = tuple[Any, Array, Array]
"""Features, and the mean and scale that standardize them implicitly."""


class KernelRows(NamedTuple):
    """Products of vectors over `rows` with `K[rows, rows]` (`multiply`) and with `K[rows, :]` (`predict`)."""

    rows: Array | slice
    multiply: Callable[[Any], Any]
    predict: Callable[[Any], Any]


@dataclass(frozen=True)
class LinearKernel:
    """The kernel of the embeddings `names`, through their Gram matrix or their features, whichever is faster.

    Attributes:
        probe: The embeddings and their standardization.
        names: The embeddings to concatenate.
    """

    probe: Probe
    names: Sequence[str]

    def select_rows(self, sample_weight: Array) -> KernelRows:
        """Restrict the kernel to the rows with weight. A device keeps all rows, so that nothing recompiles."""
        probe, rows = self.probe, np.flatnonzero(sample_weight)
        row_count, width = len(sample_weight), sum(len(probe.get_mean_and_scale(name)[0]) for name in self.names)
        if probe.embeddings.is_on_host and row_count <= min(MAX_GRAM_ROWS, width / MIN_GRAM_WIDTH_FRACTION):
            wide = self._gram_sum[rows]
            multiply_gram = partial(_multiply_by_gram, 1 / len(self.names))
            return KernelRows(rows, partial(multiply_gram, wide.take(rows, axis=1)), partial(multiply_gram, wide))
        if self._is_projected:
            width = sum(probe.projections[name].basis.shape[1] for name in self.names)
        if not probe.embeddings.is_on_host or 4 * len(rows) * width > MAX_COPIED_BYTES:
            multiply = partial(self._multiply_blocks, self._get_block, self._get_block)
            return KernelRows(slice(None), multiply, multiply)
        blocks = zip(self.names, map(self._get_block, self.names), strict=True)
        get_copy = {name: (x[rows], mean, scale) for name, (x, mean, scale) in blocks}.__getitem__
        multiply = partial(self._multiply_blocks, get_copy)
        return KernelRows(rows, partial(multiply, get_copy), partial(multiply, self._get_block))

    def compute_primal_weights(self, coefficients: Array) -> Array:
        """Convert dual `coefficients` `(outputs, rows)` to weights `(width, outputs)` on the standardized columns."""
        to_primal, parts = self.probe.embeddings.bind_kernel(_multiply_transposed), []
        for name in self.names:
            weights = np.asarray(to_primal(self._get_block(name), coefficients)).T * self._get_block_scale(name)
            parts.append(self.probe.projections[name].basis @ weights if self._is_projected else weights)
        return np.vstack(parts)

    @cached_property
    def _is_projected(self) -> bool:
        return self.probe.is_projected(self.names)

    @cached_property
    def _projected_features(self) -> dict[str, Any]:
        return self.probe.embeddings.to_device({name: self.probe.projections[name].features for name in self.names})

    @cached_property
    def _get_features(self) -> Callable[[str], Any]:
        embeddings = self.probe.embeddings
        return lru_cache(MAX_OPEN_EMBEDDINGS if embeddings.is_on_host else 0)(embeddings.get_device_array)

    @cached_property
    def _gram_sum(self) -> Array:
        return reduce(iadd, map(self.probe.get_gram, self.names[1:]), self.probe.get_gram(self.names[0]).copy())

    def _get_block_scale(self, name: str) -> float:
        return self.probe.get_unit_scale(name) * len(self.names) ** -0.5

    def _get_block(self, name: str) -> FeatureBlock:
        if self._is_projected:
            x = self._projected_features[name]
            mean, scale = np.zeros(x.shape[1], np.float32), np.ones(x.shape[1], np.float32)
        else:
            x, (mean, scale) = self._get_features(name), self.probe.get_mean_and_scale(name)
        if (abs(mean) * scale).max() > MAX_IMPLICIT_MEAN:
            x, mean = x - mean[None], 0 * mean
        return x, mean, scale * self._get_block_scale(name)

    def _multiply_blocks(
        self, get_input: Callable[[str], FeatureBlock], get_output: Callable[[str], FeatureBlock], vectors: Any
    ) -> Any:
        embeddings = self.probe.embeddings
        multiply = embeddings.bind_kernel(_multiply_by_block_kernel)

        def sum_partition(names: Sequence[str]) -> Any:
            product = 0
            for name in names:
                block = get_input(name)
                product += multiply(block, block[0] if get_output == get_input else get_output(name)[0], vectors)
                if not embeddings.is_on_host:  # Otherwise the queued products could hold more embeddings than fit.
                    product.block_until_ready()
            return product

        is_parallel = embeddings.is_on_host and len(self.names) >= PARTITION_COUNT and self._is_projected
        count = PARTITION_COUNT if is_parallel else 1
        return reduce(iadd, map_in_threads(sum_partition, [self.names[start::count] for start in range(count)]))


def _multiply_by_gram(factor: float, gram: Array, vectors: Array) -> Array:
    if len(vectors) <= MAX_MATRIX_VECTOR_OUTPUTS:
        return factor * (vectors[:, None] @ gram)[:, 0]
    return factor * (vectors @ gram)


def _multiply_transposed(block: FeatureBlock, vectors: Any) -> Any:
    x, mean, scale = block
    return (vectors @ x - vectors.sum(axis=1, keepdims=True) * mean[None]) * scale[None]


def _multiply_by_block_kernel(block: FeatureBlock, output_x: Any, vectors: Any) -> Any:
    _, mean, scale = block
    weights = _multiply_transposed(block, vectors) * scale[None]
    return weights @ output_x.T - (weights * mean[None]).sum(axis=1, keepdims=True)
