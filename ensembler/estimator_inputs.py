"""Checks on the estimators' `X` and `y` beyond scikit-learn's input validation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from ensembler.data.layout import Layout
from ensembler.data.pool import Array, Labels
from ensembler.errors import InputError
from ensembler.io.embeddings.label_leaks import find_label_copies
from ensembler.io.validation.label_copies import check_label_copy
from ensembler.utils.messages import format_list

MIN_ROW_COUNT = 50
"""With fewer rows, a column may equal the labels or contradict them by chance."""
MIN_Z_SCORE = 6.0
"""The standard errors by which another column order must outperform the input order."""


def check_index_order(X: Any, y: Any) -> None:
    """Rows are matched by position, so two pandas indexes with the same values must have the same order."""
    if not (hasattr(X, "iloc") and hasattr(y, "iloc")) or X.index.equals(y.index) or len(X) != len(y):
        return
    if X.index.is_unique and y.index.is_unique and X.index.isin(y.index).all():
        raise InputError(
            "X and y have the same index values in different orders, and rows are matched by position. "
            "Pass y.loc[X.index] to match them by index, or y.to_numpy() if the positions are right."
        )


def check_column_order(X: Any, fitted_columns: list[Any] | None) -> None:
    """scikit-learn compares column names only if all are strings."""
    columns = list(getattr(X, "columns", ()))
    if fitted_columns and columns != fitted_columns and set(columns) == set(fitted_columns):
        raise InputError(
            f"X has the columns {format_list(columns)}, but `fit` had them as {format_list(fitted_columns)}."
        )


def check_label_copies(candidates: Mapping[str, Array], labels: Labels, are_features: bool) -> None:
    if len(labels) < MIN_ROW_COUNT:
        return
    layout = Layout(task=labels.task)
    for name, values in candidates.items():
        if find_label_copies(values, labels) if are_features else check_label_copy(values, labels, layout):
            raise InputError(
                f"The candidate {name!r} in X holds the labels themselves, or a function of them, which is target "
                "leakage. Remove it."
            )


def check_class_order(candidates: Mapping[str, Array], y: Array, class_values: Array) -> None:
    """Rejects probabilities that predict the class indices `y` far better with their columns in another order.

    `io.validation.column_order` has a lower threshold, which `confirm_alignment` overrides. This has no override.
    """
    if len(y) < MIN_ROW_COUNT:
        return
    rows, class_count = np.arange(len(y)), len(class_values)
    for name, values in candidates.items():
        y_pred = np.c_[1 - values, values] if values.ndim == 1 else values
        # Centered, so that the class frequencies alone favor no order.
        centered = y_pred - y_pred.mean(axis=0, dtype=np.float64)
        covariance = np.array([np.bincount(y, column, class_count) for column in centered.T]).T
        best_column = linear_sum_assignment(covariance, maximize=True)[1]
        gains = centered[rows, best_column[y]] - centered[rows, y]
        # The best of many permutations gains about one standard error for each class that it moves, by chance.
        threshold = MIN_Z_SCORE + np.sqrt(2 * np.log(class_count) * np.count_nonzero(best_column != range(class_count)))
        if gains.sum() > threshold * np.sqrt((gains**2).sum()):
            expected, inferred = class_values.tolist(), class_values[np.argsort(best_column)].tolist()
            raise InputError(
                f"The candidate {name!r} in X must give the probability of {expected[1]!r}, but seems to give that "
                f"of {expected[0]!r}. Pass 1 minus its values."
                if values.ndim == 1
                else f"The columns of the candidate {name!r} in X must follow `classes_`, {format_list(expected, 20)}, "
                f"but seem to be in the order {format_list(inferred, 20)}. Reorder them."
            )
