"""The candidates in an array, or in the unnamed columns of a table."""

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import ROW_SUM_TOLERANCE, Array

_SAMPLE_ROW_COUNT = 200


def _has_unit_sums(array: Array) -> bool:
    """Whether the last axis holds class probabilities. Rows of zeros or NaN were not predicted."""
    sums = array.sum(axis=-1)
    sums = sums[np.isfinite(sums) & (sums != 0)]
    return bool(sums.size and abs(sums - 1).max() < ROW_SUM_TOLERANCE)


def count_columns_per_model(matrix: Array, layout: Layout) -> int:
    """Return the width of each model's block in `(rows, models * columns)`, or the whole width if it has no blocks."""
    width, block_width = matrix.shape[1], len(layout.classes) or 1
    if layout.task in ("binary", "multiclass"):
        sample = matrix[:: len(matrix) // _SAMPLE_ROW_COUNT + 1]
        if width % block_width == 0 and _has_unit_sums(sample.reshape(len(sample), -1, block_width)):
            return block_width
        return 1 if layout.task == "binary" else width
    return width if width % block_width else block_width


def split_array(array: Array, layout: Layout) -> list[Array]:
    """Return the candidates in a numeric array. There are several only with `layout.wide`."""
    if layout.wide and array.ndim == 2:
        return np.split(array, array.shape[1] // count_columns_per_model(array, layout), axis=1)
    is_per_label = layout.task == "multilabel" and array.ndim == 3 and array.shape[::2] == (len(layout.classes), 2)
    if is_per_label and _has_unit_sums(array):  # As scikit-learn's multi-output `predict_proba` gives it.
        return [np.ascontiguousarray(array[:, :, 1].T)]
    return list(array) if layout.wide and array.ndim == 3 and not layout.is_single_output else [array]
