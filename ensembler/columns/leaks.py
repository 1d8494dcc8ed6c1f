"""Finds the columns of a table from which the labels can be read."""

from collections.abc import Collection, Sequence

import numpy as np

from ensembler.columns.roles import ColumnProfile
from ensembler.columns.rows import InputRows
from ensembler.columns.tabular import read_continuous_values
from ensembler.data.duplicate_rows import find_first_rows
from ensembler.data.options import format_option
from ensembler.data.pool import Array, Labels, is_regression_task
from ensembler.data.relations import select_rows
from ensembler.errors import InputError
from ensembler.io.embeddings.label_leaks import find_label_copies
from ensembler.io.embeddings.matrices import is_metadata_name
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import MISSING_TOKENS
from ensembler.io.tabular.label_table import LabelTable

MIN_PRESENT_FRACTION = 0.5
"""A column that copies the labels wherever it has a value is a copy if it has one in this fraction of the rows."""
MIN_SUSPECT_REPEATS = 30
"""A column is suspected only if this many rows outside the most frequent class repeat an earlier row's value."""
MIN_ROWS_PER_VALUE = 5
"""And only if its values repeat this often on average. Otherwise the repeats may be duplicate rows."""


def _read_category_codes(rows: InputRows, column: str) -> Array:
    categories, indices = rows.read_categories(column)
    return np.array([np.nan if name in MISSING_TOKENS else code for code, name in enumerate(categories)])[indices]


def encode_columns(rows: InputRows, columns: Sequence[str]) -> tuple[Array, Array]:
    """Return float64 `(rows, columns)` with NaN for missing values, and the mask of the columns of category codes."""
    kinds = [ColumnProfile(rows, column).kind for column in columns]
    values = [
        _read_category_codes(rows, column) if kind == "category" else read_continuous_values(rows, column, kind)
        for column, kind in zip(columns, kinds, strict=True)
    ]
    return np.stack(values, axis=1, dtype=np.float64), np.array([kind == "category" for kind in kinds])


def _find_target_copies(values: Array, is_category: Array, labels: Labels) -> list[int]:
    """Return the indices of the columns that copy, recode or transform the labels, alone or as indicators.

    The first two arguments are the result of `encode_columns`.
    """
    # Category codes follow the row order, so in a table that is sorted by a continuous target they follow that too.
    columns = np.flatnonzero(~is_category | (not is_regression_task(labels.task)))
    is_missing = np.isnan(values[:, columns])
    filled = np.where(is_missing, np.finfo(np.float32).min, values[:, columns])
    copies = set(columns[find_label_copies(filled, labels)].tolist())
    for column, is_present in zip(columns, ~is_missing.T, strict=True):
        is_partial = MIN_PRESENT_FRACTION <= is_present.mean() < 1
        if is_partial and find_label_copies(values[is_present, column, None], select_rows(labels, is_present)):
            copies.add(int(column))
    return sorted(copies)


def _find_determining_columns(values: Array, labels: Labels) -> list[int]:
    """Return the indices of the columns whose repeated values each occur in one class only, as a subclass does."""
    if labels.task not in ("binary", "multiclass"):
        return []
    is_minority, columns = labels.y != np.bincount(labels.y).argmax(), []
    for column, cells in enumerate(values.T):
        first_rows = find_first_rows(cells)
        is_repeat = first_rows != np.arange(len(labels))
        if (
            np.count_nonzero(is_repeat & is_minority) >= MIN_SUSPECT_REPEATS
            and MIN_ROWS_PER_VALUE * np.count_nonzero(~is_repeat) <= len(labels)
            and np.array_equal(labels.y, labels.y[first_rows])
        ):
            columns.append(column)
    return columns


def _is_named_like_target(name: str, targets: Collection[str]) -> bool:
    """As `label_text` or `queue_name` is beside the target `queue`."""
    words = set(name_keywords.split_words(name))
    return (
        is_metadata_name(name)
        or name_keywords.has_word(name, name_keywords.LABEL)
        or any(words.issuperset(name_keywords.split_words(target)) for target in targets)
    )


def check_leaks(
    rows: InputRows, label_table: LabelTable, columns: tuple[str, ...], explicit: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the `columns` that copy the labels and are named like them, and notes. Any other copy is rejected."""
    if not columns:
        return [], []
    values, is_category = encode_columns(rows, columns)
    labels = label_table.labels
    if label_table.is_labeled is not None:
        values, labels = values[label_table.is_labeled], select_rows(labels, label_table.is_labeled)
    copies = [columns[index] for index in _find_target_copies(values, is_category, labels)]
    for name in copies:
        if name in explicit or not _is_named_like_target(name, label_table.layout.target):
            raise InputError(
                f"{rows.table.origin}: column {name!r} is a copy of the labels, which is a leak. Leave it out with "
                f"{format_option('exclude')}."
            )
    return copies, [
        f"Each value of column {columns[index]!r} occurs in only one class. If new rows will not have that column "
        f"before their label is known, it is a leak: leave it out with {format_option('exclude')}."
        for index in _find_determining_columns(values, labels)
        if columns[index] not in copies
    ]
