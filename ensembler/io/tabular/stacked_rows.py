"""Long tables, which stack the rows of several models or of several repeats of cross-validation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ensembler.data.pool import Array
from ensembler.io.alignment.id_columns import (
    KeyColumns,
    find_compound_key,
    find_key,
    find_named_key,
    hash_rows,
    list_row_attributes,
    read_ids,
)
from ensembler.io.alignment.id_index import hash_columns, normalize_columns
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray

_MODEL_WORDS = name_keywords.MODEL | {"method", "algo", "forecaster", "experiment", "run"}
_REPEAT_WORDS = name_keywords.REPEAT | {"repeats", "repetition", "replicate"}
_MIN_SHARED_KEY_FRACTION = 0.25
"""Two blocks of rows are stacked if the larger has this fraction of the other's keys, with the same labels."""
_MIN_LABEL_AGREEMENT = 0.8
"""With this agreement the table is split, so that the remaining differences are reported."""
_OVERLAP_SAMPLE_SIZE = 1000
_MIN_LABEL_CHANGES = 10
"""A label sequence that changes this often does not repeat by chance or because the table is sorted."""


@dataclass(frozen=True)
class ColumnNames:
    """The columns of a table whose roles are known."""

    id: tuple[str, ...]
    model: tuple[str, ...]
    target: tuple[str, ...]


@dataclass(frozen=True)
class StackedRows:
    table: Table
    """The table without the columns that tell its blocks of rows apart."""
    key: tuple[str, ...]
    """The columns that identify a row within a block. If there are none, all blocks have the same row order."""
    model_columns: tuple[str, ...]
    blocks: dict[str, list[Array]]
    """By model, the row indices of each repeat. The name is empty if there is no model column."""

    def select_distinct_rows(self) -> Table:
        """Return the first row of each key, from which the labels can be read."""
        if not self.key:
            return self.table.select_rows(next(iter(self.blocks.values()))[0])
        hashes = hash_columns(normalize_columns(read_ids(self.table, find_named_key(self.table, self.key))))
        return self.table.select_rows(hashes.is_first_distinct().arg_true().to_numpy())


def _group_rows(table: Table, columns: Sequence[int]) -> list[Array]:
    """Return the row indices of each distinct value of `columns`, in the order of first occurrence."""
    if not columns:
        return [np.arange(len(table))]
    frame = hash_rows(table, columns).to_frame("hash").with_row_index()
    return [rows.to_numpy() for rows in frame.group_by("hash", maintain_order=True).agg("index")["index"]]


def _list_named_columns(table: Table, words: frozenset[str], excluded: Collection[int | None]) -> list[int]:
    return [
        index
        for index, name in enumerate(table.names)
        if name_keywords.has_word(name, words)
        and not name_keywords.has_word(name, name_keywords.PREDICTION)
        and index not in excluded
        and not table.is_nested(index)
        and table.infer_kind(index) != "fraction"
    ]


def _select_model_columns(table: Table, columns: list[int]) -> list[int]:
    """Keep the columns that tell further models apart, so that `model_name` makes `model_id` redundant."""
    if len(columns) < 2:
        return columns
    selected: list[int] = []
    model_count = 1
    for index in sorted(columns, key=lambda index: table.infer_kind(index) != "text"):
        if model_count < (count := hash_rows(table, [*selected, index]).n_unique()) <= len(table) // 2:
            selected, model_count = [*selected, index], count
    return selected


def _find_block_key(
    block: Table, names: ColumnNames, excluded: Collection[int], reference: RowSource | None
) -> KeyColumns:
    """Return the columns that identify the rows of one block, preferring those that `reference` has."""
    if key := find_named_key(block, names.id):
        return key
    key = find_key(block, [], reference.id_index if reference else None, excluded)
    if key and not block.columns[key[0]].is_duplicated().any():
        return key
    attributes = list_row_attributes(block, excluded)
    shared = [
        index
        for index in attributes
        if reference and name_keywords.normalize_name(block.names[index]) in reference.attributes
    ]
    indexes = [
        index
        for index, name in enumerate(block.names)
        if name and name_keywords.is_index(name) and index not in excluded
    ]
    return find_compound_key(block, shared) or find_compound_key(block, indexes) or find_compound_key(block, attributes)


def _has_same_rows(
    table: Table, largest: Table, blocks: Sequence[Array], key: KeyColumns, targets: Sequence[int]
) -> bool:
    """Whether the two largest blocks share keys, with equal labels. A feature named `model` has neither."""
    second = sorted(blocks, key=len, reverse=True)[1]
    sample = table.select_rows(second[:: len(second) // _OVERLAP_SAMPLE_SIZE + 1])

    def count_shared_rows(columns: Sequence[int]) -> int:
        return int(hash_rows(largest, columns).is_in(hash_rows(sample, columns).implode()).sum())

    shared_count = count_shared_rows(key)
    return shared_count >= _MIN_SHARED_KEY_FRACTION * len(sample) and (
        not targets or count_shared_rows([*key, *targets]) >= _MIN_LABEL_AGREEMENT * shared_count
    )


def _has_same_order(table: Table, blocks: Sequence[Array], targets: Sequence[int], reference: RowSource | None) -> bool:
    """Whether each block has as many rows as `reference`, or the same sequence of labels."""
    if len(set(map(len, blocks))) > 1:
        return False
    if reference is not None or not targets:
        return reference is not None and len(blocks[0]) == reference.row_count
    labels = hash_rows(table, targets).to_numpy()[np.stack(blocks)]
    return bool((labels == labels[0]).all() and np.count_nonzero(np.diff(labels[0])) >= _MIN_LABEL_CHANGES)


def _split_repeated_folds(block: Table, key: KeyColumns, folds: Sequence[int], is_inference: bool) -> list[Array]:
    """Split a block whose folds are numbered across repeats. Folds that each predict most rows are in-sample."""
    hashes = hash_rows(block, key).to_numpy()
    counts = np.unique(hashes, return_counts=True)[1]
    repeat_count = int(counts[0])
    if (
        (counts != repeat_count).any()
        or hash_rows(block, [*key, *folds]).n_unique() < len(block)
        or not (is_inference or hash_rows(block, folds).n_unique() >= 2 * repeat_count)
    ):
        return [np.arange(len(block))]
    return list(np.sort(np.argsort(hashes, kind="stable").reshape(-1, repeat_count), axis=0).T)


def find_stacked_rows(
    data: TableOrArray | None, names: ColumnNames, reference: RowSource | None, is_inference: bool = False
) -> StackedRows | None:
    """Return the blocks of a long table, or None. `reference` is the labels or the sample submission, if known."""
    if not isinstance(data, Table) or not data.has_header:
        return None
    table = data
    targets = list(find_named_key(table, names.target)) or [
        index for index, name in enumerate(table.names) if name_keywords.is_label(name) and not table.is_nested(index)
    ]
    # A column that the labels have too describes the rows.
    reference_names = reference.table.names if reference and reference.table else ()
    known = {
        *targets,
        *find_named_key(table, names.id),
        *(index for index, name in enumerate(table.names) if name in reference_names),
    }
    requested = list(find_named_key(table, names.model))
    models = requested or _select_model_columns(table, _list_named_columns(table, _MODEL_WORDS, known))
    repeats = _list_named_columns(table, _REPEAT_WORDS, {*known, *models})
    may_repeat_folds = not repeats and (reference is None or len(table) > reference.row_count)
    folds = _list_named_columns(table, name_keywords.FOLD, find_named_key(table, names.id)) if may_repeat_folds else []
    if not (models or repeats or folds):
        return None

    table = replace(table, columns=[column.rechunk() for column in table.columns])  # Rows are then gathered faster.
    blocks = _group_rows(table, [*models, *repeats])
    if not requested and 2 * len(blocks) > len(table):
        return None
    counters = [
        index
        for index, name in enumerate(table.names)
        if name_keywords.is_index(name) and not table.is_nested(index) and table.columns[index].n_unique() == len(table)
    ]
    removed = {*models, *repeats, *counters}
    largest = table.select_rows(max(blocks, key=len))
    fold_key: KeyColumns = ()
    if folds:
        first_fold = largest.select_rows(_group_rows(largest, folds)[0])
        fold_key = find_key(first_fold, [names.id], None, {*removed, *targets, *folds})
        if not (fold_key and len(_split_repeated_folds(largest, fold_key, folds, is_inference)) > 1):
            fold_key = ()
    if len(blocks) == 1 and not (requested or fold_key):
        return None
    key = fold_key or _find_block_key(largest, names, {*removed, *targets}, reference)
    if len(blocks) > 1 and not requested:
        is_stacked = bool(key) and _has_same_rows(table, largest, blocks, key, [] if is_inference else targets)
        if not is_stacked and not _has_same_order(table, blocks, targets, reference):
            return None
        key = key if is_stacked else ()
    if fold_key:
        blocks = [
            rows[repeat]
            for rows in blocks
            for repeat in _split_repeated_folds(table.select_rows(rows), key, folds, is_inference)
        ]

    blocks_by_model = defaultdict(list)
    for rows in blocks:
        blocks_by_model["/".join(str(table.columns[index][int(rows[0])]).strip() for index in models)].append(rows)
    return StackedRows(
        table.select_columns([index for index in range(len(table.names)) if index not in removed]),
        tuple(table.names[index] for index in key),
        tuple(table.names[index] for index in models),
        dict(blocks_by_model),
    )
