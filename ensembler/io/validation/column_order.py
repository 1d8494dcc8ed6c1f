"""Columns of classes or targets that are in another order than they were read in."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.io.tabular.class_columns import match_class_names
from ensembler.io.validation.assignment import (
    MAX_PERMUTED_COLUMNS,
    find_better_permutation,
    iterate_cycles,
    solve_assignment,
)
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.statistics import SCREENING_ROW_COUNT, encode_labels, sample_rows, take_columns
from ensembler.runtime.threads import map_in_threads
from ensembler.utils.messages import format_list

_MIN_ERROR_RATIO = 2.0
"""By this factor, a permutation must lower the squared error of every target that it moves."""
_MAX_RELATIVE_ERROR = 1.5
"""The squared error that then remains, relative to the target's variance."""


def _find_permutation_by_error(predictions: Array, targets: Array) -> Array | None:
    """Correlated targets have nearly equal z-scores in each other's columns, but not equal squared errors."""
    origin = targets.mean()
    predictions, targets = predictions - origin, targets - origin
    errors = (targets**2).sum(axis=1)[:, None] + (predictions**2).sum(axis=1) - 2 * targets @ predictions.T
    errors = np.maximum(errors / targets.shape[1], np.finfo(float).tiny)
    if (errors.diagonal() < _MIN_ERROR_RATIO * errors.min(axis=1)).all():
        return None
    permutation = solve_assignment(-np.log(errors))
    proposed = errors[np.arange(len(errors)), permutation]
    is_better = (errors.diagonal() > _MIN_ERROR_RATIO * proposed) & (
        proposed < _MAX_RELATIVE_ERROR * targets.var(axis=1)
    )
    return permutation if any(is_better[cycle].all() for cycle in iterate_cycles(permutation)) else None


def _find_permutations(context: PoolContext) -> dict[int, Array]:
    permutations = {}
    if context.labels.task == "multitarget" and context.column_count <= MAX_PERMUTED_COLUMNS:
        rows = sample_rows(context.scored_rows, SCREENING_ROW_COUNT)
        targets = encode_labels(context.labels, rows)
        for index, values in enumerate(context.values):
            if (permutation := _find_permutation_by_error(take_columns(values, rows), targets)) is not None:
                permutations[index] = permutation

    def find_permutation(index: int) -> Array | None:
        targets = context.standardized_targets
        z_scores = targets @ context.standardize_candidate(index).T / np.sqrt(targets.shape[1])
        return find_better_permutation(z_scores, len(context.values))

    suspects = context.column_order_suspects.tolist()
    for index, permutation in zip(suspects, map_in_threads(find_permutation, suspects), strict=True):
        if permutation is not None:
            permutations.setdefault(index, permutation)
    return permutations


def _has_named_columns(context: PoolContext, index: int) -> bool:
    """Whether the names of the columns are those of the classes, which no option overrides."""
    columns = context.candidates[index].prediction_columns
    return any(group.is_complete for group in match_class_names(columns, context.label_table.layout.order))


def describe_column_remedy(context: PoolContext, indices: Sequence[int], order: Sequence[str]) -> str:
    """How to have the candidates at `indices` read with their columns in `order`."""
    layout = context.label_table.layout
    if _has_named_columns(context, indices[0]):
        return "Correct the names of the columns."
    reorder = f"Save the columns in the order {format_list(layout.order, 20)}, or with those names."
    unnamed_count = sum(not _has_named_columns(context, index) for index in range(len(context.candidates)))
    flag = "target" if len(layout.target) > 1 else "classes"
    if flag == "classes" and layout.task not in ("binary", "multiclass"):
        return reorder
    arguments = shlex.join(argument for name in order for argument in (f"--{flag}", name))
    if layout.task == "binary":
        arguments += f" --positive {shlex.quote(layout.classes[1])}"
    if unnamed_count > len(indices):
        return f"{reorder} `{arguments}` would also apply to the other candidates, whose order seems to differ."
    return f"State that order with `{arguments}`: see {format_option(flag)}."


def check_column_order(context: PoolContext) -> Iterator[Violation]:
    classes = context.label_table.layout.classes
    indices_by_order = defaultdict(list)
    for index, permutation in sorted(_find_permutations(context).items()):
        order = tuple(classes[position] for position in np.argsort(permutation))
        indices_by_order[order, _has_named_columns(context, index)].append(index)
    for (order, _), indices in indices_by_order.items():
        yield Violation(
            f"The columns of {context.describe_candidates(indices)} were read as {format_list(classes, 20)}, but "
            f"match the labels far better as {format_list(order, 20)}. "
            + describe_column_remedy(context, indices, order),
            tuple(indices),
        )
