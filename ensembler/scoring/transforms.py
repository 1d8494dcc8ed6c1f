"""Transforms for blending in logit, log or rank space, and the weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from ensembler.data.pool import Array, Task
from ensembler.runtime.threads import map_row_chunks

BlendSpace: TypeAlias = Literal["plain", "logit", "log", "rank"]
QuantileKnots: TypeAlias = tuple[tuple[tuple[float, ...], tuple[float, ...]], ...]
"""For each column: increasing values, and the fraction of the out-of-fold rows below each."""

QUANTILE_KNOT_COUNT = 1025
PROBABILITY_FLOOR = 1e-7
"""Probabilities are clipped to this distance from 0 and 1, so that their logits are finite."""
MAX_EXPONENT = 700
"""`exp` of this is still finite in float64."""
MAX_CACHED_VALUES = 2**24


def to_logits(probabilities: Array, task: Task, floor: float = PROBABILITY_FLOOR) -> Array:
    """Return the log-probabilities (multiclass) or log-odds of `probabilities` in float64, clipped at `floor`."""
    probabilities = np.clip(probabilities, floor, 1 - floor, dtype=np.float64)
    return np.log(probabilities) if task == "multiclass" else np.log(probabilities / (1 - probabilities))


def from_logits(logits: Any, task: Task) -> Any:
    """Apply softmax (multiclass) or sigmoid, in NumPy or JAX."""
    xp = logits.__array_namespace__()
    if task != "multiclass":
        return 1 / (1 + xp.exp(xp.minimum(-logits, MAX_EXPONENT)))
    exponentials = xp.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def from_log_space(values: Any, _task: Task) -> Any:
    return values.__array_namespace__().expm1(values)


INVERSE_TRANSFORMS: dict[BlendSpace, Callable[[Any, Task], Any]] = {"logit": from_logits, "log": from_log_space}


def to_blend_space(y_pred: Array, space: BlendSpace, task: Task) -> Array:
    """Transform to logit or log space. Labels are at least 0 in log space, so a negative prediction counts as 0."""
    if space == "log":
        return np.log1p(np.maximum(y_pred, 0), dtype=np.float64)
    return to_logits(y_pred, task) if space == "logit" else y_pred


def from_blend_space(values: Array, space: BlendSpace, task: Task) -> Array:
    return INVERSE_TRANSFORMS[space](values, task) if space in INVERSE_TRANSFORMS else values


def clip_probabilities(values: Any, task: Task) -> Any:
    """Map a blend with signed weights to probabilities, in NumPy or JAX: clip it, and normalize multiclass rows."""
    clipped = values.__array_namespace__().clip(values, PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
    return clipped / clipped.sum(axis=-1, keepdims=True) if task == "multiclass" else clipped


def fit_quantile_transform(values: Array) -> QuantileKnots:
    """Return a candidate's quantiles. Ranks are interpolated from them, so each row is transformed independently."""
    columns = []
    for column in np.sort(values.reshape(len(values), -1).T):
        quantiles = np.unique(column[np.linspace(0, len(column) - 1, QUANTILE_KNOT_COUNT).round().astype(int)])
        ranks = (np.searchsorted(column, quantiles, "left") + np.searchsorted(column, quantiles, "right")) / 2
        columns.append((tuple(quantiles.tolist()), tuple((ranks / len(column)).tolist())))
    return tuple(columns)


def to_ranks(values: Array, knots: QuantileKnots) -> Array:
    columns = zip(values.reshape(len(values), -1).T, knots, strict=True)
    return np.stack([np.interp(column, *column_knots) for column, column_knots in columns], axis=1).reshape(
        values.shape
    )


class LazyTransformedArrays(Sequence[Array]):
    """Candidates that are transformed on access, so that the pool is not stored twice."""

    def __init__(self, values: Sequence[Array], convert: Callable[[Array], Array]) -> None:
        self.length = len(values)
        self.get_array = lru_cache(max(1, MAX_CACHED_VALUES // values[0].size))(lambda index: convert(values[index]))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.get_array(index)


def compute_weighted_sum(terms: Sequence[tuple[Array, float]]) -> Array:
    """Sum `(array, weight)` terms in float64, in order and without fused multiply-add, for reproducibility."""

    def sum_chunk(first: Array, *others: Array) -> Array:
        total = np.multiply(first, terms[0][1], dtype=np.float64)
        for values, (_, weight) in zip(others, terms[1:], strict=True):
            total += np.multiply(values, weight, dtype=np.float64)
        return total

    return map_row_chunks(sum_chunk, *(np.asarray(values) for values, _ in terms))
