"""Directional derivatives and distances from a blend to each candidate, for screening by the gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ensembler.data.pool import Array
from ensembler.scoring.jax_batches import CandidateBatches
from ensembler.scoring.sweep import broadcast_sample_weights
from ensembler.utils.identity_cache import IdentityCache


class CandidateDistances:
    """Computes distances from two dot products per candidate `x`, in one pass over the pool per step.

    Measured from the first candidate `o`, `|x - blend|**2 = |x - o|**2 - 2 (x - o).(blend - o) +
    |blend - o|**2`. The first term changes only with the sample weights, and no term is much larger than the sum.
    """

    def __init__(self, batches: CandidateBatches) -> None:
        self.batches, self.first_candidate = batches, np.array(batches.get_batch(0)[0]).ravel()
        self._squared_distances: IdentityCache[Array, Array] = IdentityCache()

    def compute_directional_terms(self, blend: Array, gradient: Array, sample_weight: Array) -> tuple[Array, Array]:
        """Return `sum(gradient * d)` and the weighted mean of `d**2`, for each `d = candidate - blend`."""
        element_weights = broadcast_sample_weights(sample_weight, blend.shape).astype(np.float32).ravel()
        (squared_distances,) = self._squared_distances.get_values(
            [sample_weight],
            lambda _: [self.batches.map_candidates(_compute_squared_distance, self.first_candidate, element_weights)],
        )
        offset = np.subtract(blend.ravel(), self.first_candidate, dtype=blend.dtype).astype(np.float32, copy=False)
        vectors = np.stack([gradient.ravel(), element_weights * offset], dtype=np.float32)
        dot_products = self._compute_dot_products(vectors).astype(np.float64)
        derivatives, cross_terms = (dot_products - dot_products[0]).T
        blend_derivative, blend_distance = np.einsum("ij,j->i", vectors, offset, dtype=np.float64)
        return derivatives - blend_derivative, np.maximum(squared_distances - 2 * cross_terms + blend_distance, 0)

    def _compute_dot_products(self, vectors: Array) -> Array:
        """Return the dot products with `vectors` `(count, elements)`, as `(candidates, count)`."""
        if self.batches.is_zero_copy:  # JAX would copy each batch on every pass, which takes longer than the products.
            return self.batches.map_and_concatenate(lambda _, batch: np.vecdot(batch.reshape(1, 1, -1), vectors))
        device_vectors = jax.device_put(vectors)
        return self.batches.map_and_concatenate(lambda _, batch: _compute_batch_dot_products(batch, device_vectors))


def _compute_squared_distance(candidate: Any, first_candidate: Any, element_weights: Any) -> Any:
    return (element_weights * (candidate.ravel() - first_candidate) ** 2).sum()


@jax.jit
def _compute_batch_dot_products(batch: jax.Array, vectors: jax.Array) -> jax.Array:
    flat = batch.reshape(len(batch), -1)
    return jnp.stack([jnp.matmul(flat, vector, precision="highest") for vector in vectors], axis=1)
