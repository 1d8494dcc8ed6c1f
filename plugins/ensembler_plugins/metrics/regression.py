"""Regression metrics. With several targets, each is the mean of the per-target scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from ensembler import Labels, Layout, Metric
from ensembler.errors import InputError
from ensembler.extend import Array, MetricRequirements, Task, TrainingLoss
from ensembler_plugins.metrics.base import (
    REGRESSION_TASKS,
    PrecomputedMetric,
    RowMeanMetric,
    compute_safe_ratio,
    compute_weighted_mean,
    describe_constant_labels,
    get_array_namespace,
)

if TYPE_CHECKING:
    from ensembler import Sweep

QuantileLevel = Annotated[float, Field(gt=0, lt=1)]
MIN_MAPE_DENOMINATOR = 2.0**-52
"""As in scikit-learn. It keeps the error of a zero label finite, so that a sample weight of 0 removes it."""


def _make_centered_sweep(metric: Metric, values: Sequence[Array], labels: Labels) -> "Sweep":
    """A loss depends only on residuals, so it allows one offset per row. Other metrics need one for all rows."""
    from ensembler.extend import JitSweep, find_centering_offset

    offset = find_centering_offset(values)
    if offset is not None and not isinstance(metric, RegressionLoss):
        offset = offset.mean(axis=0)
    return JitSweep(metric, values, labels, offset)


def _make_squared_error_sweep(
    metric: Metric, values: Sequence[Array], labels: Labels, score_from_mse: Callable[[Array, Array], Array]
) -> "Sweep":
    from ensembler_plugins.sweeps.squared_error import SquaredErrorSweep

    if labels.task == "regression":
        return SquaredErrorSweep(values, labels.y, score_from_mse)
    return _make_centered_sweep(metric, values, labels)


def _center_columns(values: Any, sample_weight: Any) -> Any:
    return values - compute_weighted_mean(values, sample_weight)[None]


class RegressionLoss(RowMeanMetric):
    tasks = REGRESSION_TASKS
    higher_is_better = False
    smooth = True


class Mse(RegressionLoss):
    """The mean squared error."""

    name = "mse"
    has_units = True

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return (y_pred - y_true) ** 2

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep":
        return _make_squared_error_sweep(self, values, labels, lambda mse, _: self.transform_means(mse))


class Rmse(Mse):
    """The root mean squared error."""

    name = "rmse"

    def transform_means(self, means: Any) -> Any:
        return means**0.5


class Mae(RegressionLoss):
    """The mean absolute error."""

    name = "mae"
    has_units = True

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return abs(y_pred - y_true)

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return TrainingLoss("pinball")

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep":
        return _make_centered_sweep(self, values, labels)


class Pinball(Mae):
    """The pinball (quantile) loss for the quantile `alpha`, or its mean over several quantiles."""

    name = "pinball"
    alpha: QuantileLevel | Annotated[tuple[QuantileLevel, ...], Field(min_length=1)] = 0.5
    """The quantile level, or one for each prediction column. By default, columns named like `0.1` give their own."""

    @property
    def levels(self) -> tuple[float, ...]:
        return self.alpha if isinstance(self.alpha, tuple) else (self.alpha,)

    @property
    def requirements(self) -> MetricRequirements:
        return replace(super().requirements, quantiles=self.levels if "alpha" in self.model_fields_set else ())

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        if labels.quantiles:
            return self.model_copy(update={"alpha": labels.quantiles})
        if len(self.levels) not in (1, column_count := labels.y[0].size):
            raise InputError(
                f"metric.alpha has {len(self.levels)} quantile levels, but the predictions' column count is "
                f"{column_count}. Give one level for each column."
            )
        return self

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        residuals = y_true - y_pred
        alpha = np.array([self.levels], residuals.dtype) if len(self.levels) > 1 else self.levels[0]
        return get_array_namespace(y_pred).maximum(alpha * residuals, (alpha - 1) * residuals)

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return TrainingLoss("pinball", self.levels[0]) if len(self.levels) == 1 else None


class Rmsle(RegressionLoss):
    """RMSE of `log(1 + value)`. Predictions are clipped to just above -1."""

    name = "rmsle"

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        xp = get_array_namespace(y_pred)
        return xp.log(xp.maximum(1 + y_pred, 1e-9) / (1 + y_true)) ** 2

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return TrainingLoss("squared_log")

    def transform_means(self, means: Any) -> Any:
        return means**0.5

    def undefined(self, labels: Labels, w: Array) -> str | None:
        min_label = labels.y.min()
        return (
            f"a label is {min_label:g}, but log(1 + label) requires labels greater than -1" if min_label <= -1 else None
        )


class Mape(RegressionLoss):
    """The mean absolute percentage error, `|p - y| / |y|`, as a fraction."""

    name = "mape"

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return abs(y_pred - y_true) / get_array_namespace(y_pred).maximum(abs(y_true), MIN_MAPE_DENOMINATOR)

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return None

    def undefined(self, labels: Labels, w: Array) -> str | None:
        has_zero = (labels.y[w > 0] == 0).any()
        return "it divides by a label of 0. Use smape, or give such rows a sample weight of 0" if has_zero else None


class Smape(RegressionLoss):
    """The symmetric mean absolute percentage error, `2 * |p - y| / (|p| + |y|)`, from 0 to 2."""

    name = "smape"

    def score_rows(self, y_true: Any, y_pred: Any) -> Any:
        return 2 * abs(y_pred - y_true) / (abs(y_pred) + abs(y_true) + 1e-18)

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return None


class R2(PrecomputedMetric):
    """The coefficient of determination: the fraction of the label variance that is explained."""

    name = "r2"
    tasks = REGRESSION_TASKS
    smooth = True

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        squared_errors = (p - y) ** 2
        return lambda weights: self._compute_r2(y, compute_weighted_mean(squared_errors, weights), weights).mean()

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep":
        return _make_squared_error_sweep(self, values, labels, partial(self._compute_r2, labels.y))

    def undefined(self, labels: Labels, w: Array) -> str | None:
        return describe_constant_labels(labels, w)

    @staticmethod
    def _compute_r2(y_true: Any, mse: Any, sample_weight: Any) -> Any:
        return 1 - mse / compute_weighted_mean(_center_columns(y_true, sample_weight) ** 2, sample_weight)


class Pearson(PrecomputedMetric):
    """The Pearson correlation coefficient. A constant prediction scores 0."""

    name = "pearson"
    tasks = REGRESSION_TASKS
    reads = "scores"
    smooth = True

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        def score_with_weights(sample_weight: Any) -> Any:
            y_true, y_pred = _center_columns(y, sample_weight), _center_columns(p, sample_weight)
            average = partial(compute_weighted_mean, sample_weight=sample_weight)
            std_product = average(y_true**2) ** 0.5 * average(y_pred**2) ** 0.5
            return compute_safe_ratio(average(y_true * y_pred), std_product).mean()

        return score_with_weights

    def sweep(self, values: Sequence[Array], labels: Labels) -> "Sweep":
        return _make_centered_sweep(self, values, labels)

    def undefined(self, labels: Labels, w: Array) -> str | None:
        return describe_constant_labels(labels, w)
