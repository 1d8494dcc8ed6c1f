"""Regression predictions that were saved as logarithms, and quantiles in another order than their levels."""

from collections.abc import Iterator

import numpy as np

from ensembler.data.pool import is_regression_task
from ensembler.data.relations import select_rows, take_rows
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.scales import describe_log1p_scale, is_log1p_scale
from ensembler.io.validation.statistics import take_columns
from ensembler.utils.messages import format_list

_MAX_LOG1P_MEAN_RATIO = 0.8
"""Only a candidate whose mean is below this fraction of the labels' mean is tested."""
_MAX_CROSSING_FRACTION = 0.5
"""Separately fitted quantiles may cross, but the outer two do not in most rows."""


def check_log1p_scale(context: PoolContext) -> Iterator[Violation]:
    if not is_regression_task(context.labels.task) or context.label_table.layout.reads == "scores":
        return
    labels = select_rows(context.labels, context.screening_rows)
    if labels.y.min() < 0 or context.label_table.layout.quantiles:
        return
    for index in np.flatnonzero(context.screening_means < _MAX_LOG1P_MEAN_RATIO * labels.y.mean()).tolist():
        values, labels = (
            take_rows(context.values[index], context.uniform_rows),
            select_rows(context.labels, context.uniform_rows),
        )
        if is_log1p_scale(values, labels):
            yield Violation(f"{context.describe_candidates([index])} {describe_log1p_scale(values, labels)}", (index,))


def check_quantile_order(context: PoolContext) -> Iterator[Violation]:
    levels = context.labels.quantiles
    for index, values in enumerate(context.values if levels else ()):
        lowest, highest = take_columns(values, context.screening_rows)[[np.argmin(levels), np.argmax(levels)]]
        if (lowest > highest).mean() > _MAX_CROSSING_FRACTION:
            yield Violation(
                f"The columns of {context.describe_candidates([index])} were read as the quantiles "
                f"{format_list(levels, 30)}, but the lowest exceeds the highest in most rows. Save them in that order, "
                "or with those names.",
                (index,),
            )
