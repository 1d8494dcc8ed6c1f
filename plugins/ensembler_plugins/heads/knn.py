"""A k-nearest-neighbors head."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from pydantic import Field

from ensembler import Labels
from ensembler.extend import (
    Array,
    HeadParameters,
    Task,
    TrainingTargets,
    is_cpu_device,
    should_use_numpy,
    to_pool_shape,
)
from ensembler_plugins.heads.distance_head import DistanceHead

QUERY_BATCH_SIZE = 256
PRIOR_WEIGHT = 0.1
"""The weight of the mean label in every prediction, in neighbors. It keeps probabilities above 0."""


class Neighbours(DistanceHead):
    """k-nearest neighbors: the weighted mean label of the `k` nearest training rows. It stores all of them."""

    name = "knn"

    k: int = Field(15, ge=1)

    def fit_scaled(self, column_scales: Array, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        targets = TrainingTargets.from_labels(labels, w)
        values, sample_weight = targets.values * targets.std + targets.mean, w / w.mean()
        prior = PRIOR_WEIGHT * np.r_[np.average(values, axis=0, weights=sample_weight), 1]
        votes = np.c_[values * sample_weight[:, None], sample_weight]
        points = x * (column_scales / column_scales.max()) ** 2
        return {"rows": points.T, "halves": -(points * x).sum(axis=1) / 2, "votes": votes, "prior": prior}

    def predict(self, parameters: HeadParameters, x: Array, task: Task) -> Array:
        points, bias = parameters["rows"], parameters["halves"]
        neighbors = _find_nearest_neighbors(x.astype(np.float32), points, bias, min(self.k, points.shape[1]))
        totals = parameters["votes"][neighbors].sum(axis=1) + parameters["prior"]
        return to_pool_shape(totals[:, :-1] / totals[:, -1:], task)

    def as_keras(self, parameters: HeadParameters, x: Any, task: Task) -> Any:
        from ensembler.extend import apply_dense_layer, keras

        similarity = apply_dense_layer(x, parameters["rows"], parameters["halves"])
        neighbors = keras.ops.top_k(similarity, min(self.k, similarity.shape[1]))[1]
        vote_table = keras.layers.Embedding(*parameters["votes"].shape, embeddings_initializer="zeros")
        totals = keras.ops.sum(vote_table(neighbors), axis=1) + parameters["prior"]
        vote_table.set_weights([parameters["votes"]])
        values, weight = keras.ops.split(totals, [totals.shape[1] - 1], axis=1)
        return values / weight


def _find_nearest_neighbors(x: Array, points: Array, bias: Array, k: int) -> Array:
    """The nearest points maximize `x . point + bias`, where `bias` is `-|point|**2 / 2`."""
    if not (should_use_numpy([points]) or is_cpu_device()):
        return np.asarray(_compile_neighbor_search()(x, points, bias, k))
    products = (x[start : start + QUERY_BATCH_SIZE] @ points for start in range(0, len(x), QUERY_BATCH_SIZE))
    return np.concatenate([_find_top_k_indices(np.add(product, bias, out=product), k) for product in products])


def _find_top_k_indices(values: Array, k: int) -> Array:
    """Split the columns into strided groups. A row's top `k` values lie in the `k` groups with the largest maxima."""
    row_count, column_count = values.shape
    group_size = max(1, int((column_count / k) ** 0.5))
    stride = column_count // group_size
    group_maxima = values[:, : group_size * stride].reshape(row_count, group_size, stride).max(axis=1)
    top_groups = np.argpartition(group_maxima, -k, axis=1)[:, -k:]
    remainder = np.tile(np.arange(group_size * stride, column_count), (row_count, 1))
    columns = np.c_[(top_groups[..., None] + stride * np.arange(group_size)).reshape(row_count, -1), remainder]
    return np.take_along_axis(columns, np.argpartition(np.take_along_axis(values, columns, 1), -k, axis=1)[:, -k:], 1)


@cache
def _compile_neighbor_search() -> Callable[..., Any]:
    import jax

    def find_neighbors(x: jax.Array, points: jax.Array, bias: jax.Array, k: int) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jax.lax.map(lambda row: jax.lax.top_k(row @ points + bias, k)[1], x, batch_size=QUERY_BATCH_SIZE)

    return jax.jit(find_neighbors, static_argnames="k")
