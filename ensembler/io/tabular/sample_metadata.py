"""Sample weights, groups, folds and times: parsing, and alignment to the labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ensembler.data.options import LabelOptions, format_option
from ensembler.data.pool import Array, Labels
from ensembler.errors import InputError
from ensembler.io.alignment.row_matching import find_row_number_order, join_rows
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.tabular.label_encoding import (
    coerce_values,
    encode_categories,
    parse_sample_weights,
)
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.split_columns import infer_split_columns

SAMPLE_METADATA_COLUMNS = ("weight", "group", "fold", "time")
COLUMN_FIELD_PREFIX = "columns."
"""In a mapping of metadata by field, this prefix and a name stand for an entry of `Labels.columns`."""


def format_metadata_argument(field: str) -> str:
    """Return the Python argument that gives `field`, for a message."""
    name = field.removeprefix(COLUMN_FIELD_PREFIX)
    return f"`{field}s`" if name == field else f"`columns[{name!r}]`"


def _parse_times(table: Table, index: int) -> Array:
    values = table.read_values(index)
    if values.dtype.kind != "O" or None in values:
        return values
    text = table.read_text(index).str.strip_chars().str.replace_all("/", "-", literal=True)
    text = text.str.replace(r"^(\d{4}-\d\d)$", "${1}-01")
    if not (is_iso_date := text.str.contains(r"^\d{4}-\d\d?-\d\d?([T ]|$)")).all():
        raise InputError(
            f"{table.origin}: column {table.names[index]!r}, which {format_option('time')} names, has "
            f"{table.read_text(index).filter(~is_iso_date)[0]!r}. Write times as numbers or with the year first, as "
            "2024-01-31."
        )
    return text.str.to_datetime(strict=False, time_zone="UTC").to_numpy()


def read_metadata_column(field: str, table: Table, index: int) -> Array:
    """A column of weights, groups, folds or times."""
    return _parse_times(table, index) if field == "time" else table.read_values(index)


def with_sample_metadata(labels: Labels, metadata: dict[str, tuple[str, Array]]) -> Labels:
    """Attach weights, groups, folds and times. `metadata` maps each field to `(description, values)`."""
    for field, (description, values) in metadata.items():
        if values.shape != (len(labels),):
            raise InputError(f"{description} has the shape {values.shape}, but there are {len(labels):,} labels.")
        if field == "weight":
            labels = replace(labels, weights=parse_sample_weights(values, description))
        elif field.startswith(COLUMN_FIELD_PREFIX):
            column = {field.removeprefix(COLUMN_FIELD_PREFIX): coerce_values(values, description)}
            labels = replace(labels, columns={**labels.columns, **column})
        else:
            labels = replace(labels, **{f"{field}s": encode_categories(values, description)})  # type: ignore[arg-type]
    return labels


def _find_order(
    table: Table, excluded: Collection[int], label_table: LabelTable, allow_absent: bool = False
) -> Array | None:
    """The order that aligns a candidate's table to the labels, by its key or its pandas index."""
    source = label_table.make_row_source(table, excluded)
    if join := join_rows(source, label_table.row_source, allow_absent):
        return join.order
    if not (source.has_informative_index and label_table.table):
        return None
    frame_ids = source.read_ids(source.frame_index_key)
    return (
        label_table.frame_index.find_order(frame_ids, table.origin)
        if label_table.frame_index
        else find_row_number_order(frame_ids)
    )


def with_candidate_metadata(label_table: LabelTable, names: Mapping[str, str], first_candidate: Table) -> LabelTable:
    """Attach the metadata columns that only the first candidate has. `names` maps each field to its column."""
    if not names:
        return label_table
    columns = {field: first_candidate.require_column(name, field) for field, name in names.items()}
    excluded = [index for field, index in columns.items() if field not in ("group", "time")]
    order = _find_order(first_candidate, excluded, label_table, allow_absent=True)
    metadata = {
        field: (
            f"{first_candidate.origin}: column {names[field]!r}",
            read_metadata_column(field, first_candidate, index)[slice(None) if order is None else order],
        )
        for field, index in columns.items()
    }
    has_metadata = None if order is None or order.min() >= 0 else order >= 0
    return replace(label_table, labels=with_sample_metadata(label_table.labels, metadata), has_metadata=has_metadata)


def _align_metadata(field: str, data: TableOrArray, label_table: LabelTable) -> Array:
    origin = format_metadata_argument(field)
    if not isinstance(data, Table):
        return data
    if len(data.names) > 1 + len(data.index_columns):
        raise InputError(f"{origin} must have one column, but it has {data.format_columns()}.")
    values = read_metadata_column(field, data, 0)
    order = None
    if data.index_levels:
        order = _find_order(data, [0], label_table)
    elif data.index is not None and label_table.id_index and data.infer_kind(data.index) == "text":
        order = label_table.id_index.find_order(data.read_text(data.index), origin)
    elif (
        (source := RowSource.from_data(data, origin)).has_informative_index
        and label_table.table
        and len(data) == len(label_table.labels)
    ):
        frame_ids, reference = source.read_ids(source.frame_index_key), label_table.frame_index or label_table.id_index
        order = reference.find_order(frame_ids, origin) if reference else np.argsort(frame_ids.cast(float).to_numpy())
    return values if order is None else values[order]


def with_explicit_metadata(label_table: LabelTable, metadata: Mapping[str, TableOrArray]) -> LabelTable:
    """Attach weights, groups, folds or times passed in Python. A pandas series is aligned by its index."""
    aligned = {
        field: (format_metadata_argument(field), _align_metadata(field, data, label_table))
        for field, data in metadata.items()
    }
    return replace(label_table, labels=with_sample_metadata(label_table.labels, aligned))


def with_split_columns(label_table: LabelTable, table: Table | None, options: LabelOptions) -> LabelTable:
    """Attach the folds and groups that the column names of `table` (the labels' or a candidate's) imply."""
    if table is None or not table.has_header or options.ignore_split_columns or len(table) != len(label_table.labels):
        return label_table
    excluded = [
        index
        for index, name in enumerate(table.names)
        if name in (*label_table.layout.target, *label_table.layout.ignored)
    ]
    labels, names = infer_split_columns(
        label_table.labels,
        table,
        excluded,
        lambda: None if table is label_table.table else _find_order(table, (), label_table),
    )
    if not names:
        return label_table
    description = " and ".join(f"{name!r} as {field}s" for field, name in names.items())
    note = (
        f"Splits follow {description} in {table.origin}. To turn that off, set {format_option('ignore-split-columns')}."
    )
    layout = label_table.layout
    if "group" in names:
        layout = layout.model_copy(update={"ignored": (*layout.ignored, names["group"])})
    return replace(label_table, labels=labels, layout=layout, notes=(*label_table.notes, note))
