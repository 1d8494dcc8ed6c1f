"""Validates one candidate's predictions, and aligns its rows with the labels."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.data.relations import select_rows
from ensembler.errors import InputError
from ensembler.io import duplicate_candidates
from ensembler.io.alignment.id_index import format_id
from ensembler.io.alignment.label_alignment import align_to_labels
from ensembler.io.alignment.label_copies import check_label_columns
from ensembler.io.alignment.row_matching import take_aligned_rows
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.dataset import CandidateInfo, LoadedCandidate, ValidationIssue
from ensembler.io.discovery.file_roles import is_named_as_predictions
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.input_errors import AmbiguousColumnsError, NotAPredictionFileError
from ensembler.io.tabular.candidate_columns import CandidateColumns, ModelColumns, extract_models
from ensembler.io.tabular.class_votes import VOTE_RULE
from ensembler.io.tabular.label_encoding import format_rows
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.table_content import has_prediction_header, is_training_log, list_integer_forecast_columns
from ensembler.io.tabular.value_checks import average_repeats, find_unpredicted_rows, validate_predicted_rows
from ensembler.io.validation.plausibility import is_plausible_prediction
from ensembler.io.validation.rules import validate_candidate
from ensembler.io.validation.scales import compute_expm1_error_ratio
from ensembler.io.validation.statistics import compute_agreement_z_score
from ensembler.utils.messages import format_first_items, pluralize

FINAL_ROW_COUNT = 16
_MAX_EXPM1_ERROR_GROWTH = 2.0
"""With `log1p`, a candidate is already on the labels' scale if `expm1` would multiply its error by this much."""


@dataclass(frozen=True)
class AlignedCandidate(LoadedCandidate):
    """A candidate, and its aligned values if it has any."""

    values: Array | None = None


def format_rows_by_id(source: RowSource, mask: Array) -> str:
    """Describe the rows in `mask`, by id if `source` has ids."""
    if (ids := source.ids) is None:
        return format_rows(mask)
    rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
    return f"{pluralize(len(rows), 'row')} (ids {format_first_items(map(format_id, ids.gather(rows[:5])), len(rows))})"


def make_failed_candidate(candidate: CandidateInfo, error: InputError) -> AlignedCandidate:
    is_unrelated = isinstance(error, NotAPredictionFileError) or (
        isinstance(error, AmbiguousColumnsError) and error.is_unrelated
    )
    return AlignedCandidate(replace(candidate, issues=(ValidationIssue(str(error)),), is_unrelated=is_unrelated))


@dataclass(frozen=True)
class Conversions:
    """How values are converted when they are read."""

    logits: bool = False
    log1p: bool = False
    use_float32: bool = False


def _list_final_rows(order: Array | None, row_count: int) -> tuple[int, ...]:
    if order is None:
        return tuple(range(max(row_count - FINAL_ROW_COUNT, 0), row_count))
    rows = np.flatnonzero(order >= max(row_count - FINAL_ROW_COUNT, 0))
    return tuple(rows[np.argsort(order[rows])].tolist())


def _align_repeat(
    columns: CandidateColumns, label_table: LabelTable, conversions: Conversions, fields: dict[str, Any]
) -> tuple[Array | None, tuple[ValidationIssue, ...]]:
    """Return the aligned values, unless an issue is fatal, and the issues. Add what is found to `fields`."""
    source = columns.row_source
    describe_rows = partial(format_rows_by_id, source)
    fields.update(
        id_columns=source.get_column_names(source.key),
        prediction_columns=columns.column_names,
        column_rule=columns.selection.rule,
    )
    raw_values = columns.read_values(narrow=conversions.use_float32)
    checked = validate_predicted_rows(
        raw_values, columns.origin, label_table.layout, describe_rows, logits=conversions.logits
    )
    fatal_issues = tuple(issue for issue in checked.issues if not issue.tolerated_by)

    def score_agreement(order: Array | None) -> float:
        return compute_agreement_z_score(take_aligned_rows(checked.values, order), label_table.labels)

    alignment = align_to_labels(source, label_table, None if fatal_issues else score_agreement, allow_absent=True)
    fields.update(alignment.candidate_fields)
    if fatal_issues:
        return None, fatal_issues
    order, excluded, issues = alignment.order, {*source.key, *columns.selection.columns}, checked.issues
    if columns.selection.rule == VOTE_RULE:
        message = f"{columns.origin} holds predicted classes, but the metric needs probabilities. Save probabilities."
        issues += (ValidationIssue(message, tolerated_by=("decisions", "scores")),)
    absent_row_count = len(label_table.labels) - source.row_count
    fields.update(
        label_columns=check_label_columns(columns.table, excluded, order, label_table, checked.values, describe_rows),
        column_order=columns.find_column_order(label_table.layout),
        is_from_logits=checked.is_from_logits,
        has_two_columns=checked.has_two_columns,
        is_partial=absent_row_count > 0 or checked.is_unpredicted is not None,
        absent_row_count=absent_row_count,
        final_rows=_list_final_rows(order, source.row_count),
    )
    return take_aligned_rows(checked.values, order), issues


def _select_scored_rows(values: Array, is_partial: bool, label_table: LabelTable) -> tuple[Array, Labels]:
    """Return the predictions and the labels of the rows that have both."""
    mask = label_table.is_labeled
    if is_partial:
        mask = ~find_unpredicted_rows(values) & (True if mask is None else mask)
    return (values, label_table.labels) if mask is None else (values[mask], select_rows(label_table.labels, mask))


def _align_model(
    model: ModelColumns, part: str, label_table: LabelTable, candidate: CandidateInfo, conversions: Conversions
) -> AlignedCandidate:
    """Align and average a candidate's repeats, and apply the candidate rules."""
    # The fields of `CandidateInfo` are set at once, since `replace` takes longer than checking a small array.
    fields: dict[str, Any] = {"part": part, "model_columns": model.model_columns, "repeat_count": len(model.repeats)}
    issues: list[ValidationIssue] = []
    repeats, origin = [], model.repeats[0].origin
    for columns in model.repeats:
        try:
            repeat, repeat_issues = _align_repeat(columns, label_table, conversions, fields)
        except InputError as error:
            return make_failed_candidate(replace(candidate, **fields), error)
        if repeat is None:
            return AlignedCandidate(replace(candidate, **fields, issues=repeat_issues))
        repeats.append(repeat)
        issues += [issue for issue in repeat_issues if issue not in issues]
    values = average_repeats(repeats)
    fields["is_partial"] = fields["is_partial"] and bool(find_unpredicted_rows(values).any())
    if not model.is_last:
        fields["absent_row_count"] = 0
    scored_values, labels = _select_scored_rows(values, fields["is_partial"], label_table)
    if not len(labels):
        message = f"{origin} predicts no row that has a label."
        return make_failed_candidate(replace(candidate, **fields), NotAPredictionFileError(message))
    if conversions.log1p and compute_expm1_error_ratio(scored_values, labels.y) < _MAX_EXPM1_ERROR_GROWTH:
        values, scored_values, fields["is_from_log1p"] = np.expm1(values), np.expm1(scored_values), True
    issues += validate_candidate(scored_values, origin, labels, label_table.layout)
    fingerprint = duplicate_candidates.compute_fingerprint(values)
    return AlignedCandidate(replace(candidate, **fields, fingerprint=fingerprint, issues=tuple(issues)), values)


def _align_models(
    data: TableOrArray, origin: str, label_table: LabelTable, candidate: CandidateInfo, conversions: Conversions
) -> list[AlignedCandidate]:
    models = extract_models(data, origin, label_table.layout, label_table.row_source)
    return [
        _align_model(
            model, model.name if len(models) > 1 or model.model_columns else "", label_table, candidate, conversions
        )
        for model in models
    ]


def _align_inferred_wide_table(
    table: Table, origin: str, label_table: LabelTable, candidate: CandidateInfo, conversions: Conversions
) -> list[AlignedCandidate] | None:
    """Read each column as a candidate, if the values of every float column predict the labels. Otherwise None."""
    layout = label_table.layout.model_copy(update={"wide": True})
    integer_names = list_integer_forecast_columns(table, layout)
    wide_table = replace(label_table, layout=layout.model_copy(update={"columns": integer_names}))
    candidates = []
    for aligned in _align_models(table, origin, wide_table, candidate, conversions):
        info = aligned.candidate
        is_optional = info.prediction_columns[0] in integer_names
        if aligned.values is not None and (
            any(name_keywords.has_word(name, name_keywords.PREDICTION) for name in info.prediction_columns)
            or not info.issues
        ):
            values, labels = _select_scored_rows(aligned.values, info.is_partial, label_table)
            if is_plausible_prediction(values, labels, is_strict=is_optional):
                candidates.append(aligned)
                continue
        if not is_optional:
            return None
    used_names = {*layout.target, *(name for aligned in candidates for name in aligned.candidate.prediction_columns)}
    unused = tuple(
        name
        for index, name in enumerate(table.names)
        if name not in used_names and table.infer_kind(index) == "fraction"
    )
    return [replace(aligned, candidate=replace(aligned.candidate, unused_columns=unused)) for aligned in candidates]


def _describe_table(table: Table, candidate: CandidateInfo, label_table: LabelTable) -> CandidateInfo:
    return replace(
        candidate,
        row_count=len(table),
        has_prediction_header=has_prediction_header(table, label_table.layout),
        header_hash=zlib.crc32(repr(table.names).encode()) if table.has_header and len(table.names) > 1 else 0,
    )


def read_aligned_candidates(
    open_data: Callable[[], TableOrArray],
    origin: str,
    label_table: LabelTable,
    candidate: CandidateInfo,
    conversions: Conversions,
) -> list[AlignedCandidate]:
    """Return the candidates in one table or array. Errors become `issues`, so that all are reported at once."""
    try:
        data = open_data()
        if not isinstance(data, Table):
            return _align_models(data, origin, label_table, candidate, conversions)
        candidate = _describe_table(data, candidate, label_table)
        if not candidate.has_prediction_header and is_training_log(data, label_table.layout):
            raise NotAPredictionFileError(
                f"{origin} is a log or a table of importances: its columns are {data.format_columns()}."
            )
        try:
            return _align_models(data, origin, label_table, candidate, conversions)
        except AmbiguousColumnsError:
            may_be_wide = not label_table.layout.pred and any(map(is_named_as_predictions, candidate.files))
            if may_be_wide and (
                candidates := _align_inferred_wide_table(data, origin, label_table, candidate, conversions)
            ):
                return candidates
            raise
    except InputError as error:
        return [make_failed_candidate(candidate, error)]
