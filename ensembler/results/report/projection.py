"""A 2D projection of the concatenated embeddings, and each row's nearest neighbor."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.pool import Array

if TYPE_CHECKING:
    from ensembler.probing.probe import Probe

MAX_PROJECTED_ROWS = 1000
_UMAP_NEIGHBORS = 15


@dataclass(frozen=True)
class EmbeddingProjection:
    """A sample of `rows`. `nearest_neighbors` holds indices into that sample."""

    method: str
    rows: Array
    coordinates: Array
    nearest_neighbors: Array


def project_embeddings(probe: "Probe", names: Sequence[str], umap: bool) -> EmbeddingProjection | None:
    """Uses only the Gram matrix, so the concatenation is never materialized."""
    rows, rng = np.flatnonzero(probe.sample_weight), np.random.default_rng(0)
    rows = np.sort(rng.choice(rows, min(len(rows), MAX_PROJECTED_ROWS), replace=False))
    groups = rows if probe.labels.groups is None else probe.labels.groups[rows]
    if len(np.unique(groups)) < 2:
        return None
    gram = np.zeros((len(rows), len(rows)), np.float32)
    for name in names:
        x = probe.concatenate_standardized([name], rows)
        x -= x.mean(axis=0)
        gram += x @ x.T
    squared_distances = np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0)
    nearest = np.where(groups[:, None] == groups, np.inf, squared_distances).argmin(axis=1)
    if umap and len(rows) > _UMAP_NEIGHBORS and find_spec("umap"):
        return EmbeddingProjection("UMAP", rows, _run_umap(np.sqrt(squared_distances)), nearest)
    basis = rng.normal(size=(len(rows), 8)).astype(np.float32)
    for _ in range(12):  # Subspace iteration, since a full decomposition would take as long as the whole report.
        basis = np.linalg.qr(gram @ basis)[0]
    values, vectors = np.linalg.eigh(basis.T @ gram @ basis)
    return EmbeddingProjection("PCA", rows, (basis @ vectors * np.sqrt(np.abs(values)))[:, :-3:-1], nearest)


def _run_umap(distances: Array) -> Array:
    with warnings.catch_warnings(action="ignore"):  # UMAP warns about the seed, precomputed distances and TensorFlow.
        from umap import UMAP

        return UMAP(_UMAP_NEIGHBORS, metric="precomputed", random_state=0).fit_transform(distances)
