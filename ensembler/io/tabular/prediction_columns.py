"""Selection of the columns of a table that hold predictions.

The rules apply in this order: `unnamed_columns`, `quantile_columns`, `pred_option`, `class_columns` (see
`class_column_rules`), the tables in `single_column_rules`, then `predicted_class`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import format_option
from ensembler.errors import InputError
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table
from ensembler.io.input_errors import AmbiguousColumnsError, NotAPredictionFileError
from ensembler.io.tabular.array_candidates import count_columns_per_model
from ensembler.io.tabular.class_column_rules import (
    check_not_negative_class,
    make_class_columns_error,
    select_class_groups,
)
from ensembler.io.tabular.class_votes import VOTE_RULE, find_vote_columns
from ensembler.io.tabular.quantile_columns import select_quantile_columns
from ensembler.io.tabular.single_column_rules import apply_single_column_rules
from ensembler.utils.messages import format_list, pluralize

_REPLICATE_WORDS = name_keywords.FOLD | name_keywords.REPEAT


@dataclass(frozen=True)
class ColumnSelection:
    """The columns of one candidate."""

    replicates: tuple[tuple[int, ...], ...]
    """Column indices in `Layout.order`: one tuple, or one per fold or seed."""
    part: str = ""
    """The candidate's name within a wide table."""
    rule: str = ""
    """The name of the rule that selected the columns; empty for an array."""

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(index for replicate in self.replicates for index in replicate)


def _merge_replicates(
    column_sets: Sequence[tuple[tuple[str, ...], tuple[int, ...], str]], rule: str
) -> list[ColumnSelection]:
    """Merge `(words, columns, name)` entries whose words differ only in a fold or seed number."""
    groups: dict[object, list[tuple[tuple[int, ...], str]]] = defaultdict(list)
    for words, columns, name in column_sets:
        stem = name_keywords.strip_replicate_number(words, _REPLICATE_WORDS)
        groups[stem if stem != words else columns].append((columns, name))
    return [
        ColumnSelection(tuple(columns for columns, _ in group), "_".join(map(str, stem)), rule)
        if len(group) > 1 and isinstance(stem, tuple)
        else ColumnSelection((group[0][0],), group[0][1], rule)
        for stem, group in groups.items()
    ]


def _select_class_columns(table: Table, columns: Sequence[int], layout: Layout, rule: str) -> list[ColumnSelection]:
    groups = select_class_groups(table, columns, layout)
    return _merge_replicates(
        [(group.template, group.matched_columns, "_".join(group.template)) for group in groups], rule
    )


def _select_single_columns(table: Table, columns: Sequence[int], rule: str) -> list[ColumnSelection]:
    names = table.names
    return _merge_replicates(
        [(name_keywords.split_keeping_numbers(names[index]), (index,), names[index]) for index in columns], rule
    )


def _select_vote_columns(table: Table, columns: Sequence[int], layout: Layout) -> list[ColumnSelection]:
    matches = find_vote_columns(table, columns, layout)
    return [ColumnSelection(((index,),), table.names[index], VOTE_RULE) for index in matches]


def _select_quantile_columns(table: Table, columns: Sequence[int], layout: Layout) -> list[ColumnSelection]:
    requested = [index for name in layout.pred if (index := table.find_column(name)) is not None]
    groups = select_quantile_columns(table, requested or columns, layout)
    column_sets = [(name_keywords.split_keeping_numbers(stem), group, stem) for stem, group in groups.items()]
    return _merge_replicates(column_sets, "quantile_columns")


def _select_requested_columns(table: Table, layout: Layout, is_unlabeled: bool) -> list[ColumnSelection]:
    """The columns that `pred` names. They may be absent from a test file, which often uses other names."""
    columns = [index for name in layout.pred if (index := table.find_column(name)) is not None]
    if not columns and not is_unlabeled:
        table.require_column(layout.pred[0], "pred")
    if layout.own_labels and not is_unlabeled and any(table.find_column(name) in columns for name in layout.target):
        raise InputError(f"{table.origin}: {format_option('pred')} names the column that holds the labels.")
    rule = "pred_option"
    if columns and layout.task != "regression" and (selections := _select_class_columns(table, columns, layout, rule)):
        return selections
    if columns and len(votes := _select_vote_columns(table, columns, layout)) == len(columns):
        return votes
    if len(columns) == len(layout.order) > 1 and not layout.wide:
        return [ColumnSelection((tuple(columns),), rule=rule)]
    if columns and not layout.is_single_output and not all(map(table.is_nested, columns)):
        raise make_class_columns_error(table, columns, layout)
    return _select_single_columns(table, columns, rule)


def _select_unnamed_columns(table: Table, columns: list[int], layout: Layout) -> list[ColumnSelection]:
    numeric = [index for index in columns if table.infer_kind(index) != "text"] if len(columns) > 1 else columns
    if len(numeric) > 1 and len(table) > 2 and table.infer_kind(numeric[0]) == "whole":
        first_column = table.read_numbers(numeric[0])
        if first_column[0] in (0, 1) and (np.diff(first_column) == 1).all():  # The row numbers that pandas or R wrote.
            numeric = numeric[1:]
    rule = "unnamed_columns"
    if len(numeric) == 1 and (votes := _select_vote_columns(table, numeric, layout)):
        return votes
    if layout.wide and numeric and not any(map(table.is_nested, numeric)):
        width = count_columns_per_model(np.stack([table.read_numbers(index) for index in numeric], axis=1), layout)
        blocks = (tuple(numeric[start : start + width]) for start in range(0, len(numeric), width))
        return [ColumnSelection((block,), str(position), rule) for position, block in enumerate(blocks)]
    return [ColumnSelection((tuple(numeric),), rule=rule)] if numeric else []


def _is_metadata_column(table: Table, index: int) -> bool:
    """Whether the column holds sample weights, ids or fold numbers."""
    name = table.names[index]
    if name_keywords.has_only_words(name, name_keywords.WEIGHT | {"sample"}) or name_keywords.is_id(name):
        return True
    return (
        name_keywords.has_word(name, name_keywords.FOLD)
        and not name_keywords.has_word(name, name_keywords.PREDICTION)
        and table.infer_kind(index) != "fraction"
    )


def _infer_columns(table: Table, columns: list[int], layout: Layout, is_unlabeled: bool) -> list[ColumnSelection]:
    targets = {table.find_column(name) for name in layout.target}
    may_use_target = is_unlabeled or not layout.own_labels
    if layout.task != "regression":
        usable = [index for index in columns if index not in targets or (may_use_target and len(layout.target) > 1)]
        selections = _select_class_columns(table, usable, layout, "class_columns")
        if selections and not (layout.wide and layout.is_single_output):
            return selections
        columns = [index for index in columns if not any(index in selection.columns for selection in selections)]
    else:
        selections, usable = [], columns
    label_like = [index for index in columns if index in targets or name_keywords.is_label(table.names[index])]
    metadata_columns = {index for index in columns if _is_metadata_column(table, index)}
    remaining = [index for index in columns if index not in metadata_columns and index not in label_like]
    label_like = [index for index in label_like if may_use_target or index not in targets]
    if not any(table.infer_kind(index) == "fraction" for index in (*remaining, *label_like)) and (
        votes := _select_vote_columns(table, remaining or label_like, layout)
    ):
        return selections + votes
    if not layout.is_single_output:
        remaining = [index for index in remaining if table.is_nested(index)]
        if not remaining:
            raise make_class_columns_error(table, [index for index in usable if index not in metadata_columns], layout)
    rule, matches = apply_single_column_rules(table, remaining, label_like, layout, is_unlabeled)
    return selections + _select_single_columns(table, matches, rule)


def find_prediction_columns(
    table: Table, key: Sequence[int], layout: Layout, is_unlabeled: bool
) -> list[ColumnSelection]:
    """One selection per candidate in `table`: exactly one unless `layout.wide` is set."""
    excluded = {*key, *table.index_columns, *(table.find_column(name) for name in layout.ignored if table.has_header)}
    columns = [
        index for index, name in enumerate(table.names) if index not in excluded and not name_keywords.is_index(name)
    ]
    if not table.has_header:
        selections = _select_unnamed_columns(table, columns, layout)
    elif layout.quantiles and (quantile_selections := _select_quantile_columns(table, columns, layout)):
        selections = quantile_selections
    elif not (selections := _select_requested_columns(table, layout, is_unlabeled) if layout.pred else []):
        selections = _infer_columns(table, columns, layout, is_unlabeled)
        if layout.task == "binary" and len(selections) == 1 and len(selections[0].columns) == 1:
            check_not_negative_class(table, selections[0].columns[0], layout)
    if not selections:
        for index in columns:
            if name_keywords.has_word(table.names[index], name_keywords.PREDICTION):
                table.read_numbers(index)  # Raises a more specific error for an unparsable cell.
        hint = f"Name one with {format_option('pred')}"
        if layout.own_labels and any(table.find_column(name) is not None for name in layout.target):
            hint += f"; if {layout.target[0]!r} holds predictions, give the labels with {format_option('labels')}"
        raise NotAPredictionFileError(
            f"{table.origin} has no column of predictions among {table.format_columns()}. {hint}."
        )
    if len(selections) > 1 and not layout.wide:
        columns = [index for selection in selections for index in selection.columns]
        order_hint = f", or two in the order {format_list(layout.order)}," if layout.task == "binary" else ""
        has_predictions = any(name_keywords.has_word(table.names[index], name_keywords.PREDICTION) for index in columns)
        raise AmbiguousColumnsError(
            f"{table.origin} has {pluralize(len(columns), 'column')} that could be its predictions: "
            f"{table.format_columns(columns)}. Name the right one{order_hint} with {format_option('pred')}, "
            f"or make each a candidate with {format_option('wide')}.",
            is_unrelated=not has_predictions,
        )
    return selections
