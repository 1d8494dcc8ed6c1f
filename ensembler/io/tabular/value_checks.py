"""Validation of prediction values and conversion to the pool's shape. Runs on every candidate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import format_option
from ensembler.data.pool import ROW_SUM_TOLERANCE, Array
from ensembler.errors import InputError
from ensembler.io.dataset import ValidationIssue
from ensembler.utils.messages import format_list

_ROUNDING_TOLERANCE = 1e-3
_SUM_TOLERANCE_PER_CLASS = 0.002
_MAX_SUM_TOLERANCE = 0.1
"""A row's probabilities may miss 1 by the base tolerance plus each class's rounding error, up to this limit."""
_MIN_EVIDENCE_ROWS = 20
"""With fewer rows, logits may all lie in [0, 1], and two columns may correlate, by chance."""
_PERCENTAGE_THRESHOLD = 20
"""Non-negative values whose maximum lies between this and 100 may be percentages."""
_UINT_BY_ITEMSIZE = {4: np.uint32, 8: np.uint64}


@dataclass(frozen=True)
class ValidatedValues:
    values: Array
    issues: tuple[ValidationIssue, ...] = ()
    is_from_logits: bool = False
    has_two_columns: bool = False
    is_unpredicted: Array | None = None
    """If there are any, a mask of the rows that hold only NaN, or only zeros for probabilities of all classes."""


def _normalize_shape(values: Array, origin: str, layout: Layout) -> Array:
    if values.dtype not in (np.float32, np.float64):
        fits_float32 = values.dtype.itemsize <= (4 if values.dtype.kind == "f" else 2)
        values = values.astype(np.float32 if fits_float32 else np.float64)
    if values.shape[1:2] == (1,):
        values = values[:, 0]
    has_class_columns = values.shape[1:] == (len(layout.classes),)
    if has_class_columns or (layout.is_single_output and values.ndim == 1):
        return values
    noun = "class" if layout.task in ("binary", "multiclass") else "target"
    expected = {
        "binary": "one or two columns",
        "regression": "one column",
    }.get(layout.task, f"{len(layout.classes):,} columns, one for each {noun} ({format_list(layout.order)})")
    is_multiple = values.ndim == 2 and values.shape[1] % max(1, len(layout.classes)) == 0
    may_be_wide = values.ndim == (2 if layout.is_single_output else 3) or is_multiple
    hint = f" If a file holds several candidates, set {format_option('wide')}." if may_be_wide else ""
    raise InputError(f"{origin} has the shape {values.shape}, but this {layout.task} task needs {expected}.{hint}")


def _compute_bounds(values: Array, expected_max: float) -> tuple[float, float]:
    """Lower and upper bounds, which are exact unless all values lie in `[0, expected_max]`.

    Non-negative floats sort like their bit patterns, and NaN and negatives sort above them, so the common case
    takes one pass.
    """
    uint_type = _UINT_BY_ITEMSIZE[values.itemsize]
    if values.flat[0] >= 0 and values.view(uint_type).max() <= np.array(expected_max, values.dtype).view(uint_type):
        return 0.0, expected_max
    return float(values.min()), float(values.max())


@cache
def _get_ones(column_count: int, dtype: np.dtype[np.floating]) -> Array:
    return np.ones(column_count, dtype)


def _sum_rows(values: Array) -> Array:
    return values @ _get_ones(values.shape[1], values.dtype)


def compute_sum_tolerance(class_count: int) -> float:
    return min(_MAX_SUM_TOLERANCE, ROW_SUM_TOLERANCE + _SUM_TOLERANCE_PER_CLASS * class_count)


def _from_logits(values: Array, layout: Layout) -> Array:
    if values.ndim == 1 or layout.task == "multilabel":
        return np.exp(-np.logaddexp(0, -values.astype(np.float64)))
    # In float32, a confident pair of logits would round to exactly 1 and lose its rank.
    logits = values.astype(np.float64) if layout.task == "binary" else values
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def _make_range_issue(origin: str, low: float, high: float) -> ValidationIssue:
    if low >= 0 and _PERCENTAGE_THRESHOLD < high <= 100:
        hint = f"If they are percentages, set {format_option('pred-scale')} to 0.01; if logits, convert them with"
    else:
        hint = "If they are logits, convert them with"
    message = f"{origin} has values from {low:.4g} to {high:.4g}, which are not probabilities."
    return ValidationIssue(f"{message} {hint} {format_option('logits')}.", tolerated_by=("scores",))


def validate_values(
    values: Array,
    origin: str,
    layout: Layout,
    describe_rows: Callable[[Array], str],
    *,
    logits: bool,
    force: bool = False,
) -> ValidatedValues:
    """Check shape, range and row sums. Valid floats are not copied.

    `logits` converts values outside [0, 1] to probabilities. `force` also converts a short input inside that range.
    """
    values = _normalize_shape(values, origin, layout)
    if layout.scale != 1:
        with np.errstate(over="ignore"):
            values = values * layout.scale
    low, high = _compute_bounds(values, 1.0 if layout.is_classification else float(np.finfo(np.float32).max))
    if not (math.isfinite(low) and math.isfinite(high)):
        rows = describe_rows(~np.isfinite(values))
        issue = ValidationIssue(f"{origin} has a missing, NaN or infinite value in {rows}.")
        return ValidatedValues(
            values, (issue,), is_unpredicted=np.asarray(np.isnan(values).reshape(len(values), -1).all(axis=1))
        )
    if not layout.is_classification:
        return ValidatedValues(values)
    is_binary_pair = layout.task == "binary" and values.ndim == 2
    is_distribution = values.ndim == 2 and layout.task != "multilabel"
    is_out_of_range = low < -_ROUNDING_TOLERANCE or high > 1 + _ROUNDING_TOLERANCE
    force = force and (is_out_of_range or len(values) < _MIN_EVIDENCE_ROWS)
    issues = [_make_range_issue(origin, low, high)] if is_out_of_range and not (logits or force) else []
    should_convert = force or (is_out_of_range and (logits or is_binary_pair))
    # Unless the metric reads probabilities, the sums serve only to find rows of zeros.
    if is_distribution and (is_binary_pair or layout.reads == "probabilities" or values.min() <= 0):
        with np.errstate(over="ignore", invalid="ignore"):
            sums = _sum_rows(values)
        tolerance = compute_sum_tolerance(values.shape[1])
        if not (abs(sums.min() - 1) <= tolerance and abs(sums.max() - 1) <= tolerance):
            if (is_zero_row := np.count_nonzero(values, axis=1) == 0).any():
                message = f"{origin} has only zeros in {describe_rows(is_zero_row)}. Was a fold never filled in?"
                return ValidatedValues(values, (ValidationIssue(message),), is_unpredicted=is_zero_row)
            if (
                is_binary_pair
                and not is_out_of_range
                and not should_convert
                and len(values) >= _MIN_EVIDENCE_ROWS
                and np.cov(values.T)[0, 1] > 0
            ):
                message = (
                    f"{origin} has two columns that rise and fall together, as two models would and two "
                    f"classes would not. To make each a candidate, set {format_option('wide')}."
                )
                return ValidatedValues(values, (ValidationIssue(message),))
            if not is_out_of_range and not should_convert:
                message = (
                    f"{origin} has probabilities that do not sum to 1 in "
                    f"{describe_rows(abs(sums - 1) > tolerance)}: the sums run from {sums.min():.4g} to "
                    f"{sums.max():.4g}. Is a class missing?"
                )
                if values.shape[1] > 2 and abs(sums - np.rint(sums[0])).max() < tolerance and sums[0] > 1:
                    message += f" If it holds several models' columns, set {format_option('wide')}."
                    return ValidatedValues(values, (ValidationIssue(message),))
                issues.append(ValidationIssue(message, tolerated_by=("decisions", "scores")))
                if is_binary_pair:
                    values = np.where(abs(sums - 1)[:, None] > tolerance, values / sums[:, None], values)
    if should_convert:
        values = _from_logits(values, layout)
    if is_binary_pair:
        values = values[:, layout.order.index(layout.classes[1])]
    return ValidatedValues(values, tuple(issues), should_convert, is_binary_pair)


def validate_predicted_rows(
    values: Array,
    origin: str,
    layout: Layout,
    describe_rows: Callable[[Array], str],
    *,
    logits: bool,
    force: bool = False,
) -> ValidatedValues:
    """Like `validate_values`, but unpredicted rows are no issue, and become NaN."""
    checked = validate_values(values, origin, layout, describe_rows, logits=logits, force=force)
    is_unpredicted = checked.is_unpredicted
    if is_unpredicted is None or is_unpredicted.all() or not is_unpredicted.any():
        return checked

    def expand_rows(subset: Array, fill_value: object) -> Array:
        expanded = np.full((len(values), *subset.shape[1:]), fill_value, subset.dtype)
        expanded[~is_unpredicted] = subset
        return expanded

    checked = validate_predicted_rows(
        values[~is_unpredicted],
        origin,
        layout,
        lambda mask: describe_rows(expand_rows(mask, False)),
        logits=logits,
        force=force,
    )
    expanded = expand_rows(checked.values, np.nan)
    return replace(checked, values=expanded, is_unpredicted=find_unpredicted_rows(expanded))


def find_unpredicted_rows(values: Array) -> Array:
    """Return a mask of the NaN rows of validated `values`."""
    return np.isnan(values if values.ndim == 1 else values[:, 0])


def average_repeats(repeats: Sequence[Array]) -> Array:
    """Average each row of validated values over the `repeats` that predict it."""
    if len(repeats) == 1:
        return repeats[0]
    stacked = np.stack(repeats, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(stacked, axis=0) / np.count_nonzero(~np.isnan(stacked), axis=0))
