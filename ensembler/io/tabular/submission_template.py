"""Parsing of a sample submission: its key, its output columns and their content."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple, format_option, to_scalar_or_tuple
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import find_compound_key, find_key, find_leading_key, list_row_attributes
from ensembler.io.alignment.id_index import IdIndex
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import Table
from ensembler.io.tabular.class_column_rules import find_class_groups
from ensembler.io.tabular.class_columns import ClassColumnGroup
from ensembler.io.tabular.label_encoding import estimate_central_range, find_class_index, parse_number
from ensembler.io.tabular.quantile_columns import select_quantile_columns
from ensembler.io.validation.scales import format_range, has_scale_mismatch
from ensembler.utils.messages import format_list

_MAX_INSPECTED_LABELS = 50

SubmissionContent = Literal["labels", "values", "either"]
"""`either` is for a placeholder such as 0, which could be a label or a probability. The metric then decides."""


@dataclass(frozen=True)
class SubmissionTemplate:
    table: Table
    row_source: RowSource
    output_columns: tuple[int, ...]
    """The columns to fill: one, or one for each of the layout's classes. The others are copied."""
    content: SubmissionContent
    class_names: tuple[str, ...] = ()
    """The template's class names, if it uses `True` and `False` for the labels' 1 and 0, or the reverse."""

    @property
    def id_index(self) -> IdIndex | None:
        return self.row_source.id_index

    @property
    def id_name(self) -> str | tuple[str, ...] | None:
        return to_scalar_or_tuple(self.row_source.get_column_names(self.row_source.key))


def _is_class_column(table: Table, index: int, class_group: ClassColumnGroup) -> bool:
    """Beside bare class names, whole numbers that vary describe the rows and are no further class."""
    kind = table.infer_kind(index)
    return kind == "fraction" or (
        kind == "whole" and (bool(class_group.template) or table.columns[index].n_unique() == 1)
    )


def _find_class_outputs(table: Table, columns: list[int], layout: Layout) -> tuple[int, ...] | None:
    if layout.task == "regression" or len(columns) < 2:
        return None
    if layout.quantiles and (quantile_groups := select_quantile_columns(table, columns, layout)):
        return next(iter(quantile_groups.values()))
    groups = find_class_groups(table, columns, layout.classes)
    if class_group := next((group for group in groups if group.is_complete), None):
        if extra := [index for index, _ in class_group.extra_columns if _is_class_column(table, index, class_group)]:
            raise InputError(
                f"{table.origin} has {table.format_columns(extra)}, which the predictions lack: they have "
                f"{format_list(layout.classes, 20)}."
            )
        return class_group.matched_columns
    return None


def _find_single_output(table: Table, columns: list[int], layout: Layout) -> tuple[int, ...]:
    target = table.find_column(layout.target[0]) if layout.target else None
    named = [
        index
        for index in columns
        if name_keywords.has_word(table.names[index], name_keywords.PREDICTION | name_keywords.LABEL)
    ]
    outputs = [target] if target is not None and target in columns else named or columns
    if len(outputs) == 1 and (layout.tag_separator or layout.task not in ("multilabel", "multitarget")):
        return (outputs[0],)
    expected = [] if layout.task in ("multilabel", "multitarget") else ["one column to fill"]
    expected += [f"a column for each of {format_list(layout.classes, 20)}"] if layout.classes else []
    raise InputError(
        f"{table.origin} has the columns {table.format_columns()}, but needs an id and {' or '.join(expected)}."
    )


def _infer_content(table: Table, outputs: tuple[int, ...], layout: Layout) -> SubmissionContent:
    if not layout.is_classification or (len(outputs) > 1 and layout.task != "multilabel"):
        return "values"
    if (
        layout.task == "multiclass"
        or table.infer_kind(outputs[0]) == "text"
        or (layout.tag_separator and len(outputs) == 1)
    ):
        return "labels"
    numbers = np.concatenate([table.read_numbers(index) for index in outputs])
    if np.isnan(numbers).all():
        return "either"
    if any(table.infer_kind(index) == "fraction" for index in outputs):
        return "values"
    is_integer_text = not table.read_text(outputs[0]).str.contains(".", literal=True).any()
    return "labels" if is_integer_text and np.nanmin(numbers) < np.nanmax(numbers) else "either"


def _infer_class_names(table: Table, column_index: int, layout: Layout) -> tuple[str, ...]:
    """See `SubmissionTemplate.class_names`. One unknown label is a placeholder; several are an error."""
    if layout.task not in ("binary", "multiclass") or layout.ranked > 1:
        return ()
    labels = table.read_text(column_index).str.strip_chars().drop_nulls()
    observed = labels.unique(maintain_order=True).head(_MAX_INSPECTED_LABELS).to_list()
    if (
        len(observed) > 1
        and table.infer_kind(column_index) == "text"
        and all(find_class_index(label, layout.classes) is None for label in observed)
    ):
        raise InputError(
            f"{table.origin} has the labels {format_list(observed)}, but the classes are "
            f"{format_list(layout.classes)}. Give labels that are spelled like the sample's with "
            f"{format_option('labels')}."
        )
    values = [parse_number(name) for name in layout.classes]
    if not observed or set(values) != {0, 1} or parse_number(observed[0]) not in (0, 1):
        return ()
    if observed[0].isalpha() == layout.classes[0].isalpha():
        return ()
    convert_case = str.upper if observed[0].isupper() else str.lower if observed[0].islower() else str
    return tuple(convert_case(str(bool(value))) if observed[0].isalpha() else str(int(bool(value))) for value in values)


def _check_template_scale(table: Table, column_index: int, layout: Layout) -> None:
    if layout.spread is None or table.infer_kind(column_index) == "text":
        return
    values = table.read_numbers(column_index)
    values = values[np.isfinite(values)]
    low, high = (bound * layout.submission_scale for bound in layout.spread)
    # A constant that is smaller than the labels, such as 0 or 1, is only a placeholder.
    if len(values) == 0 or (np.ptp(values) == 0 and abs(values[0]) <= max(1, abs(low), abs(high))):
        return
    if has_scale_mismatch(estimate_central_range(values), (low, high)):
        raise InputError(
            f"{table.origin} has values from {format_range(values)}, but most predictions would lie from {low:.4g} "
            f"to {high:.4g}. Set the factor between them with {format_option('scale')}; if the sample's values "
            "are placeholders, omit the sample submission."
        )


def read_submission_template(path: Path, layout: Layout, reader: FileReader) -> SubmissionTemplate:
    table = reader.read_file(path, verbatim=True)
    if not isinstance(table, Table) or not table.has_header or any(map(table.is_nested, range(len(table.names)))):
        raise InputError(f"{path} must be a plain table with a header, to serve as a sample submission.")
    if len(set(table.names)) < len(table.names):
        raise InputError(f"{path} has two columns with one name: {table.format_columns()}.")
    all_columns = list(range(len(table.names)))
    known_outputs = [
        *(_find_class_outputs(table, all_columns[1:], layout) or ()),
        *filter(None, map(table.find_column, layout.target)),
    ]
    key = find_key(table, [as_tuple(layout.id)], None, known_outputs, new=True)
    if not key and len(table.names) > 1:
        groups = find_class_groups(table, all_columns, layout.classes) if layout.classes else ()
        known_outputs += [index for group in groups if group.is_complete for index in group.matched_columns]
        key = find_leading_key(table, known_outputs)
    # If no output column is known, assume the last column.
    id_columns = key or find_compound_key(table, list_row_attributes(table, known_outputs or all_columns[-1:]))
    columns = [
        index for index in all_columns if index not in id_columns and not name_keywords.is_index(table.names[index])
    ]
    outputs = _find_class_outputs(table, columns, layout) or _find_single_output(table, columns, layout)
    _check_template_scale(table, outputs[0], layout)
    class_names = _infer_class_names(table, outputs[0], layout) if len(outputs) == 1 else ()
    row_source = RowSource(table.origin, len(table), table, key, frozenset(outputs))
    if key:
        row_source.get_id_index(key)  # Rejects empty and repeated ids before the search.
    return SubmissionTemplate(table, row_source, outputs, _infer_content(table, outputs, layout), class_names)
