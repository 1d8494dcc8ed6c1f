"""Predictions in other units than the labels."""

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import format_option
from ensembler.data.pool import Array, Labels, is_regression_task
from ensembler.io.tabular.label_encoding import estimate_central_range

_PERCENTAGE_THRESHOLD = 10
"""A range that reaches above this is on another scale than one within [0, 1]."""
_MIN_SCALE_RATIO = 5
"""Disjoint ranges are on different scales if their magnitudes differ by more than this factor."""
_ERROR_SAMPLE_SIZE = 1024
_MAX_EXPM1_ERROR_RATIO = 0.85
_MAX_LOG_ERROR_RATIO = 0.5
_MAX_LOG_BIAS = 0.2
"""Relative to the mean logarithm. A model that merely predicts too little is rarely centered on it."""


def has_scale_mismatch(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether two ranges differ as a change of units would make them, and not as a weak model would."""
    small, large = sorted((first, second), key=lambda bounds: max(map(abs, bounds)))
    if small[0] >= 0 and small[1] <= 1 and large[1] > _PERCENTAGE_THRESHOLD:
        return True
    is_disjoint = small[1] < large[0] or large[1] < small[0]
    return is_disjoint and _MIN_SCALE_RATIO * max(map(abs, small)) < max(map(abs, large))


def format_range(values: Array) -> str:
    return f"{values.min():.4g} to {values.max():.4g}"


def compute_expm1_error_ratio(values: Array, y: Array) -> float:
    """Return the mean absolute error of `expm1(values)`, divided by that of `values`."""
    stride = len(y) // _ERROR_SAMPLE_SIZE | 1
    values, y = values[::stride].astype(np.float64), y[::stride]
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        return float(abs(np.expm1(values) - y).mean() / abs(values - y).mean())


def is_log1p_scale(values: Array, labels: Labels) -> bool:
    """Whether `values` are far nearer to `log1p` of the labels than to the labels, and `expm1` lowers their error."""
    if not is_regression_task(labels.task) or not compute_expm1_error_ratio(values, labels.y) < _MAX_EXPM1_ERROR_RATIO:
        return False
    if labels.y.min() < 0:
        return False
    logarithms = np.log1p(labels.y)
    is_unbiased = abs(values.mean() - logarithms.mean()) < _MAX_LOG_BIAS * logarithms.mean()
    return bool(is_unbiased and abs(values - logarithms).mean() < _MAX_LOG_ERROR_RATIO * abs(values - labels.y).mean())


def describe_log1p_scale(values: Array, labels: Labels) -> str:
    return (
        f"has predictions from {format_range(values)}, which fit log(1 + label) far better than the labels, from "
        f"{format_range(labels.y)}. Convert them with {format_option('log1p')}."
    )


def check_scale(values: Array, labels: Labels, layout: Layout) -> str | None:
    if not layout.spread or not has_scale_mismatch(estimate_central_range(values), layout.spread):
        return None
    if is_log1p_scale(values, labels):
        return describe_log1p_scale(values, labels)
    return (
        f"has predictions from {format_range(values)}, but the labels run from {format_range(labels.y)}. Put "
        f"them on one scale with {format_option('pred-scale')}, or choose other labels with "
        f"{format_option('target')}."
    )
