"""Loads the labels of an embedding pool: from `y`, a labels file, an `embed` directory, or the first table."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ensembler.data.options import LabelOptions, as_tuple, format_option
from ensembler.data.pool import Array, Labels, MetricRequirements
from ensembler.errors import InputError
from ensembler.io.alignment.row_matching import join_rows
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.embeddings.reader import as_optional_path
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.memory_loader import to_table_or_array
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.sample_metadata import (
    SAMPLE_METADATA_COLUMNS,
    read_metadata_column,
    with_sample_metadata,
    with_split_columns,
)


def _open_table(value: Any, origin: str) -> Table | None:
    data = to_table_or_array(as_optional_path(value) or value, origin)
    return data if isinstance(data, Table) else None


def _drop_feature_columns(table: Table, options: LabelOptions) -> Table | None:
    """Keep the columns that describe the rows, since features would be mistaken for class probabilities."""
    requested_indices = {
        table.find_column(name)
        for field in ("id", *SAMPLE_METADATA_COLUMNS)
        for name in as_tuple(getattr(options, field))
    }
    indices = [
        column_index
        for column_index in range(len(table.names))
        if column_index in requested_indices
        or not (table.is_nested(column_index) or table.infer_kind(column_index) == "fraction")
    ]
    return replace(table.select_columns(indices), index_levels=()) if indices and table.has_header else None


def _read_inline_labels(
    first_candidate: Any,
    origin: str,
    options: LabelOptions,
    requirements: MetricRequirements,
    metadata: dict[str, TableOrArray],
) -> LabelTable:
    table = _open_table(first_candidate, origin)
    if table is None or not (options.target or any(map(name_keywords.is_label, table.names))):
        raise InputError(
            f"No labels were given, and {origin} holds none. Give a file with {format_option('labels')}, or name a "
            f"column with {format_option('target')}."
        )
    label_table = read_label_table(
        table, table.origin, options, None, requirements, metadata=metadata, allow_missing=True
    )
    return replace(label_table, layout=label_table.layout.model_copy(update={"own_labels": True}))


def _read_embed_labels(
    path: Path, options: LabelOptions, requirements: MetricRequirements, metadata: dict[str, TableOrArray]
) -> LabelTable:
    from ensembler.io.embeddings import embed_directory

    table = embed_directory.read_embed_table(path)
    column_options = {
        "id": options.id or table.names[0],
        "target": options.target or embed_directory.get_target_names(table),
    }
    return read_label_table(
        table, str(path), options.model_copy(update=column_options), None, requirements, metadata=metadata
    )


def _find_embed_labels(first_candidate: Any) -> Path | None:
    if (path := as_optional_path(first_candidate)) is None:
        return None
    from ensembler.io.embeddings import embed_directory

    return embed_directory.find_labels_file(path.parent)


def _read_embed_metadata(path: Path, label_table: LabelTable) -> dict[str, tuple[str, Array]]:
    """The weights, groups, folds and times in the table that `embed` wrote, in the labels' order."""
    from ensembler.io.embeddings import embed_directory

    table = embed_directory.read_embed_table(path)
    reference = label_table.row_source if label_table.id_index else embed_directory.read_row_source(path.parent, ())
    join = join_rows(RowSource(table.origin, len(table), table, (0,)), reference) if reference else None
    rows = slice(None) if join is None or join.order is None else join.order
    return {
        field: (f"{path}: column {table.names[index]!r}", read_metadata_column(field, table, index)[rows])
        for field, index in embed_directory.find_metadata_columns(table).items()
    }


def _get_embed_metadata(labels: Labels) -> dict[str, tuple[str, Array]]:
    columns = {field: getattr(labels, f"{field}s") for field in SAMPLE_METADATA_COLUMNS}
    return {field: (f"The {field}s from `embed`", values) for field, values in columns.items() if values is not None}


def _is_overridden(field: str, labels: Labels, options: LabelOptions) -> bool:
    """Whether this run gives its own column. Folds and times each set the splits, so one replaces the other."""
    if getattr(labels, f"{field}s") is not None or (options.ignore_split_columns and field != "weight"):
        return True
    return field in ("fold", "time") and (labels.folds is not None or labels.times is not None)


def load_embedding_labels(
    y: Any,
    first_candidate: Any,
    origin: str,
    options: LabelOptions,
    requirements: MetricRequirements,
    metadata: dict[str, TableOrArray],
    embed_labels: Labels | None,
) -> LabelTable:
    """`origin` names `first_candidate`. `metadata` has the in-memory weights, groups, folds and times.

    The metadata that `embed` stored, in its directory or in `embed_labels`, applies to labels from any source.
    """
    embed_labels_path = _find_embed_labels(first_candidate)
    label_source = options.path or embed_labels_path if y is None else y
    path = as_optional_path(label_source)
    row_attributes = None
    # Columns that are merely named like folds or groups have a lower priority than explicit ones.
    explicit_options = options.model_copy(update={"ignore_split_columns": True})
    if label_source is None:
        label_table = _read_inline_labels(first_candidate, origin, explicit_options, requirements, metadata)
    elif path and embed_labels_path and path.resolve() == embed_labels_path.resolve():
        label_table = _read_embed_labels(path, explicit_options, requirements, metadata)
    else:
        with suppress(InputError):  # It is reported with the other candidates' errors.
            row_attributes = (table := _open_table(first_candidate, origin)) and _drop_feature_columns(table, options)
        name = str(path or "y")
        label_table = read_label_table(
            to_table_or_array(path or label_source, name),
            name,
            explicit_options,
            row_attributes or None,
            requirements,
            metadata=metadata,
            allow_missing=True,
        )
    embed_metadata = (
        _read_embed_metadata(embed_labels_path, label_table)
        if embed_labels_path
        else _get_embed_metadata(embed_labels)
        if embed_labels
        else {}
    )
    embed_metadata = {
        field: column
        for field, column in embed_metadata.items()
        if not _is_overridden(field, label_table.labels, options)
    }
    label_table = replace(label_table, labels=with_sample_metadata(label_table.labels, embed_metadata))
    return with_split_columns(
        with_split_columns(label_table, label_table.table, options), row_attributes or None, options
    )
