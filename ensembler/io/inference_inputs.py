"""Validates the members' inputs for unlabeled rows, and aligns them with each other."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import to_scalar_or_tuple
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.alignment.unlabeled_alignment import RowAligner
from ensembler.io.dataset import InferenceInputs
from ensembler.io.input_errors import collect_input_errors, combine_input_errors
from ensembler.io.predictions import format_rows_by_id
from ensembler.io.tabular.candidate_columns import CandidateColumns
from ensembler.io.tabular.class_votes import VOTE_RULE
from ensembler.io.tabular.label_encoding import format_rows
from ensembler.io.tabular.value_checks import (
    average_repeats,
    find_unpredicted_rows,
    validate_predicted_rows,
    validate_values,
)
from ensembler.runtime.progress import log
from ensembler.utils.messages import format_list

if TYPE_CHECKING:
    from ensembler.io.tabular.submission_template import SubmissionTemplate

_MAX_LISTED_CLASSES = 100


@dataclass(frozen=True)
class MemberInput:
    """One table or array of a member's predictions or embeddings."""

    row_source: RowSource
    read_values: Callable[[], Array]
    """Reads and validates the values."""
    paths: Sequence[Path] = ()


def _check_column_order(columns: CandidateColumns, name: str, layout: Layout) -> None:
    """Unnamed columns may follow the layout's order or the member's own, if the two differ."""
    column_order = layout.column_orders.get(name)
    has_unnamed_columns = len(columns.column_names) < 2 and columns.read_values(new=True).shape[1:] == (
        len(layout.order),
    )
    if column_order and has_unnamed_columns and not layout.stated_order:
        flags = " ".join(f"--classes {shlex.quote(class_name)}" for class_name in column_order[:_MAX_LISTED_CLASSES])
        advice = f", or state their order when you blend, such as {flags} (classes= in Python)"
        raise InputError(
            f"{columns.origin} has no column names, so its columns may be in the order {format_list(layout.order)}, "
            f"or in the order {format_list(column_order)} that {name!r} had out of fold. Give it column names"
            f"{advice if layout.task in ('binary', 'multiclass') else ''}."
        )


def _read_member_predictions(columns: CandidateColumns, name: str, layout: Layout) -> Array:
    if name in layout.column_orders:
        _check_column_order(columns, name, layout)
    describe_rows = partial(format_rows_by_id, columns.row_source)
    if columns.selection.rule == VOTE_RULE and name not in layout.votes:
        raise InputError(
            f"{columns.origin} holds predicted classes, but {name!r} had probabilities out of fold. Save probabilities."
        )
    validate = validate_predicted_rows if name in layout.partial else validate_values
    checked = validate(
        columns.read_values(new=True), columns.origin, layout, describe_rows, logits=False, force=name in layout.logits
    )
    if messages := [issue.message for issue in checked.issues if layout.reads not in issue.tolerated_by]:
        raise InputError(messages[0].partition(" If they are")[0])
    if name not in layout.log1p:
        return checked.values
    with np.errstate(over="ignore"):
        values = np.expm1(checked.values)
    if np.isinf(values).any():
        raise InputError(
            f"{columns.origin} is too large to be log(1 + y), as {name!r} was out of fold. Save both on one scale."
        )
    return np.asarray(values)


def make_prediction_input(
    columns: CandidateColumns, name: str, layout: Layout, paths: Sequence[Path] = ()
) -> MemberInput:
    return MemberInput(columns.row_source, partial(_read_member_predictions, columns, name, layout), paths)


def open_members(
    names: Iterable[str], open_member: Callable[[str], list[MemberInput]], possible_causes: Sequence[str] = ()
) -> dict[str, list[MemberInput]]:
    """Open every member, or raise one error that lists `possible_causes` and all that failed."""
    inputs: dict[str, list[MemberInput]] = {}
    errors: list[str] = []
    for name in names:
        with collect_input_errors(errors):
            inputs[name] = open_member(name)
    if errors:
        raise combine_input_errors([*possible_causes, *errors])
    return inputs


def _check_coverage(values: Sequence[Array], members: Sequence[str], layout: Layout) -> None:
    """Raise `InputError` if no member predicts a row, and log the rows that only some do."""
    masks = {
        name: find_unpredicted_rows(array)
        for name, array in zip(members, values, strict=True)
        if name in layout.partial
    }
    if len(masks) == len(members) and (is_unpredicted := np.all(list(masks.values()), axis=0)).any():
        raise InputError(f"No member ({format_list(members)}) has a prediction for {format_rows(is_unpredicted)}.")
    for name, mask in masks.items():
        if mask.any():
            log.warning("The member %r does not predict %s, so the other members do.", name, format_rows(mask))


def align_members(
    inputs: Mapping[str, Sequence[MemberInput]],
    members: Sequence[str],
    layout: Layout,
    template: SubmissionTemplate | None,
) -> InferenceInputs:
    """Read and align the values of `members`. A member's several inputs, one for each fold, are averaged.

    The rows take the order of `template`, or else of the first of `inputs` with ids, which need not be a member.
    """
    all_inputs = [member_input for folds in inputs.values() for member_input in folds]
    sources = dict.fromkeys(member_input.row_source for member_input in all_inputs)
    complete = {
        member_input.row_source
        for name, folds in inputs.items()
        if name not in layout.partial
        for member_input in folds
    }
    aligner = RowAligner(list(sources), template.row_source if template else None, sources.keys() - complete)
    values: list[Array] = []
    errors: list[str] = []
    for name in members:
        with collect_input_errors(errors):
            folds = [aligner.reorder_rows(fold.read_values(), fold.row_source) for fold in inputs[name]]
            values.append(average_repeats(folds))
    if errors:
        raise combine_input_errors(errors)
    aligner.check_positional_sources()
    _check_coverage(values, members, layout)
    id_name = to_scalar_or_tuple(aligner.id_columns) or (layout.id if isinstance(layout.id, str) else None)
    paths = [path for member_input in all_inputs for path in member_input.paths]
    paths += [Path(template.table.origin)] if template else []
    return InferenceInputs(values, aligner.ids, id_name, template, tuple(dict.fromkeys(paths)))
