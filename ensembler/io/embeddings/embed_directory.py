"""Reads an output directory of `ensembler embed`: the labels and ids beside its arrays, and its test rows."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from ensembler.io.alignment.id_columns import find_compound_key, find_named_key, list_row_attributes
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import Table
from ensembler.io.tabular.sample_metadata import SAMPLE_METADATA_COLUMNS
from ensembler.io.writers import escape_formula

EMBED_RECORD_FILE = "embeddings.json"


def find_labels_file(directory: Path) -> Path | None:
    return path if (directory / EMBED_RECORD_FILE).is_file() and (path := directory / "labels.csv").is_file() else None


def find_id_file(directory: Path) -> Path | None:
    """Return the table whose first column has the ids of the arrays in `directory`."""
    return find_labels_file(directory) or (path if (path := directory / "ids.csv").is_file() else None)


def read_recorded_ids(directory: Path) -> pl.Series | None:
    """The order of the arrays' rows, which holds even if their table has since been sorted."""
    for record, key in ((directory / EMBED_RECORD_FILE, "ids"), (directory.parent / EMBED_RECORD_FILE, "test_ids"))[
        : 1 + (directory.name == "test")
    ]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return pl.Series(list(json.loads(record.read_bytes())[key]), dtype=pl.String)
    return None


def read_row_source(directory: Path, id_names: Sequence[str]) -> RowSource | None:
    """The ids of the arrays in `directory`, if a table beside them has any. `id_names` may name its key."""
    if (path := find_id_file(directory)) is None:
        return None
    table = read_embed_table(path)
    first = next((index for index, name in enumerate(table.names) if not name_keywords.is_index(name)), 0)
    if (ids := read_recorded_ids(directory)) is not None and len(ids) == len(table):
        return RowSource(table.origin, len(table), Table(table.origin, (table.names[first],), [ids]), (0,))
    key = find_named_key(table, id_names)
    if not key and len(find_compound_key(table, list_row_attributes(table, ()))) < 2:
        key = (first,)
    return RowSource(table.origin, len(table), table, key)


def find_embed_test_files(paths: Collection[Path]) -> set[Path]:
    """Return the `paths` that are in `test/` of an `embed` directory that also contains some of `paths`."""
    test_directories = {
        directory / "test" for directory in {path.parent for path in paths} if (directory / EMBED_RECORD_FILE).is_file()
    }
    return {path for path in paths if path.parent in test_directories}


def _decode_cell(cell: str) -> str:
    return cell[1:] if cell and escape_formula(cell[1:]) == cell else cell


def read_embed_table(path: Path) -> Table:
    """Read the table, and undo `escape_formula`."""
    table = FileReader().read_file(path, verbatim=True)
    assert isinstance(table, Table)
    columns = [
        pl.Series(map(_decode_cell, table.read_text(index)), dtype=pl.String) for index in range(len(table.names))
    ]
    return replace(table, names=tuple(map(_decode_cell, table.names)), columns=columns)


def find_metadata_columns(table: Table) -> dict[str, int]:
    """Return the indices of weights, groups, folds and times. A name that a label column has is suffixed with `_`."""
    return {
        name.removesuffix("_"): index
        for index, name in enumerate(table.names)
        if index > 1 and _is_metadata_column(name)
    }


def _is_metadata_column(name: str) -> bool:
    return name.removesuffix("_") in SAMPLE_METADATA_COLUMNS


def get_target_names(table: Table) -> tuple[str, ...]:
    return tuple(
        name
        for index, name in enumerate(table.names)
        if index > 0 and index not in find_metadata_columns(table).values()
    )
