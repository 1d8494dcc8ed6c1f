"""Chooses a metric from the labels."""

from typing import NamedTuple

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array, Labels
from ensembler.io.formats import name_keywords

MIN_IMBALANCE_RATIO = 3
"""Classes are imbalanced if the largest has at least this many times the rows of the smallest."""
MAX_INTEGER_CLASSES = 20
"""More distinct integers are a regression target, unless the column is named like classes."""
MIN_ROWS_PER_INTEGER_CLASS = 5
CLASS_WORDS = frozenset({"class", "label", "labels", "category", "intent", "species"})


class MetricChoice(NamedTuple):
    name: str
    reason: str


def choose_metric(labels: Labels, layout: Layout, has_explicit_task: bool) -> MetricChoice:
    """`labels` were read with every task allowed, so that three or more distinct integers are a regression target."""
    if labels.task == "multilabel":
        return MetricChoice("f1_macro", f"each row has any of {len(labels.classes):,} labels")
    if labels.task in ("binary", "multiclass"):
        return _choose_class_metric(labels.y)
    if labels.task == "multitarget" or has_explicit_task or not np.array_equal(labels.y, np.rint(labels.y)):
        return MetricChoice("rmse", "the labels are continuous")
    value_count = len(np.unique(labels.y))
    is_named_like_classes = any(name_keywords.has_word(name, CLASS_WORDS) for name in layout.target)
    has_few_values = value_count <= MAX_INTEGER_CLASSES or is_named_like_classes
    if has_few_values and len(labels) >= MIN_ROWS_PER_INTEGER_CLASS * value_count:
        name, reason = _choose_class_metric(labels.y)
        return MetricChoice(name, f"{reason}; if these integers are quantities, set --task regression")
    return MetricChoice("rmse", f"{value_count:,} distinct integers; if they are classes, set --task multiclass")


def _choose_class_metric(y: Array) -> MetricChoice:
    counts = np.unique(y, return_counts=True)[1]
    is_imbalanced = counts.max() >= MIN_IMBALANCE_RATIO * counts.min()
    classes = f"{len(counts):,} {'imbalanced' if is_imbalanced else 'balanced'} classes"
    sizes = " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
    return MetricChoice("balanced_accuracy" if is_imbalanced else "accuracy", f"{classes} of {sizes} rows")
