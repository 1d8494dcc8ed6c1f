"""The result of a search."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from ensembler.data.pool import Array

K = TypeVar("K")

WEIGHT_SUM_TOLERANCE = 1e-6
"""A strategy may compute its weights in float32."""
WEIGHT_SORT_DECIMALS = 12
"""Weights that are equal to this many decimals keep their order."""


@dataclass(frozen=True)
class TiedCandidate:
    """A candidate that tied for the best score in a step, and its correlation with the members."""

    name: str
    score: float
    correlation: float


@dataclass(frozen=True)
class SelectionStep:
    """One step of a search: adding `name` with `weight` gave the in-sample `score`."""

    name: str
    weight: float
    score: float
    seconds: float
    ties: tuple[TiedCandidate, ...] = ()


@dataclass(frozen=True)
class Ensemble:
    """A weighted tree of candidates, as `Strategy.search` returns it.

    Attributes:
        parts: `(part, weight)` pairs, where a part is a candidate name or another ensemble. For predictions, the
            weights may have any sign and sum.
        stop_reason: Why the search ended: a lowercase clause that is printed after "Stop reason: ".
        steps: The selection steps, if a single greedy search produced the ensemble.
        is_concatenation: Whether the parts are embeddings that are concatenated as the input of one head.
        intercept: What is added to the weighted sum: one value, or one for each column of the predictions.

    Examples:
        >>> Ensemble((("a", 0.75), ("b", 0.25)), "the weights are fixed").weights
        {'a': 0.75, 'b': 0.25}
    """

    parts: tuple[tuple[str | Ensemble, float], ...]
    stop_reason: str
    steps: tuple[SelectionStep, ...] = ()
    is_concatenation: bool = False
    intercept: float | Sequence[float] | Array = 0.0

    @classmethod
    def from_terms(cls, terms: Mapping[tuple[str, ...], float], stop_reason: str) -> Ensemble:
        """Build an ensemble from a mapping like `Ensemble.terms`, normalizing its weights."""

        def make_part(names: tuple[str, ...]) -> str | Ensemble:
            if len(names) == 1:
                return names[0]
            return cls(tuple((name, 1 / len(names)) for name in names), "", is_concatenation=True)

        total = sum(terms.values())
        return cls(tuple((make_part(names), weight / total) for names, weight in terms.items()), stop_reason)

    @classmethod
    def from_average(cls, ensembles: Sequence[Ensemble], stop_reason: str) -> Ensemble:
        """Build the uniform average of `ensembles`."""
        return cls(tuple((ensemble, 1 / len(ensembles)) for ensemble in ensembles), stop_reason)

    @cached_property
    def terms(self) -> dict[tuple[str, ...], float]:
        """The flattened weight of each model, keyed by one candidate name or by several concatenated ones."""
        if self.is_concatenation:
            return {tuple(str(name) for name, _ in self.parts): 1.0}
        return self._sum_weights(
            (names, part_weight * weight)
            for part, part_weight in self.parts
            for names, weight in ({(part,): 1.0} if isinstance(part, str) else part.terms).items()
        )

    @cached_property
    def weights(self) -> dict[str, float]:
        """The flattened weight of each candidate. Concatenated candidates split their term's weight equally."""
        return self._sum_weights((name, weight / len(names)) for names, weight in self.terms.items() for name in names)

    @cached_property
    def total_intercept(self) -> Array:
        """The intercept plus the weighted intercepts of nested ensembles, `(1,)` or `(columns,)`."""
        nested = (weight * part.total_intercept for part, weight in self.parts if isinstance(part, Ensemble))
        return sum(nested, np.array(self.intercept, np.float64, ndmin=1))

    def _sum_weights(self, weighted_keys: Iterable[tuple[K, float]]) -> dict[K, float]:
        """Sum by key: in selection order if there are `steps`, else by descending magnitude."""
        totals: dict[K, float] = {}
        for key, weight in weighted_keys:
            totals[key] = totals.get(key, 0.0) + weight
        return (
            totals
            if self.steps
            else dict(sorted(totals.items(), key=lambda item: -round(abs(item[1]), WEIGHT_SORT_DECIMALS)))
        )

    def truncate_weights(self, member_count: int) -> dict[str, float]:
        """Return the renormalized weights of the first `member_count` members."""
        if member_count >= len(self.weights):
            return self.weights
        members = list(self.weights.items())[:member_count]
        if not (total := sum(weight for _, weight in members)) > 0:  # Negative weights can cancel the others.
            return {name: 1 / member_count for name, _ in members}
        return {name: weight / total for name, weight in members}
