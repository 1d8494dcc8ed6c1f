"""Reads a training table: its labels, and the role of each other column."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ensembler.columns.leaks import check_leaks
from ensembler.columns.options import TableOptions
from ensembler.columns.roles import FEATURE_ROLES, ColumnProfile, ColumnRoles, infer_column_role
from ensembler.columns.rows import InputRows, open_rows
from ensembler.columns.tabular import read_continuous_values, read_other_cells
from ensembler.data.options import LabelOptions, as_tuple, format_option
from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError, suggest_name
from ensembler.io.alignment.id_columns import find_label_id_column, find_named_key
from ensembler.io.alignment.label_alignment import align_to_labels
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import MISSING_TOKENS, Table
from ensembler.io.memory_loader import to_table_or_array
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.sample_metadata import SAMPLE_METADATA_COLUMNS, with_split_columns
from ensembler.io.tabular.target_columns import find_target_columns
from ensembler.utils.messages import format_list

_METADATA_FIELDS = ("id", *SAMPLE_METADATA_COLUMNS)


@dataclass(frozen=True)
class TrainingTable:
    rows: InputRows
    """In the order of the labels, and including the rows without one."""
    label_table: LabelTable
    roles: ColumnRoles
    test_rows: InputRows | None
    notes: tuple[str, ...]


def _list_named_columns(table: Table) -> list[str]:
    """Return the names that can be features: all but a pandas index and unnamed columns."""
    return list(
        dict.fromkeys(name for index, name in enumerate(table.names) if name and index not in table.index_columns)
    )


def _get_explicit_roles(rows: InputRows, options: TableOptions) -> dict[str, str]:
    table, names = rows.table, _list_named_columns(rows.table)
    roles: dict[str, str] = {}
    for pattern in as_tuple(options.exclude):
        if not (matches := [name for name in names if name == pattern or fnmatchcase(name, pattern)]):
            raise InputError(
                f"{table.origin} has no column {pattern!r}, which {format_option('exclude')} names. "
                f"{suggest_name(pattern, names)}"
            )
        roles |= dict.fromkeys(matches, "excluded")
    for role in FEATURE_ROLES:
        for name in (table.names[table.require_column(name, role)] for name in as_tuple(getattr(options, role))):
            if roles.setdefault(name, role) != role:
                raise InputError(f"{table.origin}: column {name!r} is both {roles[name]} and {role}. Give it one role.")
            if (profile := ColumnProfile(rows, name)).is_nested or profile.is_constant:
                content = "lists" if profile.is_nested else "no two different values"
                raise InputError(f"{table.origin}: column {name!r}, which {format_option(role)} names, has {content}.")
    return roles


def _list_requested_columns(table: Table, options: LabelOptions, fields: Sequence[str]) -> set[int]:
    return {table.require_column(name, field) for field in fields for name in as_tuple(getattr(options, field))}


def _hide_feature_columns(table: Table, hidden_names: Collection[str], options: LabelOptions) -> Table:
    """Return the columns that can describe the rows. Free text would otherwise be taken for an id or a group."""
    names = [name for field in ("target", *_METADATA_FIELDS) for name in as_tuple(getattr(options, field))]
    requested = set(map(table.find_column, names))
    return table.select_columns(
        [index for index, name in enumerate(table.names) if name not in hidden_names or index in requested]
    )


def _read_inline_labels(
    attributes: Table, options: LabelOptions, requirements: MetricRequirements | None
) -> LabelTable:
    """An inferred id column is used only if it is unique, since no other table has to be matched with it."""
    if not attributes.names:
        raise InputError(
            f"{attributes.origin} has no column of labels. Name one with {format_option('target')}, or a file of "
            f"labels with {format_option('labels')}."
        )
    metric_columns = find_named_key(attributes, requirements.columns if requirements else ())
    metadata = {
        *_list_requested_columns(attributes, options, _METADATA_FIELDS),
        *metric_columns,
        *attributes.index_columns,
    }
    targets = find_target_columns(attributes, options, metadata, None)
    if not options.id and (id_index := find_label_id_column(attributes, targets, None)) is not None:
        is_unique = attributes.columns[id_index].drop_nulls().n_unique() == len(attributes)
        metadata |= {id_index} if is_unique else set()
    options = options.model_copy(update={"target": tuple(attributes.names[index] for index in targets)})
    table = attributes.select_columns(sorted({*metadata, *targets}))
    return read_label_table(table, table.origin, options, None, requirements, allow_missing=True)


def _read_labels(
    rows: InputRows, attributes: Table, options: LabelOptions, requirements: MetricRequirements | None
) -> tuple[InputRows, LabelTable]:
    """Return `rows` in the order of the labels, and the labels. `attributes` is `rows` without its known features."""
    if options.path:
        data, known = to_table_or_array(options.path, options.path), attributes if attributes.names else None
        label_table = read_label_table(data, options.path, options, known, requirements, allow_missing=True)
        source = label_table.make_row_source(known) if known else RowSource(attributes.origin, len(rows))
        if (order := align_to_labels(source, label_table, None).order) is not None:
            rows, attributes = rows.take_rows(order), attributes.take_rows(order)
        if not known:
            return rows, label_table
    else:
        label_table = _read_inline_labels(attributes, options, requirements)
    # The rows are aligned, so `attributes` stands in for the labels' table.
    aligned = replace(label_table, row_source=replace(label_table.row_source, table=attributes))
    return rows, replace(with_split_columns(aligned, attributes, options), row_source=label_table.row_source)


def _get_label_roles(table: Table, label_table: LabelTable, options: LabelOptions) -> dict[str, str]:
    """Return the role of each column that the labels use. A later role replaces an earlier one."""
    layout = label_table.layout
    names_by_role = [
        ("group", layout.ignored),
        ("used by the metric", tuple(label_table.labels.columns)),
        ("id", as_tuple(layout.id)),
        *((field, as_tuple(getattr(options, field))) for field in SAMPLE_METADATA_COLUMNS),
        ("target", layout.target),
    ]
    return {
        table.names[index]: role
        for role, names in names_by_role
        for index in map(table.find_column, names)
        if index is not None
    }


def _resolve_role(name: str, role: str, label_role: str | None, options: TableOptions, test: InputRows | None) -> str:
    """Return the final role of a column that no option lists. An image's path can also be its id."""
    if label_role and (label_role, role) != ("id", "image"):
        return label_role
    if role in FEATURE_ROLES and getattr(options, role) is not None:
        return f"not listed in `{role}`"
    if role in FEATURE_ROLES and test and test.table.find_column(name) is None:
        return "not in the test table"
    return role


def _describe_invalid_cells(rows: InputRows, columns: Sequence[str]) -> list[str]:
    """Return a note on the text in columns of numbers or dates, which may be placeholders or typing errors."""
    examples = []
    for column in columns:
        if (kind := ColumnProfile(rows, column).kind) != "category":
            categories = read_other_cells(rows, column, read_continuous_values(rows, column, kind))[0]
            examples += [f"{name!r:.30} in {column}" for name in categories if name not in MISSING_TOKENS][:1]
    return [f"Read as missing (not a plain number or an ISO date): {format_list(examples)}."] if examples else []


def inspect_table(
    options: TableOptions, label_options: LabelOptions, requirements: MetricRequirements | None
) -> TrainingTable:
    """Read the labels and assign a role to every other column, without embedding anything.

    Without a metric's `requirements`, the task is inferred from the labels.
    """
    rows = open_rows(options.path, "The data frame")
    names, explicit = _list_named_columns(rows.table), _get_explicit_roles(rows, options)
    test_rows = None if options.test is None else open_rows(options.test, "The test data frame", names)
    roles = {name: explicit.get(name) or infer_column_role(rows, name) for name in names}

    text_names = [name for name in names if roles[name] == "text" and not name_keywords.is_label(name)]
    image_names = [name for name in names if roles[name] == "image" and not label_options.path]
    attributes = _hide_feature_columns(rows.table, {*explicit, *text_names, *image_names}, label_options)
    rows, label_table = _read_labels(rows, attributes, label_options, requirements)
    label_roles = _get_label_roles(rows.table, label_table, label_options)
    if conflicts := [name for name in explicit if label_roles.get(name) == "target"]:
        raise InputError(
            f"{rows.table.origin}: column {conflicts[0]!r} is the target, so it cannot be {explicit[conflicts[0]]}."
        )
    roles = {
        name: explicit.get(name) or _resolve_role(name, role, label_roles.get(name), options, test_rows)
        for name, role in roles.items()
        if label_roles.get(name) != "target"
    }

    copies, notes = check_leaks(rows, label_table, ColumnRoles(roles).get_columns("text", "tabular"), explicit)
    final_roles = ColumnRoles(roles | dict.fromkeys(copies, "copy of the labels"))
    notes += _describe_invalid_cells(rows, final_roles.tabular)
    return TrainingTable(rows, label_table, final_roles, test_rows, tuple(notes))
