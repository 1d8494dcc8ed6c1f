"""Completes a dataset's groups and folds once, so that every split and bootstrap obeys them."""

from dataclasses import replace

import numpy as np

from ensembler.data.duplicate_rows import (
    find_duplicate_rows,
    find_first_rows,
    find_identical_rows,
    find_repeated_rows,
    merge_partitions,
    refine_partition,
)
from ensembler.data.pool import Array, Labels
from ensembler.data.relations import encode_values
from ensembler.errors import InputError
from ensembler.io.dataset import Dataset
from ensembler.utils.messages import format_list, pluralize

MAX_GROUP_FRACTION = 0.2
"""Duplicates within one candidate are not grouped if that would put more of the rows in one group."""
MIN_LABEL_AGREEMENT = 0.9
"""Below this, identical rows at different times are repeated observations of one entity, not duplicates."""


def resolve_relations(dataset: Dataset, is_embedded: bool) -> Dataset:
    """Return `dataset` with duplicate rows of embeddings in one group, and every group in one given fold."""
    labels, notes = dataset.labels, list(dataset.notes)
    rows = np.arange(len(labels))
    duplicates, source = _find_duplicates(dataset) if is_embedded else (rows, "")
    is_from_images = dataset.extractor is not None and not dataset.layout.input_columns
    if labels.folds is not None and labels.groups is not None and not is_from_images:
        # An image source has merged its duplicates into `groups`, so a conflict there is not the user's.
        _check_groups_within_folds(labels, duplicates)
    if duplicate_count := int(np.count_nonzero(duplicates != rows)):
        groups = rows if labels.groups is None else find_first_rows(labels.groups)
        if ((merged := merge_partitions(groups, duplicates)) != groups).any():
            # A metric by query needs the groups as they were given.
            group_column = {} if labels.groups is None else {"groups": labels.groups}
            labels = replace(labels, groups=encode_values(merged), columns={**group_column, **labels.columns})
            notes.append(
                f"Identical rows are kept in one group: {pluralize(duplicate_count, 'duplicate')} in {source}."
            )
    if labels.folds is not None and labels.groups is not None:
        folds = labels.folds[find_first_rows(labels.groups)]
        if moved_count := int(np.count_nonzero(folds != labels.folds)):
            labels = replace(labels, folds=encode_values(folds))
            notes.append(
                f"The fold column splits groups or identical rows, so {pluralize(moved_count, 'row')} moved to the "
                "fold of the first row in their group."
            )
            if not folds.max() > folds.min():
                raise InputError(
                    "Identical rows link all the folds of the fold column, so no fold can be held out. Drop the "
                    "fold option (--fold, labels.fold), or remove the duplicate rows."
                )
    return replace(dataset, labels=labels, notes=tuple(notes))


def _find_duplicates(dataset: Dataset) -> tuple[Array, str]:
    """Return the partition of the rows into duplicates, and a description of the candidates that have them.

    Rows that are identical in only some candidates count unless groups, folds or times say how rows are related.
    """
    pool, labels = dataset.pool, dataset.labels
    rows = np.arange(len(labels))
    is_described = any(column is not None for column in (labels.groups, labels.folds, labels.times))
    identical_in_all, is_duplicate = np.zeros_like(rows), np.zeros(len(rows), bool)
    partial: dict[str, Array] = {}
    for name, values in zip(pool.names, pool.values, strict=True):
        matrix = dataset.raw_features.get(name, values)
        identical = find_identical_rows(matrix)
        identical_in_all = refine_partition(identical_in_all, identical)
        if is_described and (identical_in_all == rows).all():
            return rows, ""
        if (mask := find_duplicate_rows(matrix, identical)).any():
            is_duplicate |= mask
            partial[name] = np.where(mask, identical, rows)
    duplicates = np.where(is_duplicate, identical_in_all, rows)
    if labels.times is not None and not _has_consistent_labels(labels, duplicates):
        return rows, ""
    names = []
    for name, partition in {} if is_described else partial.items():
        merged = merge_partitions(duplicates, partition)
        if (merged != duplicates).any() and np.bincount(merged).max() <= MAX_GROUP_FRACTION * len(rows):
            duplicates = merged
            names.append(name)
    return duplicates, format_list(names) if names else "all candidates"


def _has_consistent_labels(labels: Labels, duplicates: Array) -> bool:
    is_equal = (labels.y == labels.y[duplicates]).reshape(len(labels), -1).all(axis=1)
    is_repeat = duplicates != np.arange(len(labels))
    return bool(is_equal[is_repeat].sum() >= MIN_LABEL_AGREEMENT * is_repeat.sum())


def _check_groups_within_folds(labels: Labels, duplicates: Array) -> None:
    """Reject a fold column that splits a group. A group with duplicates may come from `embed`, and is moved whole."""
    assert labels.folds is not None and labels.groups is not None
    first_rows = find_first_rows(labels.groups)
    is_split = labels.folds != labels.folds[first_rows]
    is_split &= ~np.isin(first_rows, first_rows[find_repeated_rows(duplicates)])
    if is_split.any():
        row = int(is_split.argmax())
        raise InputError(
            f"The fold column splits {pluralize(len(np.unique(first_rows[is_split])), 'group')}: rows "
            f"{first_rows[row] + 1:,} and {row + 1:,} share a group but not a fold. Drop the fold option (--fold, "
            "labels.fold) to score on new groups, or the group option (--group, labels.group) to use the folds as "
            "given. Predictions that were cross-validated in these folds have seen their own groups."
        )
