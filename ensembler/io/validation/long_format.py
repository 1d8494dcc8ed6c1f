"""One table that stacks several models' rows, and was read as one candidate."""

from collections.abc import Iterator

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.utils.messages import format_list

_MIN_ROWS_PER_MODEL = 10
_MIN_LABEL_CHANGES = 10
"""A label sequence that changes this often does not repeat by chance or because the table is sorted."""


def _has_repeated_labels(table: Table, column_index: int, y: Array) -> bool:
    """Whether each value of the column has the same labels.

    They must be in the same order, unless the column is named for models or the labels are mostly distinct.
    """
    column = table.columns[column_index]
    is_model_column = name_keywords.has_word(table.names[column_index], name_keywords.MODEL)
    if column.dtype.is_nested() or column.null_count() or (column.dtype.is_float() and not is_model_column):
        return False
    text = table.read_text(column_index)
    group_size = int((text == text[0]).sum())
    if not _MIN_ROWS_PER_MODEL <= group_size < len(y) or len(y) % group_size:
        return False
    codes = text.rank("dense").to_numpy()
    if (np.bincount(codes)[1:] != group_size).any():
        return False
    groups = y[np.argsort(codes, kind="stable")].reshape(len(y) // group_size, group_size, -1)
    if is_model_column or 2 * len(np.unique(groups[0, :, 0])) > max(group_size, 2 * _MIN_ROWS_PER_MODEL):
        groups = np.sort(groups, axis=1)
    elif (groups[0, 1:] != groups[0, :-1]).any(axis=1).sum() < _MIN_LABEL_CHANGES:
        return False
    return bool((groups == groups[0]).all())


def check_long_format(context: PoolContext) -> Iterator[Violation]:
    table, layout = context.label_table.table, context.label_table.layout
    if table is None or not table.has_header or len(table) != len(context.labels):
        return
    if not layout.own_labels and all(table.origin not in map(str, candidate.files) for candidate in context.candidates):
        return
    used_names = {*layout.target, *layout.ignored, *context.candidates[0].prediction_columns}
    for column_index, name in enumerate(table.names):
        if name in used_names or name_keywords.has_word(name, name_keywords.FOLD):
            continue
        if _has_repeated_labels(table, column_index, context.labels.y):
            models = table.read_text(column_index).unique(maintain_order=True).to_list()
            yield Violation(
                f"{table.origin} repeats the same labels for each value of the column {name!r} "
                f"({format_list(models)}), so it stacks several sets of predictions. Name it with "
                f"{format_option('model-column')}; its blocks need an id column or the same row order.",
                tuple(range(len(context.candidates))),
            )
            return
