"""Linear centered kernel alignment (CKA): a similarity of embeddings that is invariant to width and rotation."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.pool import Array

if TYPE_CHECKING:
    from ensembler.probing.probe import Probe

MAX_GRAM_ROWS = 1000


class LinearCka:
    """`|X'Y|**2 / (|X'X| |Y'Y|)`. Each squared norm is a sum over pairs of embeddings, and each pair is cached."""

    def __init__(self, probe: "Probe", sampled: bool) -> None:
        self.probe, self.row_indices = probe, np.flatnonzero(probe.sample_weight)
        if sampled and len(self.row_indices) > MAX_GRAM_ROWS:
            self.row_indices = np.sort(
                np.random.default_rng(probe.seed).choice(self.row_indices, MAX_GRAM_ROWS, replace=False)
            )
        self.sqrt_weights = np.sqrt(
            probe.sample_weight[self.row_indices, None] / probe.sample_weight[self.row_indices].sum(), dtype=np.float32
        )
        self.get_pair_norm = cache(self._compute_pair_norm)
        self.get_gram = lru_cache(32)(self._compute_gram)

    def __call__(self, members: Sequence[str], candidate: str) -> float:
        normalizer = np.sqrt(self._sum_pair_norms(members, members) * self._sum_pair_norms([candidate], [candidate]))
        return self._sum_pair_norms(members, [candidate]) / normalizer if normalizer else 1.0

    def _sum_pair_norms(self, left: Sequence[str], right: Sequence[str]) -> float:
        return sum(self.get_pair_norm(*sorted((first, second))) for first in left for second in right)

    def _compute_pair_norm(self, first: str, second: str) -> float:
        if len(self.row_indices) <= MAX_GRAM_ROWS:  # The same sum, with one matrix product per embedding, not per pair.
            return float((self.get_gram(first) * self.get_gram(second)).sum(dtype=np.float64))
        return float(
            np.square(self._get_weighted_features(first).T @ self._get_weighted_features(second)).sum(dtype=np.float64)
        )

    def _compute_gram(self, name: str) -> Array:
        x = self._get_weighted_features(name)
        return x @ x.T

    def _get_weighted_features(self, name: str) -> Array:
        return self.probe.concatenate_standardized([name], self.row_indices) * self.sqrt_weights
