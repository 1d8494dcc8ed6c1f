"""What the pool rules read: the aligned candidates, row samples, and statistics that are computed once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.options import LabelOptions
from ensembler.data.pool import Array, Labels
from ensembler.data.relations import take_rows
from ensembler.io.dataset import CandidateInfo
from ensembler.io.validation.assignment import MAX_PERMUTED_COLUMNS, has_better_column
from ensembler.io.validation.statistics import (
    CONFIRMATION_ROW_COUNT,
    MAX_SAMPLE_CELLS,
    SCREENING_ROW_COUNT,
    compute_association,
    encode_labels,
    sample_rows,
    sample_rows_by_class,
    standardize_and_clip,
    standardize_columns,
    take_columns,
)

if TYPE_CHECKING:
    from ensembler.io.tabular.label_table import LabelTable

_MAX_SHOWN_CANDIDATES = 5
_BATCH_CELLS = 1 << 16
"""Candidates are screened in batches that stay in the processor's cache."""
_SCREENING_COLUMN_Z_SCORE = 1.0
_SCREENING_ROWS_PER_CLASS = 8
"""With fewer, chance makes every candidate of many classes a suspect, and all are measured again."""
_CLEAR_Z_SCORE = 4.0
"""A candidate with this association in the screening sample is not measured again."""


@dataclass(frozen=True)
class Violation:
    """An error message, and the indices of the candidates that it concerns."""

    message: str
    indices: tuple[int, ...]


def get_scored_rows(labels: Labels) -> Array:
    """A row with weight 0 is never scored, so no rule reads it."""
    return np.arange(len(labels)) if labels.weights is None else np.flatnonzero(labels.weights)


@dataclass(frozen=True)
class PoolContext:
    candidates: Sequence[CandidateInfo]
    values: Sequence[Array]
    label_table: LabelTable
    options: LabelOptions
    row_mask: Array | None = None
    """The rows that have a label and every candidate's prediction, if not all do."""

    @property
    def labels(self) -> Labels:
        return self.label_table.labels

    @property
    def column_count(self) -> int:
        return int(self.values[0][0].size)

    @cached_property
    def scored_rows(self) -> Array:
        rows = get_scored_rows(self.labels)
        return rows if self.row_mask is None else rows[self.row_mask[rows]]

    @property
    def _confirmation_size(self) -> int:
        return min(CONFIRMATION_ROW_COUNT, MAX_SAMPLE_CELLS // self.column_count)

    @cached_property
    def screening_rows(self) -> Array:
        return sample_rows(self.scored_rows, SCREENING_ROW_COUNT)

    @property
    def screening_means(self) -> Array:
        """Each candidate's mean over `screening_rows`."""
        return np.concatenate([batch.mean(axis=(1, 2)) for batch in self.iterate_batches(self.screening_rows)])

    @cached_property
    def uniform_rows(self) -> Array:
        return sample_rows(self.scored_rows, self._confirmation_size)

    @cached_property
    def uniform_targets(self) -> Array:
        return encode_labels(self.labels, self.uniform_rows)

    @cached_property
    def stratified_rows(self) -> Array:
        return sample_rows_by_class(self.scored_rows, self.labels, self._confirmation_size)

    @cached_property
    def standardized_targets(self) -> Array:
        """The labels of `stratified_rows`."""
        return self._standardize_targets(self.stratified_rows)

    def _standardize_targets(self, rows: Array) -> Array:
        """The labels of `rows`, negated if the metric takes predictions that fall where they rise."""
        requirements = self.label_table.requirements
        sign = -1 if requirements and requirements.is_inverted else 1
        return standardize_columns(sign * encode_labels(self.labels, rows))

    def describe_candidates(self, indices: Sequence[int]) -> str:
        shown = ", ".join(self.candidates[index].origin for index in indices[:_MAX_SHOWN_CANDIDATES])
        hidden_count = len(indices) - _MAX_SHOWN_CANDIDATES
        return f"{shown} and {hidden_count:,} more" if hidden_count > 0 else shown

    def standardize_candidate(self, index: int) -> Array:
        """A candidate's predictions for `stratified_rows`."""
        return standardize_and_clip(take_columns(self.values[index], self.stratified_rows))

    def iterate_batches(self, rows: Array) -> Iterator[Array]:
        """The `rows` of all candidates, in float64 batches `(candidates, columns, rows)`."""
        batch_size = max(1, _BATCH_CELLS // (len(rows) * self.column_count))
        for start in range(0, len(self.values), batch_size):
            batch = np.stack([take_rows(values, rows) for values in self.values[start : start + batch_size]])
            yield np.ascontiguousarray(batch.reshape(len(batch), len(rows), -1).swapaxes(1, 2), np.float64)

    @cached_property
    def _screening(self) -> tuple[Array, Array]:
        is_permutable = 1 < self.column_count <= MAX_PERMUTED_COLUMNS
        class_row_count = min(_SCREENING_ROWS_PER_CLASS * self.column_count, self._confirmation_size)
        sample_size = max(SCREENING_ROW_COUNT, class_row_count if is_permutable else 0)
        rows = sample_rows_by_class(self.scored_rows, self.labels, sample_size)
        targets = self._standardize_targets(rows)
        associations, suspects = [], []
        for batch in map(standardize_and_clip, self.iterate_batches(rows)):
            associations.append(compute_association(batch, targets))
            suspects.append(
                has_better_column(targets @ batch.swapaxes(1, 2) / np.sqrt(len(rows)), _SCREENING_COLUMN_Z_SCORE)
                if is_permutable
                else np.zeros(len(batch), bool)
            )
        return np.concatenate(associations), np.concatenate(suspects)

    @cached_property
    def associations(self) -> Array:
        """Each candidate's z-score of association with the labels. A clearly positive one is a lower bound."""
        z_scores = self._screening[0].copy()
        for index in np.flatnonzero(z_scores < _CLEAR_Z_SCORE).tolist():
            z_scores[index] = compute_association(self.standardize_candidate(index), self.standardized_targets)
        return z_scores

    @property
    def column_order_suspects(self) -> Array:
        """The candidates for which the screening sample does not confirm the order of the columns."""
        is_suspect = self._screening[1] | (self._screening[0] < _CLEAR_Z_SCORE)
        return np.flatnonzero(is_suspect & (1 < self.column_count <= MAX_PERMUTED_COLUMNS))
