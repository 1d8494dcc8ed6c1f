"""Label-free projections of embeddings onto their leading principal components, shared by all outer folds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.probing.device_embeddings import DeviceEmbeddings
from ensembler.runtime.progress import raise_if_cancelled
from ensembler.runtime.threads import map_in_threads

MAX_GRAM_ROWS = 3000
"""A linear head uses a Gram matrix up to this many rows. Above it, wide embeddings are projected."""
MIN_RANK, MAX_RANK = 64, 256
COMPONENTS_PER_OUTPUT = 2
MAX_SAMPLED_ROWS = 2048
POWER_ITERATIONS = 2


@dataclass(frozen=True)
class Projection:
    """`features = ((x - mean) * scale) @ basis`, where `basis` has orthonormal columns, largest variance first."""

    mean: Array
    scale: Array
    basis: Array
    features: Array


def choose_selection_rank(labels: Labels) -> int:
    """Return the number of components of each embedding that a search uses."""
    return min(max(MIN_RANK, COMPONENTS_PER_OUTPUT * len(labels.classes)), MAX_RANK)


def project_pool(embeddings: DeviceEmbeddings, sample_weight: Array, rank: int, seed: int) -> Mapping[str, Projection]:
    """Project every embedding, by a randomized SVD of a sample of the rows that have weight."""
    names, rng = embeddings.pool.names, np.random.default_rng(seed)
    rows = np.sort(rng.permutation(np.flatnonzero(sample_weight))[:MAX_SAMPLED_ROWS])
    kernel = embeddings.bind_kernel(_project_onto_components)

    def project_embedding(name: str) -> Projection:
        raise_if_cancelled()
        mean, scale = embeddings.compute_mean_and_scale(name, sample_weight)
        start = np.random.default_rng(seed).standard_normal((len(mean), min(rank, len(mean))), np.float32)
        return Projection(
            mean, scale, *map(np.asarray, kernel(embeddings.get_device_array(name), mean, scale, rows, start))
        )

    return dict(zip(names, map_in_threads(project_embedding, names), strict=True))


def _project_onto_components(x: Any, mean: Any, scale: Any, rows: Any, basis: Any) -> tuple[Any, Any]:
    xp, sample = x.__array_namespace__(), (x[rows] - mean[None]) * scale[None]
    for _ in range(POWER_ITERATIONS):
        basis = xp.linalg.qr(sample.T @ (sample @ basis))[0]
    sample = sample @ basis
    basis = basis @ xp.flip(xp.linalg.eigh(sample.T @ sample)[1], axis=1)
    weights = basis * scale[:, None]
    return basis, x @ weights - mean[None] @ weights
