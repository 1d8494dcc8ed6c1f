"""Predictions that are a function of the labels: a copy, whether scaled, smoothed or transformed."""

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array, Labels
from ensembler.io.validation.statistics import MIN_ROW_COUNT

_SCREENING_ROW_COUNT = 16
_AFFINE_TOLERANCE = 1e-5
"""The largest residual of a scaled copy, in standard deviations, beyond the rounding of float32."""
_MIN_MONOTONIC_ROW_COUNT = 200
"""With fewer rows, an accurate model may put them all in the right order."""
_MIN_MONOTONIC_VALUE_COUNT = 20


def _is_class_function(values: Array, y: Array) -> bool:
    """Whether all rows of a class hold the same prediction, and no two classes do.

    A perfect classifier without leakage passes, since its confidence differs between rows.
    """
    first_rows: dict[int, int] = {}
    for row, label in enumerate(y[:_SCREENING_ROW_COUNT].tolist()):
        if (first_row := first_rows.setdefault(label, row)) != row and values[row].tolist() != values[
            first_row
        ].tolist():
            return False
    _, class_rows, codes = np.unique(y, return_index=True, return_inverse=True)
    if len(y) < 2 * len(class_rows):  # Classes with one row are no evidence, so only a one-hot copy counts.
        return values.ndim == 2 and bool((values[np.arange(len(y)), y] == 1).all())
    class_values = values[class_rows]
    return np.array_equal(values, class_values[codes]) and len(np.unique(class_values, axis=0)) == len(class_rows) > 1


def _is_monotonic(values: Array, y: Array) -> bool:
    steps = np.diff(values[np.lexsort((values, y))])
    return bool(steps.min() >= 0 or np.diff(values[np.lexsort((-values, y))]).max() <= 0)


def _is_value_function(values: Array, y: Array) -> bool:
    """Whether the values are an affine copy of the labels or, given many rows, any monotonic function of them."""
    if not _is_monotonic(values[:_SCREENING_ROW_COUNT], y[:_SCREENING_ROW_COUNT]):
        return False
    values = values.astype(np.float64)
    if np.ptp(values) == 0 or np.ptp(y) == 0:
        return False
    centered = y - y.mean()
    residuals = values - values.mean() - centered * (centered @ values) / (centered @ centered)
    rounding = min(np.finfo(np.float32).eps * abs(values).max(), 10 * _AFFINE_TOLERANCE * values.std())
    if abs(residuals).max() <= _AFFINE_TOLERANCE * values.std() + rounding:
        return True
    if len(y) < _MIN_MONOTONIC_ROW_COUNT or not _is_monotonic(values, y):
        return False
    label_count, value_count = len(np.unique(y)), len(np.unique(values))
    return min(label_count, _MIN_MONOTONIC_VALUE_COUNT) <= value_count <= label_count


def _is_label_copy(values: Array, labels: Labels) -> bool:
    if labels.probabilities is not None and np.allclose(values, labels.probabilities, atol=_AFFINE_TOLERANCE):
        return True
    if labels.task in ("binary", "multiclass"):
        return _is_class_function(values, labels.y)
    if labels.task == "regression":
        return _is_value_function(values, labels.y)
    columns = zip(values.T, labels.y.T, strict=True)
    if labels.task == "multitarget":
        return any(_is_value_function(*column) for column in columns)
    # A tree may well predict one label perfectly, so all must be copies.
    return all(_is_class_function(column, y) for column, y in columns if np.ptp(y)) and bool(np.ptp(labels.y, 0).any())


def check_label_copy(values: Array, labels: Labels, _: Layout) -> str | None:
    if len(labels) >= MIN_ROW_COUNT and _is_label_copy(values, labels):
        return "holds the labels themselves, or a function of them, which is a leak and not a prediction."
    return None
