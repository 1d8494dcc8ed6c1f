"""Whether a column without a telling name holds predictions rather than a feature."""

import numpy as np

from ensembler.data.pool import Array, Labels, is_regression_task
from ensembler.io.validation.statistics import (
    CONFIRMATION_ROW_COUNT,
    compute_correlation,
    encode_labels,
    sample_rows,
    take_columns,
)

_MAX_ERROR_RATIO = 1.5
"""A weak forecast has at most this many times the absolute error of a constant. That of a random label is about 1.4."""
_MIN_STRICT_CORRELATION = 0.5


def is_plausible_prediction(values: Array, labels: Labels, is_strict: bool) -> bool:
    """Whether `values` rise with the labels and are on their scale. With `is_strict`, they must beat a constant."""
    rows = sample_rows(np.arange(len(labels)), CONFIRMATION_ROW_COUNT)
    predictions, targets = take_columns(values, rows), encode_labels(labels, rows)
    if compute_correlation(predictions, targets) <= (_MIN_STRICT_CORRELATION if is_strict else 0):
        return False
    if not is_regression_task(labels.task):
        return True
    constant_error = abs(targets - targets.mean(axis=1, keepdims=True)).mean()
    return bool(abs(predictions - targets).mean() < (1 if is_strict else _MAX_ERROR_RATIO) * constant_error)
