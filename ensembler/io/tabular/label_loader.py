"""Loading of the labels from a table or an array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ensembler.data.options import LabelOptions, as_tuple, format_option, to_scalar_or_tuple
from ensembler.data.pool import Array, MetricRequirements
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import find_label_id_column, find_named_key
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.tabular.class_column_rules import infer_candidate_classes
from ensembler.io.tabular.label_encoding import RawTarget, coerce_values, encode_labels, find_missing_cells
from ensembler.io.tabular.label_spelling import merge_label_spellings
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.label_tags import encode_tags, find_tags
from ensembler.io.tabular.sample_metadata import (
    COLUMN_FIELD_PREFIX,
    SAMPLE_METADATA_COLUMNS,
    read_metadata_column,
    with_candidate_metadata,
    with_explicit_metadata,
    with_sample_metadata,
    with_split_columns,
)
from ensembler.io.tabular.target_columns import find_target_columns
from ensembler.utils.messages import format_list, pluralize


@dataclass(frozen=True)
class _Context:
    """The arguments of `read_label_table`."""

    options: LabelOptions
    first_candidate: TableOrArray | None
    requirements: MetricRequirements | None
    classes: Sequence[str] | None
    allow_missing: bool
    has_predictions: bool

    @property
    def may_be_multilabel(self) -> bool:
        is_supported = self.requirements is None or "multilabel" in self.requirements.tasks
        return is_supported and self.options.task in (None, "multilabel")


def _read_target(table: Table, targets: list[int], requirements: MetricRequirements | None) -> RawTarget:
    columns = [table.read_values(index) for index in targets]
    may_classify = requirements is not None and not requirements.tasks.isdisjoint(("binary", "multiclass"))
    if table.origin == "y" and may_classify and len(targets) == 1 and table.is_text(targets[0]):
        # Text that was passed in Python stays text, even if it looks like numbers.
        columns = [table.read_text(targets[0]).str.strip_chars().replace("", None).to_numpy()]
    names = tuple(table.names[index] for index in targets) if table.has_header else ()
    names = () if names == ("0",) else names  # The header that pandas writes for an unnamed series.
    label_text = table.read_text(targets[0]) if table.is_text(targets[0]) else None
    return RawTarget(
        table.origin,
        columns[0] if len(columns) == 1 else np.stack(columns, axis=1),
        names if columns[0].ndim == 1 else (),
        None if label_text is None else lambda row: label_text[row].strip(),
    )


def _read_table_labels(table: Table, context: _Context) -> LabelTable:
    options, first_candidate, requirements = context.options, context.first_candidate, context.requirements
    candidate_table = first_candidate if isinstance(first_candidate, Table) else None
    requested = {field: name for field in SAMPLE_METADATA_COLUMNS if (name := getattr(options, field))}
    requested |= {
        COLUMN_FIELD_PREFIX + name: name
        for name in (requirements.columns if requirements else ())
        if any(source and source.find_column(name) is not None for source in (table, candidate_table))
    }
    candidate_fields = {
        field: name
        for field, name in requested.items()
        if table.find_column(name) is None
        and candidate_table is not None
        and candidate_table.find_column(name) is not None
    }
    metadata_columns = {
        field: table.require_column(name, field) for field, name in requested.items() if field not in candidate_fields
    }
    key = find_named_key(table, as_tuple(options.id))
    if (
        options.id
        and not key
        and not (candidate_table is not None and find_named_key(candidate_table, as_tuple(options.id)))
    ):
        for name in as_tuple(options.id):
            table.require_column(name, "id")
    excluded = {index for index in (*metadata_columns.values(), *key, *table.index_columns) if index is not None}
    targets = find_target_columns(table, options, excluded, first_candidate)
    if not key:
        non_key_columns = {
            *targets,
            *(index for field, index in metadata_columns.items() if field not in ("group", "time")),
        }
        id_column = find_label_id_column(table, non_key_columns, candidate_table)
        if id_column is not None and not (
            id_column == metadata_columns.get("group") and table.columns[id_column].is_duplicated().any()
        ):
            key = (id_column,)
    row_source = RowSource(table.origin, len(table), table, key, frozenset(targets))
    if key:
        row_source.get_id_index(key)  # Rejects empty and repeated ids.

    target = _read_target(table, targets, requirements)
    label_table = _encode_target(target, row_source, context)
    metadata = {
        field: (f"{table.origin}: column {table.names[index]!r}", read_metadata_column(field, table, index))
        for field, index in metadata_columns.items()
    }
    id_names = tuple(
        table.names[index] for index in key if table.names[index] and (table.has_header or index == table.index)
    )
    ignored = (
        *(table.names[index] for index in metadata_columns.values() if index not in key),
        *candidate_fields.values(),
    )
    inferred = {
        "id": to_scalar_or_tuple(id_names) if key else options.id,
        "own_labels": table is first_candidate,
        "ignored": ignored,
    }
    label_table = replace(label_table, layout=label_table.layout.model_copy(update=inferred))
    label_table = replace(label_table, labels=with_sample_metadata(label_table.labels, metadata))
    return with_candidate_metadata(label_table, candidate_fields, candidate_table) if candidate_table else label_table


def _read_array_labels(array: Array, origin: str, context: _Context) -> LabelTable:
    options = context.options
    if array is context.first_candidate:
        raise InputError(f"No labels were given, and {origin} holds none. Give them with {format_option('labels')}.")
    for field in SAMPLE_METADATA_COLUMNS:
        if name := getattr(options, field):
            raise InputError(f"{origin} is an array, so it has no column {name!r}, which {format_option(field)} names.")
    names = as_tuple(options.target)
    has_name_per_column = len(names) == (array.shape[1] if array.ndim == 2 else 1)
    row_source = RowSource(origin, len(array) if array.ndim else 0)
    label_table = _encode_target(RawTarget(origin, array, names if has_name_per_column else ()), row_source, context)
    return replace(label_table, layout=label_table.layout.model_copy(update={"id": options.id}))


def _encode_target(target: RawTarget, row_source: RowSource, context: _Context) -> LabelTable:
    values = target.values
    if values.ndim not in (1, 2) or not values.size:
        return _encode_complete_target(target, row_source, context)
    is_missing = find_missing_cells(values)
    if values.ndim == 1 and values.dtype.kind in "OU" and context.may_be_multilabel:
        cells = np.where(is_missing, "", values).astype(str)
        if tag_match := find_tags(np.unique(cells).tolist(), context.first_candidate, bool(context.options.task)):
            return _encode_tagged_target(replace(target, values=cells), *tag_match, row_source, context)
    if context.allow_missing and is_missing.any():
        return _encode_incomplete_target(target, is_missing, row_source, context)
    return _encode_complete_target(target, row_source, context)


def _force_multilabel(context: _Context) -> _Context:
    return replace(context, options=context.options.model_copy(update={"task": "multilabel"}))


def _encode_tagged_target(
    target: RawTarget, separator: str, tags: tuple[str, ...], row_source: RowSource, context: _Context
) -> LabelTable:
    """An empty cell is a row without tags."""
    if context.classes and set(context.classes) >= set(tags):
        tags = tuple(context.classes)
    indicators = RawTarget(target.origin, encode_tags(target.values, separator, tags), tags)
    label_table = _encode_complete_target(indicators, row_source, _force_multilabel(context))
    return replace(
        label_table,
        layout=label_table.layout.model_copy(update={"target": target.names, "tag_separator": separator}),
        notes=(f"Each row's labels are joined by {separator!r}: {format_list(tags, 15)}.",),
    )


def _encode_incomplete_target(
    target: RawTarget, is_missing: Array, row_source: RowSource, context: _Context
) -> LabelTable:
    """Mask the missing cells of a multilabel task if the metric can, and mark the other incomplete rows."""
    values, requirements = target.values, context.requirements
    is_labeled, label_mask = np.asarray(~is_missing.reshape(len(values), -1).any(axis=1)), None
    if (
        requirements
        and requirements.accepts_missing_labels
        and context.has_predictions
        and context.may_be_multilabel
        and not is_labeled[~is_missing.reshape(len(values), -1).all(axis=1)].all()
        and np.isin(values[~is_missing], (0, 1)).all()
    ):
        label_mask, values, context = ~is_missing, np.where(is_missing, 0, values), _force_multilabel(context)
        is_labeled = np.asarray(label_mask.any(axis=1))
    if not is_labeled.any():
        raise InputError(f"{target.origin}: a label is missing in every row.")
    # Copies of other rows stand in for the missing labels, which changes neither the classes nor their range.
    rows, get_text = np.arange(len(values)), target.get_label_text
    rows[~is_labeled] = np.resize(rows[is_labeled], np.count_nonzero(~is_labeled))
    filled = replace(target, values=values[rows], get_label_text=get_text and (lambda row: get_text(int(rows[row]))))
    label_table = _encode_complete_target(filled, row_source, context)
    if label_mask is not None:
        note = f"Left out (missing): {pluralize(int(is_missing[is_labeled].sum()), 'cell')} of the labels."
        labels = replace(label_table.labels, label_mask=label_mask)
        label_table = replace(label_table, labels=labels, notes=(*label_table.notes, note))
    return replace(label_table, is_labeled=None if is_labeled.all() else is_labeled)


def _encode_complete_target(target: RawTarget, row_source: RowSource, context: _Context) -> LabelTable:
    options, requirements = context.options, context.requirements
    values = coerce_values(target.values, f"{target.origin}: the label") if target.values.ndim else target.values
    notes = []
    if values.dtype.kind == "U" and values.size:
        values, replaced = merge_label_spellings(values, target.origin, context.classes)
        notes = [f"Labels in another spelling are read as one class: {format_list(replaced)}."] if replaced else []
        target = replace(target, get_label_text=None)
    infer_classes = partial(infer_candidate_classes, context.first_candidate, options)
    labels, layout = encode_labels(
        replace(target, values=values), options, requirements, infer_classes, context.classes
    )
    metric = requirements.metric if requirements and not options.task else None
    return LabelTable(target.origin, labels, layout, row_source, metric, tuple(notes), requirements=requirements)


def read_label_table(
    data: TableOrArray,
    origin: str,
    options: LabelOptions,
    first_candidate: TableOrArray | None,
    requirements: MetricRequirements | None,
    classes: Sequence[str] | None = None,
    metadata: Mapping[str, TableOrArray] | None = None,
    *,
    allow_missing: bool = False,
    has_predictions: bool = False,
) -> LabelTable:
    """Read the labels from `data`. `first_candidate`, which may be `data` itself, helps to infer the columns.

    `metadata` holds weights, groups, folds and times that were passed in Python. With `allow_missing`, the caller
    must leave out the rows that `LabelTable.is_labeled` excludes. Without `has_predictions`, models will be fitted
    to the labels, so no cell is masked.
    """
    if requirements and not has_predictions and (requirements.is_inverted or len(requirements.quantiles or ()) > 1):
        expected = "risk scores (`risk`)" if requirements.is_inverted else "several quantiles (`alpha`)"
        raise InputError(
            f"The metric {requirements.metric!r} is set to take {expected}, but a fitted model predicts the label "
            "itself. Remove that option of the metric."
        )
    context = _Context(options, first_candidate, requirements, classes, allow_missing, has_predictions)
    label_table = (
        _read_table_labels(data, context) if isinstance(data, Table) else _read_array_labels(data, origin, context)
    )
    return with_split_columns(with_explicit_metadata(label_table, metadata or {}), label_table.table, options)
