"""Conformal prediction intervals and sets, calibrated on the held-out predictions.

A nonconformity score measures how far a label is from its prediction. If a new row is exchangeable with the held-out
rows, its score is at most their `coverage` quantile with probability `coverage`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array
from ensembler.errors import InputError, RecipeError
from ensembler.io.writers import to_class_probabilities
from ensembler.results.held_out_rows import HeldOutRows

if TYPE_CHECKING:
    import polars as pl

DEFAULT_COVERAGE = 0.9
_LEVEL_TOLERANCE = 1e-12


def compute_intervals(held_out: HeldOutRows, y_pred: Array, coverage: float) -> tuple[Array, Array]:
    """Return the lower and upper bounds for `y_pred`. The score is the absolute residual of each target."""
    radius = _compute_conformal_quantile(np.abs(held_out.labels.y - held_out.predictions), held_out, coverage)
    return y_pred - radius, y_pred + radius


def compute_sets(held_out: HeldOutRows, y_pred: Array, coverage: float) -> Array:
    """Return the mask `(rows, classes)` of the classes in each row's set, in the order of `Labels.classes`.

    The score is the negated probability of the true class, or of a multilabel row's least probable true label.
    """
    labels = held_out.labels
    is_true = labels.y == 1 if labels.task == "multilabel" else labels.y[:, None] == np.arange(len(labels.classes))
    scores = np.where(is_true, -to_class_probabilities(held_out.predictions), -np.inf).max(axis=1)
    return -to_class_probabilities(y_pred) <= _compute_conformal_quantile(scores, held_out, coverage)


def append_conformal_columns(
    table: pl.DataFrame, held_out: HeldOutRows, y_pred: Array, layout: Layout, coverage: float
) -> pl.DataFrame:
    """Add `in_set_CLASS` for each class, or `lower` and `upper` for each target on the scale of the output."""
    import polars as pl

    suffixes = [f"_{name}" for name in layout.classes] or [""]
    if layout.is_classification:
        matrices = {"in_set": compute_sets(held_out, y_pred, coverage)}
    else:
        lower, upper = compute_intervals(held_out, y_pred, coverage)
        matrices = {"lower": lower * layout.submission_scale, "upper": upper * layout.submission_scale}
    for index, suffix in enumerate(suffixes):
        for prefix, matrix in matrices.items():
            name = prefix + suffix
            while name in table.columns:
                name += "_"
            table = table.with_columns(pl.Series(name, matrix.reshape(len(y_pred), -1)[:, index]))
    return table


def _compute_conformal_quantile(scores: Array, held_out: HeldOutRows, coverage: float) -> Array:
    """Return each column's `ceil((n + 1) * coverage)`-th smallest score. With weights, `n` is the effective count."""
    if not 0 < coverage < 1:
        raise RecipeError(f"coverage is {coverage}, expected a fraction between 0 and 1, such as 0.9.")
    sample_weight = held_out.sample_weights
    scores, sample_weight = scores[sample_weight > 0], sample_weight[sample_weight > 0] / sample_weight.sum()
    row_count = 1 / np.square(sample_weight).sum()
    if (level := coverage * (1 + 1 / row_count) - _LEVEL_TOLERANCE) > 1:
        raise InputError(
            f"coverage={coverage} needs at least {coverage / (1 - coverage):,.0f} held-out rows, and the run has the "
            f"equivalent of {row_count:,.0f}. Lower the coverage."
        )
    return np.quantile(scores, level, axis=0, weights=sample_weight, method="inverted_cdf")
