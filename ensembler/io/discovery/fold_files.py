"""Reading a candidate that was saved as one file per fold."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ensembler.data.options import LabelOptions, as_tuple, format_option
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import (
    find_compound_key,
    find_index_column,
    find_label_id_column,
    find_named_key,
    hash_rows,
    list_row_attributes,
    read_ids,
)
from ensembler.io.alignment.id_index import hash_columns, normalize_columns
from ensembler.io.alignment.row_matching import join_rows
from ensembler.io.discovery.candidate_names import group_fold_files
from ensembler.io.discovery.earlier_runs import get_held_out_path
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import Table, TableOrArray, concatenate_tables
from ensembler.io.tabular.label_table import LabelTable

FileGroup: TypeAlias = tuple[Path, ...]


def format_group_origin(group: FileGroup) -> str:
    return str(group[0]) if len(group) == 1 else f"{group[0]} (with its {len(group) - 1} other folds)"


def _has_first_row_of(table: Table, other: Table) -> bool:
    """Whether a row of `table` equals the first of `other` in every column that could be in a key."""
    columns = [
        index
        for index, name in enumerate(table.names)
        if not table.is_nested(index) and (name_keywords.is_id(name) or table.infer_kind(index) != "fraction")
    ]
    return bool(columns) and hash_rows(other.select_rows(np.arange(1)), columns)[0] in hash_rows(table, columns)


def has_disjoint_ids(first: TableOrArray, second: TableOrArray, id_names: str | tuple[str, ...] | None) -> bool:
    if not isinstance(first, Table) or not isinstance(second, Table) or first.names != second.names:
        return False
    if _has_first_row_of(first, second):
        return False
    if id_names:
        key = find_named_key(first, as_tuple(id_names))
    elif (id_index := find_label_id_column(first, (), None)) is not None:
        key = (id_index,)
    else:
        key = find_compound_key(first, list_row_attributes(first, ()))
    if not key:
        return False
    first_hashes, second_hashes = (hash_columns(normalize_columns(read_ids(table, key))) for table in (first, second))
    return not second_hashes.is_in(first_hashes.implode()).any()


def find_file_groups(paths: Sequence[Path], options: LabelOptions, reader: FileReader) -> list[FileGroup]:
    """Files are folds if their names say so, or if they differ only in a number and the first two share no id."""

    def are_disjoint(first: Path, second: Path) -> bool:
        with suppress(InputError):  # The error is reported when the file is read as a candidate.
            return has_disjoint_ids(reader.preview_file(first), reader.preview_file(second), options.id)
        return False

    return group_fold_files(paths, are_disjoint)


def _order_by_fold_column(parts: Sequence[TableOrArray], origin: str, label_table: LabelTable) -> TableOrArray:
    """Without ids, each file holds its fold's rows in the labels' order."""
    folds = label_table.labels.folds
    if folds is None or [len(part) for part in parts] != np.bincount(folds).tolist():
        raise InputError(
            f"{origin} has no ids, so its rows cannot be aligned with {label_table.origin}. Save ids in both, "
            f"or name the labels' fold column with {format_option('fold')}. Fold sizes must equal the files' sizes."
        )
    order = np.argsort(np.argsort(folds, kind="stable"))
    concatenated = _concatenate_folds(parts, origin)
    if isinstance(concatenated, Table):
        column_indices = [
            column_index
            for column_index in range(len(concatenated.names))
            if column_index != find_index_column(concatenated)
        ]
        names, columns = (
            tuple(concatenated.names[column_index] for column_index in column_indices),
            [concatenated.columns[column_index].gather(order) for column_index in column_indices],
        )
        return Table(origin, names, columns, concatenated.has_header)
    return concatenated[order]


def _concatenate_folds(parts: Sequence[TableOrArray], origin: str) -> TableOrArray:
    tables = [part for part in parts if isinstance(part, Table)]
    if len(tables) == len(parts):
        return concatenate_tables(tables, origin)
    try:
        return np.concatenate([part for part in parts if not isinstance(part, Table)])
    except (ValueError, TypeError):
        raise InputError(f"{origin} has arrays of different shapes.") from None


def _can_align_rows(concatenated: TableOrArray, label_table: LabelTable) -> bool:
    if not isinstance(concatenated, Table):
        return False
    if label_table.layout.own_labels or join_rows(
        label_table.make_row_source(concatenated), label_table.row_source, allow_absent=True
    ):
        return True
    index = find_index_column(concatenated)
    return index is not None and not concatenated.columns[index].is_duplicated().any()


def open_file_group(
    group: FileGroup,
    reader: FileReader,
    *,
    verbatim: bool = False,
    rows: int | None = None,
    label_table: LabelTable | None = None,
) -> TableOrArray:
    """Read all rows of a candidate. With `label_table`, reject folds whose rows cannot be aligned with the labels."""
    if len(group) == 1:
        return reader.read_file(get_held_out_path(group[0]), verbatim=verbatim, rows=rows)
    origin = format_group_origin(group)
    parts = [reader.read_file(path, verbatim=True) for path in group]
    concatenated = _concatenate_folds(parts, origin)
    if label_table is None:
        return concatenated
    if all(len(part) == len(label_table.labels) for part in parts):
        for part in parts:  # Separate models look like folds if one has wrong ids, so report that error first.
            if isinstance(part, Table):
                join_rows(label_table.make_row_source(part), label_table.row_source)
        raise InputError(
            f"{origin} has every row in each fold's file, so its predictions are not out of fold. If these "
            "files are different models, name them without the word `fold`."
        )
    return (
        concatenated
        if _can_align_rows(concatenated, label_table)
        else _order_by_fold_column(parts, origin, label_table)
    )
