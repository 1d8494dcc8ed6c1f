"""Features that are the labels themselves: recoded, rescaled, transformed or one-hot."""

import numpy as np

from ensembler.data.pool import Array, Labels

MIN_LEAK_CHECK_ROWS = 20
"""With fewer rows than this, plus two for each class, a feature may follow the labels by chance."""
LEAK_SAMPLE_ROWS = 64
"""Only the columns that copy the labels in a sample of this many rows are read in full."""


def find_label_copies(values: Array, labels: Labels) -> list[int]:
    """The columns of `values` `(rows, width)`, in the labels' order, from which a label can be read without error."""
    if len(labels) < MIN_LEAK_CHECK_ROWS + 2 * len(labels.classes):
        return []
    copies: set[int] = set()
    for target in labels.y.reshape(len(labels), -1).T:
        is_continuous = labels.y.dtype.kind == "f" and len(np.unique(target)) > 2
        columns = np.arange(values.shape[1])
        for rows in (slice(None, None, len(target) // LEAK_SAMPLE_ROWS or 1), slice(None)):
            is_copy = _is_monotonic if is_continuous else _is_constant_per_class
            columns = columns[is_copy(values[rows][:, columns], target[rows])] if len(columns) else columns
        columns = columns[np.ptp(values[:, columns], axis=0) > 0]
        if len(columns) and (is_continuous or _can_identify_classes(values[:, columns], target)):
            copies.update(columns.tolist())
    return sorted(copies)


def _is_constant_per_class(values: Array, target: Array) -> Array:
    _, first_rows, codes = np.unique(target, return_index=True, return_inverse=True)
    return np.asarray((values == values[first_rows][codes]).all(axis=0))


def _can_identify_classes(values: Array, target: Array) -> bool:
    """Whether class-constant `values` distinguish all classes. A real feature may distinguish some."""
    first_rows = np.unique(target, return_index=True)[1]
    return len(np.unique(values[first_rows], axis=0)) == len(first_rows)


def _is_monotonic(values: Array, target: Array) -> Array:
    """For each column, whether it is a monotonic function of `target` that keeps most of its values apart."""
    order = np.argsort(target, kind="stable")
    steps, is_tied = np.diff(values[order], axis=0), np.diff(target[order]) == 0
    is_function = (steps[is_tied] == 0).all(axis=0)
    is_monotonic = (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)
    return np.asarray(is_function & is_monotonic & (2 * np.count_nonzero(steps, axis=0) >= np.count_nonzero(~is_tied)))
