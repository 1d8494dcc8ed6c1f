"""Encoding of raw labels as a task, class names and class indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from ensembler.data.layout import LabelType, Layout
from ensembler.data.options import LabelOptions, format_option
from ensembler.data.pool import ROW_SUM_TOLERANCE, Array, Labels, MetricRequirements, Task
from ensembler.errors import InputError, suggest_name
from ensembler.io.formats import limits
from ensembler.io.tabular.label_spelling import normalize_label
from ensembler.utils.messages import format_first_items, format_list, pluralize

_MIN_ONE_HOT_ROWS = 20
"""With fewer rows, multilabel indicators may be mutually exclusive by chance."""
_BINCOUNT_LIMIT = 16
"""Integer labels below this are counted, which is much faster than sorting."""
_RANGE_SAMPLE_SIZE = 512

ClassInferrer = Callable[[tuple[str, ...]], tuple[str, ...] | None]
"""Maps the observed classes to those that the first candidate has columns for; None if it has one column."""


@dataclass(frozen=True)
class RawTarget:
    """Labels `(rows,)` or `(rows, columns)`, as numbers, booleans or text."""

    origin: str
    values: Array
    names: tuple[str, ...] = ()
    get_label_text: Callable[[int], str] | None = None
    """Returns a row's label as written in its file."""


def format_rows(mask: Array) -> str:
    rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
    return f"{pluralize(len(rows), 'row')} ({format_first_items(rows + 1, len(rows))})"


def find_missing_cells(values: Array) -> Array:
    """Return a mask of the cells that are None or NaN."""
    if values.dtype.kind == "O":
        return np.array([cell is None or cell != cell for cell in values.flat], bool).reshape(values.shape)
    return np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)


def coerce_values(values: Array, description: str) -> Array:
    """Convert object arrays to one dtype. Raises `InputError` for a missing or infinite value."""
    missing: Array
    if values.dtype.kind == "O":
        missing = find_missing_cells(values)
        values = values if missing.any() else np.array(values.tolist())
    elif values.dtype.kind in "fM":
        missing = ~np.isfinite(values)
    else:
        missing = np.zeros(1, bool)
    if missing.any():
        raise InputError(f"{description} is missing or infinite in {format_rows(missing)}.")
    return values.astype(str) if values.dtype.kind in "OS" else values


def encode_categories(values: Array, description: str) -> Array:
    """Ordinal codes from 0, in the sorted order of the distinct values."""
    return np.unique(coerce_values(values, description), return_inverse=True)[1].astype(np.int32)


def parse_sample_weights(values: Array, description: str) -> Array:
    values = coerce_values(values, description)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{description} must hold numbers, but it starts with {format_list(values[:3].tolist())}.")
    if (values < 0).any():
        raise InputError(f"{description} is negative in {format_rows(values < 0)}.")
    if not values.any():
        raise InputError(f"{description} is zero in every row.")
    return values.astype(np.float64)


def parse_number(name: str) -> float | None:
    """The numeric value of a class name, or None. `true` and `false` are 1 and 0."""
    try:
        return {"true": 1.0, "false": 0.0}.get(name.lower()) if name.isalpha() else float(name.replace(",", "."))
    except ValueError:
        return None


def find_class_index(name: str, classes: Sequence[str]) -> int | None:
    """The index of the class `name`, ignoring case and number formatting."""
    if name in classes:
        return classes.index(name)
    value, folded = parse_number(name), normalize_label(name).casefold()
    matches = (
        index
        for index, class_name in enumerate(classes)
        if normalize_label(class_name).casefold() == folded or (value is not None and parse_number(class_name) == value)
    )
    return next(matches, None)


def _infer_label_type(classes: Sequence[str], dtype_kind: str) -> LabelType:
    if set(classes) <= {"False", "True"} and dtype_kind in "bU":
        return "bool"
    numbers = [parse_number(name) for name in classes]
    if dtype_kind == "U" or None in numbers:
        return "str"
    if all(name.lstrip("-").isdigit() for name in classes):
        return "int" if all(str(int(name)) == name for name in classes) else "str"
    return "float"


class _TaskMismatchError(Exception):
    """The labels fit none of the allowed tasks. The message describes the labels."""


def _encode_soft_labels(target: RawTarget, y: Array, tasks: frozenset[Task]) -> tuple[Labels, LabelType] | None:
    """Read fractions as the probability of the positive class, or rows that sum to 1 as those of all classes."""
    if y.dtype.kind != "f" or y.min() < 0 or y.max() > 1 or np.isin(y, (0, 1)).all():
        return None
    y = y.astype(np.float64)
    if y.ndim == 1:
        labels = Labels("binary", (y > 0.5).astype(np.int32), ("0", "1"), probabilities=y)
        return (labels, "int") if "binary" in tasks else None
    sums, names = y.sum(axis=1, keepdims=True), target.names or tuple(map(str, range(y.shape[1])))
    task: Task = "multiclass" if len(names) > 2 else "binary"
    if task not in tasks or abs(sums - 1).max() > ROW_SUM_TOLERANCE:
        return None
    probabilities = y / sums if task == "multiclass" else (y / sums)[:, 1]
    labels = Labels(task, y.argmax(axis=1).astype(np.int32), names, probabilities=probabilities)
    return labels, "str" if target.names else "int"


def _reorder_classes(labels: Labels, classes: tuple[str, ...]) -> Labels:
    """Return `labels` with the same classes in the order of `classes`."""
    indices = np.array([classes.index(name) for name in labels.classes], np.int32)
    probabilities = labels.probabilities
    if probabilities is not None and classes != labels.classes:
        probabilities = 1 - probabilities if probabilities.ndim == 1 else probabilities[:, np.argsort(indices)]
    return replace(labels, y=indices[labels.y], classes=classes, probabilities=probabilities)


def _encode_multi_column(target: RawTarget, y: Array, tasks: frozenset[Task]) -> tuple[Labels, LabelType]:
    names = target.names or tuple(map(str, range(y.shape[1])))
    if y.dtype.kind not in "biuf":
        raise InputError(f"{target.origin}: several columns of labels must all hold numbers.")
    is_indicator = bool(np.isin(y, (0, 1)).all())
    one_hot_task: Task = "multiclass" if len(names) > 2 else "binary"
    if (
        is_indicator
        and one_hot_task in tasks
        and (y.sum(axis=1) == 1).all()
        and (len(y) >= _MIN_ONE_HOT_ROWS or "multilabel" not in tasks)
    ):
        return Labels(one_hot_task, y.argmax(axis=1).astype(np.int32), names), "str" if target.names else "int"
    if is_indicator and "multilabel" in tasks:
        return Labels("multilabel", y.astype(np.int32), names), "bool" if y.dtype.kind == "b" else "int"
    if "multitarget" in tasks:
        return Labels("multitarget", y.astype(np.float64), names), "float"
    task = "multilabel" if is_indicator else "multitarget"
    raise _TaskMismatchError(f"has {len(names)} columns of labels, which is a {task} task")


def _encode_unique(y: Array) -> tuple[Array, Array]:
    """The first row index of each sorted class, and each row's class index."""
    if y.dtype.kind in "biu" and y.min() >= 0 and y.max() < _BINCOUNT_LIMIT:
        present = np.flatnonzero(np.bincount(y.astype(np.intp, copy=False)))
        code_by_value = np.zeros(_BINCOUNT_LIMIT, np.int32)
        code_by_value[present] = range(len(present))
        return np.array([np.argmax(y == value) for value in present]), code_by_value[y.astype(np.intp, copy=False)]
    _, first_rows, codes = np.unique(y, return_index=True, return_inverse=True)
    return first_rows, codes.astype(np.int32)


def _encode_single_column(
    target: RawTarget,
    y: Array,
    tasks: frozenset[Task],
    infer_classes: ClassInferrer,
    declared_classes: Sequence[str] | None,
) -> tuple[Labels, LabelType]:
    is_numeric = y.dtype.kind in "biuf"
    is_continuous = y.dtype.kind == "f" and not np.array_equal(y, np.rint(y))
    may_classify = not tasks.isdisjoint(("binary", "multiclass"))
    if is_numeric and "regression" in tasks and (is_continuous or not may_classify):
        return Labels("regression", y.astype(np.float64)), "float"
    if not may_classify:
        text = next((str(cell) for cell in y if parse_number(str(cell)) is None), None)
        raise _TaskMismatchError(f"has text for labels, such as {text!r}" if text else "has one column")
    first_rows, codes = _encode_unique(y)
    observed = tuple(
        target.get_label_text(int(row)) if target.get_label_text else str(y[row].item()) for row in first_rows
    )
    candidate_classes = (
        tuple(declared_classes)
        if declared_classes
        else infer_classes(observed)
        if len(observed) <= limits.MAX_CLASSES
        else None
    )
    if (
        is_numeric
        and "regression" in tasks
        and candidate_classes is None
        and (len(observed) > 2 or "binary" not in tasks)
    ):
        return Labels("regression", y.astype(np.float64)), "float"
    if is_continuous and candidate_classes is None:
        raise _TaskMismatchError(f"has fractions for labels ({format_list(observed, 3)}), as in regression")
    limits.check_limit(limits.MAX_CLASSES, len(observed), "classes", target.origin)
    if len(observed) == 1:
        raise InputError(f"{target.origin} has a single class, {observed[0]!r}, in all {pluralize(len(y), 'row')}.")
    classes = candidate_classes or observed
    if classes != observed:
        class_indices = [find_class_index(name, classes) for name in observed]
        if None in class_indices or len(set(classes)) < len(classes):
            raise InputError(
                f"{target.origin} has the classes {format_list(observed, 20)}, so `classes` must list each of them "
                f"once, but it has {format_list(classes, 20)}."
            )
        codes = np.array(class_indices, np.int32)[codes]
        observed_names = dict(zip(class_indices, observed, strict=True))
        classes = tuple(observed_names.get(index, name) for index, name in enumerate(classes))
    task: Task = "binary" if len(classes) == 2 else "multiclass"
    if task not in tasks and "multiclass" not in tasks:
        raise _TaskMismatchError(f"has {len(classes):,} classes ({format_list(classes)}), a {task} task")
    return Labels(task if task in tasks else "multiclass", codes, classes), _infer_label_type(classes, y.dtype.kind)


def _has_ordinal_names(classes: Sequence[str]) -> bool:
    """Whether the class names imply their order, as numbers, letters and `grade_2` do."""
    numbers = [parse_number(name) or int("0" + "".join(filter(str.isdecimal, name))) for name in classes]
    return all(len(name) == 1 for name in classes) or bool((np.diff(numbers) > 0).all())


def estimate_central_range(values: Array) -> tuple[float, float]:
    """The 5th and 95th percentiles, estimated from a strided sample."""
    sample = np.sort(values[:: len(values) // _RANGE_SAMPLE_SIZE | 1])
    return float(sample[len(sample) // 20]), float(sample[-1 - len(sample) // 20])


def encode_labels(
    target: RawTarget,
    options: LabelOptions,
    requirements: MetricRequirements | None,
    infer_classes: ClassInferrer,
    classes: Sequence[str] | None,
) -> tuple[Labels, Layout]:
    """The labels and the layout fields that they determine. Without `requirements`, any task is allowed."""
    requirements = requirements or MetricRequirements("any", frozenset(get_args(Task)), "decisions")
    y = target.values
    if y.ndim not in (1, 2) or y.size == 0:
        raise InputError(f"{target.origin} must have a label for each row, but its shape is {y.shape}.")
    y = coerce_values(y[:, 0] if y.shape[1:] == (1,) else y, f"{target.origin}: the label")
    tasks = requirements.tasks
    metric_clause = f"The metric {requirements.metric!r} is for {' or '.join(sorted(tasks))} tasks"
    if options.task:
        if options.task not in tasks:
            raise InputError(f"{metric_clause}, but {format_option('task')} says {options.task!r}.")
        tasks = frozenset([options.task])
    soft_labels = _encode_soft_labels(target, y, tasks) if requirements.accepts_soft_labels else None
    try:
        labels, label_type = soft_labels or (
            _encode_multi_column(target, y, tasks)
            if y.ndim == 2
            else _encode_single_column(target, y, tasks, infer_classes, classes)
        )
    except _TaskMismatchError as mismatch:
        requested_clause = f"{format_option('task')} says {options.task!r}" if options.task else metric_clause
        raise InputError(f"{requested_clause}, but {target.origin} {mismatch}.") from None
    if y.ndim == 2 and labels.y.ndim == 1 and classes and sorted(classes) == sorted(labels.classes):
        labels = _reorder_classes(labels, tuple(classes))
    order = labels.classes
    if requirements.is_ordinal and len(order) > 2 and not (classes or _has_ordinal_names(order)):
        raise InputError(
            f"The metric {requirements.metric!r} needs the order of the classes {format_list(order)}. "
            f"Number them, or list them from lowest to highest with {format_option('classes')}."
        )
    if options.positive is not None:
        if labels.task != "binary":
            raise InputError(f"{format_option('positive')} is for binary tasks, but this one is {labels.task}.")
        if (positive := find_class_index(options.positive, order)) is None:
            raise InputError(
                f"{target.origin} has no class {options.positive!r}, which {format_option('positive')} names. "
                + suggest_name(options.positive, order)
            )
        if positive == 0:
            labels = _reorder_classes(labels, order[::-1])
    is_ordinal_regression = requirements.is_ordinal and labels.task == "regression"
    has_scale = labels.task == "regression" and requirements.reads != "scores"
    return labels, Layout(
        task=labels.task,
        classes=labels.classes,
        order=order,
        stated_order=bool(classes),
        label_type=label_type,
        reads=requirements.reads,
        target=target.names,
        spread=estimate_central_range(labels.y) if has_scale else None,
        grades=(labels.y.min(), labels.y.max()) if is_ordinal_regression else None,
        grade_values=tuple(np.unique(labels.y).tolist())
        if requirements.is_ordinal and labels.task == "regression"
        else (),
        ranked=requirements.top_k,
    )
