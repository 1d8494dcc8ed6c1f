"""Reads the labels of test rows in the encoding of the training labels, so that the final model can be scored."""

from dataclasses import replace

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import LabelOptions
from ensembler.data.pool import Labels, MetricRequirements
from ensembler.errors import InputError
from ensembler.io.formats.table import Table
from ensembler.io.tabular.label_encoding import find_class_index, find_missing_cells
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.utils.messages import format_list, pluralize


def read_test_labels(
    table: Table, layout: Layout, options: LabelOptions, requirements: MetricRequirements
) -> tuple[Labels | None, list[str]]:
    """Return the labels in `table`, or None if it lacks the columns `layout.target`, and notes for the user.

    Unusable labels give None and a note instead of an error, since the rows can still be predicted.
    """
    if not layout.target or any(table.find_column(name) is None for name in layout.target):
        return None, []
    try:
        return _encode_test_labels(table, layout, options, requirements)
    except InputError as error:
        return None, [f"The test rows are not scored: {error}"]


def _encode_test_labels(
    table: Table, layout: Layout, options: LabelOptions, requirements: MetricRequirements
) -> tuple[Labels, list[str]]:
    metadata = {
        field: name for field in ("weight", "group") if table.find_column(name := getattr(options, field)) is not None
    }
    used_names = (*layout.target, *metadata.values(), *requirements.columns)
    table = table.select_columns(sorted({index for index in map(table.find_column, used_names) if index is not None}))
    if layout.task in ("binary", "multiclass") and len(layout.target) == 1:
        _validate_known_classes(table, layout)
    test_options = LabelOptions(target=layout.target, task=layout.task, ignore_split_columns=True, **metadata)
    classes = layout.classes if layout.is_classification else None
    label_table = read_label_table(table, table.origin, test_options, None, requirements, classes, allow_missing=True)
    labels = label_table.labels
    if [find_class_index(name, layout.classes) for name in labels.classes] != list(range(len(layout.classes))):
        raise InputError(
            f"{table.origin} has the labels {format_list(labels.classes)}, expected {format_list(layout.classes)}."
        )
    if (requirements.needs_groups and labels.groups is None) or set(requirements.columns) - set(labels.columns):
        raise InputError(f"{table.origin} lacks the groups or a column that the metric {requirements.metric!r} reads.")
    if (is_labeled := label_table.is_labeled) is None:
        return labels, []
    weights = is_labeled * (1.0 if labels.weights is None else labels.weights)
    return replace(labels, weights=weights), [
        f"Not scored (no label): {pluralize(int((~is_labeled).sum()), 'test row')}."
    ]


def _validate_known_classes(table: Table, layout: Layout) -> None:
    values = table.read_values(table.require_column(layout.target[0], "target"))
    names = np.unique(values[~find_missing_cells(values)].astype(str)).tolist()
    if unknown := [name for name in names if find_class_index(name, layout.classes) is None]:
        raise InputError(f"{table.origin} has classes that no training row has: {format_list(unknown)}.")
