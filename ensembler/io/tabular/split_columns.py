"""Inference of fold and group columns from their names, when no option specifies them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.data.splits import MAX_FOLDS
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table

FOLD_WORDS = frozenset({"fold", "folds", "kfold", "kfolds"})
GROUP_WORDS = frozenset({"group", "groups", "patient", "subject", "participant", "speaker"})
QUALIFIER_WORDS = frozenset({"cv", "k", "id", "ids", "idx", "index", "no", "num", "number", "val", "valid"})
MIN_GROUP_COUNT = 5
"""With fewer values, a column named `group` is a category, such as treatment and control."""


def _is_named_by(name: str, vocabulary: frozenset[str]) -> bool:
    return name_keywords.has_word(name, vocabulary) and name_keywords.has_only_words(name, vocabulary | QUALIFIER_WORDS)


def is_split_column_name(name: str) -> bool:
    return _is_named_by(name, FOLD_WORDS | GROUP_WORDS)


def _iterate_codes(
    table: Table, excluded: Collection[int], vocabulary: frozenset[str], order: Array | None
) -> Iterator[tuple[str, Array]]:
    """Each column named by `vocabulary`, as codes from 0. A missing value is a category of its own."""
    for index, name in enumerate(table.names):
        if (
            _is_named_by(name, vocabulary)
            and index not in excluded
            and not table.is_nested(index)
            and table.infer_kind(index) != "fraction"
        ):
            values = table.read_values(index)
            codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]
            yield name, (codes if order is None else codes[order]).astype(np.int32)


def _is_determined_by(values: Array, codes: Array) -> bool:
    """Whether rows with equal `codes` have equal `values`."""
    first_rows = np.unique(codes, return_index=True)[1]
    return np.array_equal(values, values[first_rows][codes])


def _is_class_code(codes: Array, labels: Labels) -> bool:
    """Whether `codes` is the class under another name, so that a held-out fold would take a whole class."""
    return codes.max() < len(labels.classes) and labels.y.ndim == 1 and _is_determined_by(labels.y, codes)


def infer_split_columns(
    labels: Labels, table: Table, excluded: Collection[int], find_order: Callable[[], Array | None]
) -> tuple[Labels, dict[str, str]]:
    """`labels` with the groups and folds that `table` gives by its column names, and the name of each column used.

    What `labels` already has takes priority: a column that conflicts with it is not used. Groups go before folds,
    since folds that split a group leak. `find_order` aligns `table` to the labels.
    """
    column_names: dict[str, str] = {}
    if labels.times is not None or not any(map(is_split_column_name, table.names)):
        return labels, column_names
    order = find_order()
    for name, groups in _iterate_codes(table, excluded, GROUP_WORDS, order):
        is_usable = MIN_GROUP_COUNT <= groups.max() + 1 < len(labels) and not _is_class_code(groups, labels)
        if labels.groups is None and is_usable and (labels.folds is None or _is_determined_by(labels.folds, groups)):
            labels, column_names["group"] = replace(labels, groups=groups), name
    for name, folds in _iterate_codes(table, excluded, FOLD_WORDS, order):
        is_usable = 2 <= folds.max() + 1 <= min(MAX_FOLDS, len(labels) // 2) and not _is_class_code(folds, labels)
        if labels.folds is None and is_usable and (labels.groups is None or _is_determined_by(folds, labels.groups)):
            labels, column_names["fold"] = replace(labels, folds=folds), name
    return labels, column_names
