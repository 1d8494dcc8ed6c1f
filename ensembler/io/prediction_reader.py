"""The steps of `load_pool` that prediction files and in-memory predictions share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.options import (
    LabelOptions,
    SubmissionOptions,
    ValueOptions,
    as_tuple,
    format_option,
    to_scalar_or_tuple,
)
from ensembler.data.pool import Array, MetricRequirements, Pool
from ensembler.errors import InputError
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.coverage import Coverage, fill_unpredicted_rows
from ensembler.io.dataset import CandidateInfo
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.pool_loader import PoolReader, ValidationResult, update_layout
from ensembler.io.predictions import AlignedCandidate, Conversions
from ensembler.io.tabular.candidate_columns import extract_models
from ensembler.io.tabular.class_votes import VOTE_RULE
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.quantile_columns import apply_quantile_levels
from ensembler.io.tabular.sample_metadata import SAMPLE_METADATA_COLUMNS
from ensembler.io.tabular.stacked_rows import ColumnNames, StackedRows, find_stacked_rows
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.unpredicted_rows import find_shared_zero_rows
from ensembler.utils.messages import format_list

if TYPE_CHECKING:
    import polars as pl

_MIN_LARGEST_CLASS_COUNT = 10
"""A label that occurs once is reported only if another class has this many rows."""
_MAX_DISTINCT_LABELS_BY_TASK = {"regression": 50, "multiclass": 2}
"""With at most this many distinct integer labels, the task that a metric forced may be wrong."""


def _find_singleton_label_errors(label_table: LabelTable) -> Iterator[str]:
    """If no candidate fits the classes, the cause may be a label that occurs only once."""
    if label_table.labels.task == "multiclass":
        class_counts = np.bincount(label_table.labels.y)
        if (class_counts == 1).sum() == 1 and class_counts.max() >= _MIN_LARGEST_CLASS_COUNT:
            row = int(np.argmax(class_counts[label_table.labels.y] == 1))
            label = label_table.labels.classes[label_table.labels.y[row]]
            yield (
                f"{label_table.origin} has the label {label!r} only in row "
                f"{row + 1:,}. If that is a typo or a totals row, correct it."
            )


def _find_forced_task_errors(label_table: LabelTable) -> Iterator[str]:
    """If no candidate fits, the metric may have forced regression on classes, or multiclass on two classes."""
    y, task = label_table.labels.y, label_table.labels.task
    has_few_values = len(np.unique(y)) <= _MAX_DISTINCT_LABELS_BY_TASK.get(task, 0)
    if label_table.metric and has_few_values and np.array_equal(y, np.rint(y)):
        yield f"The metric {label_table.metric!r} makes this a {task} task. If it is not one, choose another metric."


def _find_label_source_errors(invalid: Sequence[AlignedCandidate], label_table: LabelTable) -> Iterator[str]:
    """The labels come from one candidate, so they lack the rows that only others predict."""
    row_counts = [aligned.candidate.row_count for aligned in invalid if not aligned.candidate.part]
    if label_table.layout.own_labels and label_table.id_index and max(row_counts, default=0) > len(label_table.labels):
        yield (
            f"The labels were read from {label_table.origin}. If other candidates predict more rows, give a file with "
            f"the labels of all rows with {format_option('labels')}."
        )


def _build_context(
    candidates: Sequence[AlignedCandidate], label_table: LabelTable, options: LabelOptions
) -> PoolContext:
    values = [aligned.values for aligned in candidates if aligned.values is not None]
    return PoolContext([aligned.candidate for aligned in candidates], values, label_table, options)


def _mark_shared_zero_rows(context: PoolContext) -> list[AlignedCandidate] | None:
    """Replace the zeros that fill the same rows of every candidate by NaN. Return None if there are none."""
    if any(info.is_partial for info in context.candidates):
        return None
    if (is_filler := find_shared_zero_rows(replace(context, row_mask=context.label_table.is_labeled))) is None:
        return None
    return [
        AlignedCandidate(replace(info, is_partial=True), np.where(is_filler, np.nan, values.T).T)
        for info, values in zip(context.candidates, context.values, strict=True)
    ]


class PredictionReader(PoolReader[AlignedCandidate]):
    def __init__(
        self,
        label_options: LabelOptions,
        value_options: ValueOptions,
        submission: SubmissionOptions,
        requirements: MetricRequirements | None,
        metadata: Mapping[str, TableOrArray],
    ) -> None:
        super().__init__(submission, as_tuple(value_options.exclude))
        self._label_options, self._value_options = label_options, value_options
        self._requirements, self._metadata = requirements, metadata
        self._conversions = Conversions(value_options.logits, value_options.log1p)

    @abstractmethod
    def _open_candidate(self, candidate: CandidateInfo, label_table: LabelTable) -> TableOrArray: ...

    def _find_stacked_rows(self, data: TableOrArray | None, reference: RowSource | None = None) -> StackedRows | None:
        options = self._label_options
        names = ColumnNames(as_tuple(options.id), as_tuple(self._value_options.model_column), as_tuple(options.target))
        return find_stacked_rows(data, names, reference)

    def _read_label_table(self, data: TableOrArray, origin: str, first_candidate: TableOrArray | None) -> LabelTable:
        """Read the labels from `data`, which may be `first_candidate`. Either may stack models or repeats."""
        options, value_options, requirements = self._label_options, self._value_options, self._requirements
        may_read_metadata = any(getattr(options, field) for field in SAMPLE_METADATA_COLUMNS) or (
            requirements and requirements.columns
        )
        if data is first_candidate:
            if stacked := self._find_stacked_rows(data):
                data = first_candidate = stacked.select_distinct_rows()
                options = options.model_copy(update={"id": options.id or to_scalar_or_tuple(stacked.key)})
        elif (
            isinstance(first_candidate, Table)
            and may_read_metadata
            and len(first_candidate) > (len(data) if isinstance(data, Table) or data.ndim else 0)
        ):
            if stacked := self._find_stacked_rows(first_candidate, RowSource.from_data(data, origin)):
                first_candidate = stacked.select_distinct_rows()
        elif value_options.wide and isinstance(first_candidate, np.ndarray) and first_candidate.ndim > 1:
            first_candidate = first_candidate[0] if first_candidate.ndim == 3 else first_candidate[:, 0]
        label_table = read_label_table(
            data,
            origin,
            options,
            first_candidate,
            requirements,
            value_options.classes,
            self._metadata,
            allow_missing=True,
            has_predictions=True,
        )
        label_table = update_layout(
            label_table,
            pred=as_tuple(value_options.pred),
            wide=value_options.wide,
            scale=value_options.scale,
            model_columns=as_tuple(value_options.model_column),
        )
        if value_options.log1p and label_table.layout.is_classification:
            raise InputError(f"{format_option('log1p')} is for regression, but this task is {label_table.labels.task}.")
        if requirements and requirements.quantiles is not None and label_table.labels.task == "regression":
            labels, layout = apply_quantile_levels(
                label_table.labels, label_table.layout, requirements.quantiles, first_candidate
            )
            return replace(label_table, labels=labels, layout=layout)
        return label_table

    def _find_violations(self, context: PoolContext) -> list[Violation]:
        coverage, options = Coverage(context), self._value_options
        violations = [] if options.allow_partial else list(coverage.find_violations())
        return violations + ([] if options.confirm_alignment else list(coverage.apply_pool_rules()))

    def _make_result(
        self,
        usable: Sequence[AlignedCandidate],
        label_table: LabelTable,
        errors: Sequence[str],
        notes: Sequence[str] = (),
    ) -> ValidationResult[AlignedCandidate]:
        is_predicted = None
        if all(aligned.candidate.is_partial for aligned in usable):
            is_predicted = Coverage(_build_context(usable, label_table, self._label_options)).is_predicted
        return ValidationResult(usable, errors, notes, is_predicted)

    def validate_candidates(
        self, candidates: Sequence[AlignedCandidate], label_table: LabelTable
    ) -> ValidationResult[AlignedCandidate]:
        errors: list[str] = []
        usable: list[AlignedCandidate] = []
        invalid: list[AlignedCandidate] = []
        prediction_kind, model_columns = label_table.layout.reads, label_table.layout.model_columns
        for aligned in candidates:
            messages = [
                issue.message for issue in aligned.candidate.issues if prediction_kind not in issue.tolerated_by
            ]
            errors += messages
            (invalid if messages else usable).append(aligned)
        if model_columns and not any(
            aligned.candidate.model_columns or aligned.candidate.part for aligned in candidates
        ):
            raise InputError(
                f"No candidate has {format_list(model_columns)}, which {format_option('model-column')} names."
            )
        if not usable:
            causes = (*_find_singleton_label_errors(label_table), *_find_forced_task_errors(label_table))
            return ValidationResult((), (*causes, *errors))
        errors += _find_label_source_errors(invalid, label_table)
        context, notes = _build_context(usable, label_table, self._label_options), []
        if not self._value_options.confirm_alignment and (marked := _mark_shared_zero_rows(context)):
            usable, context = marked, _build_context(marked, label_table, self._label_options)
            notes.append(
                f"Those rows are 0 in every candidate. To score the zeros, set {format_option('confirm-alignment')}."
            )
        violations = self._find_violations(context)
        errors += [violation.message for violation in violations]
        rejected = {index for violation in violations for index in violation.indices}
        if len(rejected) == len(usable):  # `inspect` still shows the scores of a pool that is rejected as a whole.
            return self._make_result(usable, label_table, errors)
        invalid += [usable[index] for index in sorted(rejected)]
        usable = [aligned for index, aligned in enumerate(usable) if index not in rejected]
        if invalid and self._value_options.skip_invalid:
            names = format_list([aligned.candidate.name for aligned in invalid], 100)
            notes += [f"Left out as invalid: {names}.", *(f"  {error}" for error in errors[:3])]
            return self._make_result(usable, label_table, (), notes)
        if invalid:
            errors[-1] += f" To leave out such candidates, set {format_option('skip-invalid')}."
        return self._make_result(usable, label_table, errors, notes)

    def get_values(self, candidates: Sequence[AlignedCandidate]) -> list[Array]:
        return [aligned.values for aligned in candidates if aligned.values is not None]

    def build_pool(self, candidates: Sequence[AlignedCandidate], rows: Array | None) -> Pool:
        values, infos = self.get_values(candidates), [aligned.candidate for aligned in candidates]
        if rows is not None:  # A range of rows is a view, so a pool that exceeds memory stays on disk.
            selection = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
            values = [array[selection] for array in values]
        return fill_unpredicted_rows(tuple(info.name for info in infos), values, [info.is_partial for info in infos])

    def infer_layout_fields(
        self, candidates: Sequence[AlignedCandidate], label_table: LabelTable
    ) -> Mapping[str, object]:
        infos = [aligned.candidate for aligned in candidates]
        single_columns = {info.prediction_columns[0] for info in infos if len(info.prediction_columns) == 1}
        return {
            "columns": tuple(sorted(single_columns)),
            "logits": tuple(info.name for info in infos if info.is_from_logits),
            "log1p": tuple(info.name for info in infos if info.is_from_log1p),
            "votes": tuple(info.name for info in infos if info.column_rule == VOTE_RULE),
            "partial": tuple(info.name for info in infos if self._value_options.allow_partial),
            "table_parts": tuple(info.name for info in infos if info.part),
            "model_columns": next((info.model_columns for info in infos if info.model_columns), ()),
            "two_columns": all(info.has_two_columns for info in infos),
            "column_orders": {info.name: info.column_order for info in infos if info.column_order},
        }

    def read_ids(self, loaded: AlignedCandidate, label_table: LabelTable) -> pl.Series:
        info = loaded.candidate
        is_wide = label_table.layout.wide or (bool(info.part) and not info.model_columns)
        layout = label_table.layout.model_copy(update={"wide": is_wide})
        models = extract_models(self._open_candidate(info, label_table), info.origin, layout, label_table.row_source)
        source = models[0].repeats[0].row_source
        return source.read_ids(source.output_key)
