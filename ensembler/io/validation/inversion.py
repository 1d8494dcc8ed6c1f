"""Predictions that fall where the labels rise, such as the probability of the negative class."""

from collections.abc import Iterator

import numpy as np

from ensembler.data.options import format_option
from ensembler.io.tabular.label_encoding import parse_number
from ensembler.io.validation.column_order import describe_column_remedy
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.statistics import take_columns

_INVERTED_Z_SCORE = -4.0
_SUSPECT_Z_SCORE = -2.0
"""Enough beside other evidence: a mirrored mean, or class names that do not say which class is positive."""
_MIN_MIRRORED_DISTANCE = 0.2
"""How far from 0.5, on opposite sides, the mean prediction and the positive rate must lie to be mirrored."""
_MAX_FOLD_CONSTANTS = 25
_FOLD_CONSTANT_SLOPE = -1.5


def _is_fold_constant(context: PoolContext, index: int) -> bool:
    """Whether the candidate predicts the training folds' mean, which falls as the held-out fold's mean rises.

    With k folds the labels' slope on such predictions is 1 - k. On an inverted model it is about -1.
    """
    predictions = take_columns(context.values[index], context.uniform_rows)
    if len(np.unique(predictions[0])) > _MAX_FOLD_CONSTANTS:
        return False
    centered = predictions - predictions.mean(axis=1, keepdims=True)
    return bool((centered * context.uniform_targets).sum() < _FOLD_CONSTANT_SLOPE * (centered**2).sum())


def _has_mirrored_mean(context: PoolContext, index: int) -> bool:
    if context.labels.task != "binary":
        return False
    predictions = context.values[index][context.uniform_rows]
    offsets = np.array([predictions.mean(), context.uniform_targets.mean()]) - 0.5
    is_probability = predictions.min() >= 0 and predictions.max() <= 1
    return bool(is_probability and offsets.prod() < 0 and abs(offsets).min() > _MIN_MIRRORED_DISTANCE)


def _find_inverted(context: PoolContext) -> list[int]:
    z_scores = context.associations
    suspects = [
        index for index in np.flatnonzero(z_scores < _SUSPECT_Z_SCORE).tolist() if not _is_fold_constant(context, index)
    ]
    if context.labels.task == "binary" and context.options.positive is None:
        is_conventional = tuple(map(parse_number, context.labels.classes)) in ((0, 1), (-1, 1))
        single_column = [index for index in suspects if not context.candidates[index].has_two_columns]
        single_column_count = sum(not candidate.has_two_columns for candidate in context.candidates)
        if not is_conventional and 2 * len(single_column) > single_column_count:
            return suspects
    threshold = -np.sqrt(_INVERTED_Z_SCORE**2 + np.log(len(z_scores)))  # A large pool has more outliers.
    return [index for index in suspects if z_scores[index] < threshold or _has_mirrored_mean(context, index)]


def _describe_binary_inversion(context: PoolContext, indices: list[int]) -> str:
    negative, positive = context.labels.classes
    origins = context.describe_candidates(indices)
    if context.candidates[indices[0]].has_two_columns:
        remedy = describe_column_remedy(context, indices, context.label_table.layout.order[::-1])
        return f"In {origins}, the column that was read as {positive!r} is higher for {negative!r}. {remedy}"
    cause = f"The one column of {origins} was read as the probability of {positive!r}, but is higher for {negative!r}."
    single_column = [not candidate.has_two_columns for candidate in context.candidates]
    if (context.associations[single_column] > -_SUSPECT_Z_SCORE).any():
        return f"{cause} Save the probability of {positive!r}, as in the other candidates."
    return f"{cause} Name the class that it is for with {format_option('positive')}."


def check_inversion(context: PoolContext) -> Iterator[Violation]:
    inverted = _find_inverted(context)
    if context.labels.task == "binary":
        for has_two_columns in (False, True):
            if indices := [index for index in inverted if context.candidates[index].has_two_columns == has_two_columns]:
                yield Violation(_describe_binary_inversion(context, indices), tuple(indices))
    elif inverted:
        yield Violation(
            f"The predictions of {context.describe_candidates(inverted)} fall where the labels rise. Check their "
            "sign, the order of their columns, and that they are not errors, distances or complements.",
            tuple(inverted),
        )
