"""Candidates that predict only some of the labeled rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array, Pool
from ensembler.io.dataset import CandidateInfo
from ensembler.io.tabular.value_checks import find_unpredicted_rows
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.rules import validate_pool
from ensembler.utils.messages import format_list, pluralize

MIN_COVERAGE = 0.5
"""Without `allow_partial`, a candidate must predict this fraction of the rows that any candidate predicts."""
_MIN_FINAL_ROW_COUNT = 3
"""A file that predicts this many of the labels' last rows is a backtest, however few rows it has."""
_MAX_RUN_FRACTION = 0.25
"""Rows are scattered if they form more runs of consecutive rows than this fraction of their number."""
_MAX_REFERENCE_CANDIDATES = 8


class Coverage:
    """The labeled rows that each candidate of a `PoolContext` predicts. Its values have NaN in the others."""

    def __init__(self, context: PoolContext) -> None:
        self._context = context
        is_labeled = context.label_table.is_labeled
        self._is_labeled = np.ones(len(context.labels), bool) if is_labeled is None else is_labeled
        self._groups: dict[bytes, list[int]] = defaultdict(list)
        """The indices of the candidates that share a mask."""
        self._masks: dict[bytes, Array] = {}
        for index, (candidate, values) in enumerate(zip(context.candidates, context.values, strict=True)):
            mask = self._is_labeled & ~find_unpredicted_rows(values) if candidate.is_partial else self._is_labeled
            key = np.packbits(mask).tobytes() if candidate.is_partial and (mask != self._is_labeled).any() else b""
            self._groups[key].append(index)
            self._masks.setdefault(key, mask)
        self.is_predicted: Array = np.logical_or.reduce(list(self._masks.values()))

    def _is_truncated(self, candidate: CandidateInfo, mask: Array) -> bool:
        """Whether the table of `candidate` may have lost a fold's file or its last rows."""
        if not candidate.absent_row_count or not candidate.files:
            return False
        # Rows that no candidate predicts are not among those that it lost, unless it lacks no others.
        is_lost = self.is_predicted & ~mask if (self.is_predicted & ~mask).any() else self._is_labeled & ~mask
        lost_rows, final_rows = np.flatnonzero(is_lost), candidate.final_rows
        other_endings = {
            other.final_rows
            for other in self._context.candidates
            if other.files != candidate.files or other.model_columns
        }
        for ending in (np.flatnonzero(self._is_labeled), *(np.array(rows, np.intp) for rows in other_endings)):
            labeled_rows = ending[self._is_labeled[ending]]
            if len(labeled_rows) and not mask[labeled_rows[-len(lost_rows) :]].any():
                return True
        # In an order of its own, truncation removes scattered rows, and nothing shows where the table should end.
        has_known_order = final_rows == tuple(sorted(final_rows)) or any(
            set(final_rows[-2:]) <= set(rows) for rows in other_endings
        )
        is_scattered = 1 + np.count_nonzero(np.diff(lost_rows) > 1) > _MAX_RUN_FRACTION * len(lost_rows)
        return len(candidate.files) > 1 or bool(is_scattered and not has_known_order)

    def find_violations(self) -> Iterator[Violation]:
        """Yield the candidates that predict few rows or look truncated. Two files that agree are not truncated."""
        context, is_labeled = self._context, self._is_labeled
        for key, indices in self._groups.items():
            if not key:
                continue
            mask, candidates = self._masks[key], [context.candidates[index] for index in indices]
            is_one_file = len({candidate.files or candidate.name for candidate in candidates}) == 1
            is_sparse = mask.sum() < MIN_COVERAGE * self.is_predicted.sum() or (
                is_one_file
                and mask.sum() < MIN_COVERAGE * is_labeled.sum()
                and not mask[is_labeled][-_MIN_FINAL_ROW_COUNT:].all()
            )
            is_truncated = is_one_file and self._is_truncated(
                max(candidates, key=lambda info: info.absent_row_count), mask
            )
            if is_sparse or is_truncated:
                yield Violation(
                    f"{context.describe_candidates(indices)} predicts only {mask.sum():,} of the "
                    f"{pluralize(int(is_labeled.sum()), 'row')} of {context.label_table.origin}"
                    f"{', as if it were truncated or lacked a fold' if is_truncated else ''}. If that is "
                    f"intended, set {format_option('allow-partial')}.",
                    tuple(indices),
                )

    def apply_pool_rules(self) -> Iterator[Violation]:
        """Validate each candidate on its own rows, beside a few candidates that predict those too."""
        context = self._context
        for key, indices in self._groups.items():
            mask = self._masks[key]
            references = [
                index
                for other_key, other_mask in self._masks.items()
                if other_key != key and other_mask[mask].all()
                for index in self._groups[other_key]
            ]
            selected = [*indices, *references[:_MAX_REFERENCE_CANDIDATES]]
            subset = replace(
                context,
                candidates=[context.candidates[index] for index in selected],
                values=[context.values[index] for index in selected],
                row_mask=mask,
            )
            for violation in validate_pool(subset):
                if own_indices := tuple(indices[index] for index in violation.indices if index < len(indices)):
                    yield replace(violation, indices=own_indices)


def fill_unpredicted_rows(names: tuple[str, ...], values: Sequence[Array], may_be_partial: Sequence[bool]) -> Pool:
    """Return a pool in which each NaN row holds the mean of the candidates that predict it."""
    masks = [
        ~find_unpredicted_rows(array) if flag else None for array, flag in zip(values, may_be_partial, strict=True)
    ]
    coverage = [None if mask is None or mask.all() else mask for mask in masks]
    if all(mask is None for mask in coverage):
        return Pool(names, values)
    total, counts = np.zeros(values[0].shape), np.zeros(values[0].shape)
    for array in values:
        total += np.nan_to_num(array)
        counts += ~np.isnan(array)
    means = total / counts
    filled = [
        array if mask is None else np.where(np.isnan(array), means, array).astype(array.dtype)
        for array, mask in zip(values, coverage, strict=True)
    ]
    return Pool(names, filled, coverage)


def describe_coverage(pool: Pool) -> list[str]:
    counts = [
        f"{name} ({mask.sum():,} of {len(mask):,})"
        for name, mask in zip(pool.names, pool.coverage or (), strict=False)
        if mask is not None
    ]
    return (
        [f"Each row is blended over the members that predict it. Partial: {format_list(counts, 20)}."] if counts else []
    )
