"""Metrics of predicted probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ensembler import Labels, Layout, Metric
from ensembler.extend import Array, MetricRequirements
from ensembler_plugins.metrics.base import (
    CLASSIFICATION_TASKS,
    LOG_LOSS_EPSILON,
    SINGLE_LABEL_TASKS,
    RowMeanMetric,
    get_array_namespace,
    make_likelihood_getter,
    to_one_hot,
)
from ensembler_plugins.metrics.missing_labels import LabelwiseMetric

if TYPE_CHECKING:
    from ensembler import Sweep


class LogLoss(LabelwiseMetric, RowMeanMetric):
    """Cross-entropy, in nats. The labels may be soft."""

    name = "log_loss"
    tasks = CLASSIFICATION_TASKS
    higher_is_better = False
    smooth = True

    @property
    def requirements(self) -> MetricRequirements:
        return replace(super().requirements, accepts_soft_labels=True)

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        return super().bind_labels(labels, layout) if labels.probabilities is None else SoftLogLoss()

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        xp = get_array_namespace(y_pred)
        likelihood = make_likelihood_getter(y_true, y_pred.shape)(y_pred)
        return -xp.log(xp.clip(likelihood, LOG_LOSS_EPSILON, 1 - LOG_LOSS_EPSILON))

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep":
        from ensembler_plugins.sweeps.log_loss import LogLossSweep

        return LogLossSweep(values, labels)


def _compute_cross_entropy(y_true: Any, y_pred: Any) -> Any:
    """Return each row's cross-entropy. Both arguments are `(rows,)` for the positive class, or `(rows, classes)`."""
    xp = get_array_namespace(y_pred)

    def compute_terms(labels: Any, probabilities: Any) -> Any:
        return -labels * xp.log(xp.clip(probabilities, LOG_LOSS_EPSILON, 1 - LOG_LOSS_EPSILON))

    terms = compute_terms(y_true, y_pred)
    return terms.sum(axis=1) if y_pred.ndim > 1 else terms + compute_terms(1 - y_true, 1 - y_pred)


class SoftLogLoss(RowMeanMetric):
    """Cross-entropy against class probabilities, which `LogLoss` becomes on soft labels."""

    name = "log_loss"
    tasks = SINGLE_LABEL_TASKS
    higher_is_better = False
    smooth = True

    @property
    def requirements(self) -> MetricRequirements:
        return replace(super().requirements, accepts_soft_labels=True)

    def encode_targets(self, labels: Labels) -> Array:
        if labels.probabilities is not None:
            return labels.probabilities
        return np.eye(len(labels.classes))[labels.y] if labels.task == "multiclass" else labels.y.astype(np.float64)

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return _compute_cross_entropy(y_true, y_pred)


class KlDivergence(SoftLogLoss):
    """The Kullback-Leibler divergence of the predictions from the labels, in nats. On hard labels, the log loss."""

    name = "kl_divergence"

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return _compute_cross_entropy(y_true, y_pred) - _compute_cross_entropy(y_true, y_true)


class Brier(LabelwiseMetric, RowMeanMetric):
    """The Brier score: the squared error of the probabilities, summed over the classes of a multiclass task."""

    name = "brier"
    tasks = CLASSIFICATION_TASKS
    higher_is_better = False
    smooth = True

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        errors = y_pred - to_one_hot(y_true, y_pred)
        return (
            get_array_namespace(y_pred).einsum("ij,ij->i", errors, errors) if y_true.ndim < y_pred.ndim else errors**2
        )

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep":
        from ensembler_plugins.sweeps.squared_error import SquaredErrorSweep

        column_count = values[0].shape[1] if labels.task == "multiclass" else 1
        return SquaredErrorSweep(values, to_one_hot(labels.y, values[0]), lambda mse, _: column_count * mse)
