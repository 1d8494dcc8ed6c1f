"""The correlation of predictions with the labels, which is invariant to a temperature or a threshold."""

from collections.abc import Iterable

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.relations import take_rows
from ensembler.search.problem import Problem

MIN_PROBABILITY = 1e-6


def compute_label_correlations(problem: Problem, indices: Iterable[int], rows: Array) -> Array:
    """Return the weighted correlation on `rows` of each indexed candidate's logits or values with the labels."""
    task, weights = problem.labels.task, (problem.w[rows] / problem.w[rows].sum()).astype(np.float32)
    y = problem.labels.y[rows]
    targets = y[:, None] == np.arange(len(problem.labels.classes)) if task == "multiclass" else y

    def standardize_columns(values: Array) -> Array:
        """Center each column, and scale all columns by one factor to unit total variance."""
        values = values - np.einsum("ji,i->j", values, weights)[:, None]
        return values / (np.sqrt(np.einsum("ji,ji,i->", values, values, weights)) or 1)

    def to_columns(values: Array) -> Array:
        return np.ascontiguousarray(
            values.reshape(len(rows), -1).T, np.float32 if problem.is_classification else np.float64
        )

    weighted_targets = standardize_columns(to_columns(targets)) * weights

    def compute_correlation(index: int) -> float:
        values = to_columns(take_rows(problem.pool.values[index], rows))
        if problem.is_classification:
            values = np.clip(values, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
            values = np.log(values if task == "multiclass" else values / (1 - values))
            values -= values.mean(axis=0) if task == "multiclass" else 0
        return float(np.einsum("ji,ji->", standardize_columns(values), weighted_targets))

    return np.array([compute_correlation(index) for index in indices])
