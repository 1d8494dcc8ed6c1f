"""A candidate's own copy of the labels, which must agree with the labels."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table
from ensembler.io.tabular.label_encoding import find_class_index
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.label_tags import encode_tags

_MAX_SPELLINGS_PER_CLASS = 4
_COPY_TOLERANCE = 1e-3
"""For numeric labels: relative to each value, and to their standard deviation."""
_MAX_MISMATCH_FRACTION = 0.5
"""A column that differs from the labels in fewer rows than this is a copy with errors."""


def _encode_classes(table: Table, column_index: int, label_table: LabelTable) -> Array:
    """A column of labels as class indices, with -1 for anything else."""
    text = table.read_text(column_index).fill_null("")
    layout = label_table.layout
    names = text.unique().to_list()[: _MAX_SPELLINGS_PER_CLASS * len(layout.classes)]
    class_indices = [find_class_index(name.strip(), layout.classes) for name in names]
    codes = [find_class_index(name.strip(), tuple(map(str, range(len(layout.order))))) for name in names]
    if None in class_indices and None not in codes:  # Labels are often saved after encoding.
        class_indices = [layout.classes.index(layout.order[code or 0]) for code in codes]
    mapping = {name: index for name, index in zip(names, class_indices, strict=True) if index is not None}
    return text.replace_strict(mapping or {"": -1}, default=-1).cast(int).to_numpy()


def _find_mismatches(
    table: Table,
    column_index: int,
    y_true: Array,
    is_known: Array,
    y_pred: Array | None,
    label_table: LabelTable,
    is_target: bool,
) -> Array | None:
    """A mask of the rows where a column differs from `y_true`, or None if it is not a copy of the labels.

    A column that has the target's name (`is_target`) is a copy unless it holds predicted classes. Any other must
    resemble the labels. Only the rows in `is_known` are compared.
    """
    if label_table.layout.task in ("binary", "multiclass") and label_table.labels.probabilities is None:
        if table.infer_kind(column_index) == "fraction" and (y_pred is None or not is_target):
            return None
        copy = _encode_classes(table, column_index, label_table)
        mismatches = (copy != y_true) & is_known
        if y_pred is not None and not label_table.layout.own_labels and mismatches.any():
            decisions = y_pred.argmax(axis=1) if y_pred.ndim == 2 else y_pred > 0.5
            if np.array_equal(copy[is_known], decisions[is_known]):
                return None
        return mismatches if is_target or (copy[is_known] >= 0).all() else None
    if table.infer_kind(column_index) == "text":
        return None
    copy = table.read_numbers(column_index)
    is_close = partial(np.isclose, rtol=_COPY_TOLERANCE, atol=_COPY_TOLERANCE * y_true.std())
    mismatches = is_known & (copy != y_true)
    if mismatches.any():
        mismatches &= ~(is_close(copy, y_true) | is_close(copy * label_table.layout.scale, y_true))
    if (
        mismatches.any()
        and y_true.min() >= 0
        and np.allclose(copy[is_known], np.log1p(y_true[is_known]), rtol=_COPY_TOLERANCE)
    ):
        return np.zeros_like(mismatches)  # The predictions' own scale is checked later.
    is_copy = is_target or mismatches.mean() < _MAX_MISMATCH_FRACTION or is_close(np.sort(copy), np.sort(y_true)).all()
    return mismatches if is_copy else None


def check_label_columns(
    table: Table | None,
    excluded: Collection[int],
    order: Array | None,
    label_table: LabelTable,
    y_pred: Array | None,
    describe_rows: Callable[[Array], str],
) -> tuple[str, ...]:
    """The names of the columns that copy the labels. Raises `InputError` if one disagrees with them.

    `order` aligns the table to the labels. `y_pred` holds its predictions in its own order, or is None for embeddings.
    """
    if table is None or not table.has_header:
        return ()
    targets = [table.find_column(name) for name in label_table.layout.target]
    copies = {index: target for target, index in enumerate(targets) if index is not None and index not in excluded}
    is_target = bool(copies)
    labels, layout = label_table.labels, label_table.layout
    y_true = labels.y if labels.probabilities is None or len(targets) > 1 else labels.probabilities
    if not is_target and y_true.ndim == 1:
        copies = {
            index: 0 for index, name in enumerate(table.names) if index not in excluded and name_keywords.is_label(name)
        }
    if not copies or (len(targets) > 1 and y_true.ndim == 1):
        return ()
    is_known = np.ones(y_true.shape, bool) if labels.label_mask is None else labels.label_mask.copy()
    if label_table.is_labeled is not None:
        is_known[~label_table.is_labeled] = False
    if order is not None:
        label_rows = np.empty(len(table), np.intp)
        label_rows[order[order >= 0]] = np.flatnonzero(order >= 0)
        y_true, is_known = y_true[label_rows], is_known[label_rows]
    names = []
    mismatches: Array | None
    for index, target in copies.items():
        if table.is_nested(index):
            continue
        if layout.tag_separator:
            cells = table.read_text(index).fill_null("").to_numpy().astype(str)
            mismatches = (encode_tags(cells, layout.tag_separator, layout.classes) != y_true).any(axis=1)
        else:
            column, known_rows = (values if values.ndim == 1 else values[:, target] for values in (y_true, is_known))
            mismatches = _find_mismatches(table, index, column, known_rows, y_pred, label_table, is_target)
        if mismatches is not None and mismatches.any():
            alternative = "holds its predictions" if y_pred is not None else "is a feature"
            raise InputError(
                f"{table.origin} disagrees with {label_table.origin} on the label ({table.names[index]!r}) in "
                f"{describe_rows(mismatches)}. If its rows are in another order, save both with an id column. If "
                f"that column {alternative}, name it with {format_option('pred')}."
            )
        if mismatches is not None:
            names.append(table.names[index])
    return tuple(names)
