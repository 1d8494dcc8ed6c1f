"""The `Metric` base class, and exact scoring in float64 on the host."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

import numpy as np

from ensembler.data.component import Component
from ensembler.data.layout import Layout
from ensembler.data.options import format_option
from ensembler.data.pool import Array, Labels, MetricRequirements, Task
from ensembler.data.relations import encode_values
from ensembler.data.training_loss import TrainingLoss
from ensembler.errors import InputError

if TYPE_CHECKING:
    from ensembler.scoring.sweep import Sweep

FLOAT32_RELATIVE_ERROR = 2e-6
MIN_UNITLESS_MAGNITUDE = 0.5
"""A score without units is assumed to come from terms at least this large, even if it is near 0."""


def _enable_float64() -> AbstractContextManager[object]:
    """Enable float64 in JAX for this thread and context. If JAX is not imported yet, no metric is using it."""
    return import_module("jax").enable_x64(True) if "jax" in sys.modules else nullcontext()


def make_exact_scorer(
    make_scorer: Callable[..., Any], y: Array, y_pred: Array, *extra_args: Array
) -> Callable[[Array], float]:
    with _enable_float64():
        scorer = make_scorer(y, np.asarray(y_pred, np.float64), *extra_args)

    def score_weights(weights: Array) -> float:
        with _enable_float64(), np.errstate(divide="ignore", invalid="ignore"):
            return float(scorer(weights))

    return score_weights


def compute_score(metric: Metric, y: Array, y_pred: Array, sample_weight: Array) -> float:
    return make_exact_scorer(metric.scorer, y, y_pred)(sample_weight)


def make_block_scorer(
    metric: Metric, y: Array, y_pred: Array, sample_weight: Array, blocks: Array
) -> Callable[[Array], float]:
    """Return the exact score as a function of the multiplicity of each resampling block; see `Metric.bundled`."""
    return make_exact_scorer(metric.bundled, y, y_pred, sample_weight, blocks)


def get_metric_groups(labels: Labels) -> Array | None:
    """Return the user's group ids. `labels.groups`, which defines the splits, may also join duplicate rows."""
    return labels.columns.get("groups", labels.groups)


def require_label_columns(metric_name: str, labels: Labels, needs_groups: bool, columns: Sequence[str]) -> None:
    """Raise `InputError` if `labels` lacks the groups or one of the `columns` that a metric reads."""
    if needs_groups and get_metric_groups(labels) is None:
        raise InputError(
            f"The metric {metric_name!r} needs each row's group, such as its query, but no groups are specified. "
            f"Name their column with {format_option('group')}, or pass an array as groups=."
        )
    for name in columns:
        if name not in labels.columns:
            raise InputError(
                f"The metric {metric_name!r} reads the column {name!r}, but the labels have no such column. Add it "
                f"to the table of {format_option('labels')}, or pass an array as columns={{{name!r}: ...}}."
            )


class Metric(Component):
    """Base class of metrics.

    A subclass sets `name`, declares its options as pydantic fields, and implements `score`. The other methods
    are optional. `ensembler.testing.check_component` verifies the contract.

    Attributes:
        tasks: The supported tasks.
        higher_is_better: The direction of the score.
        reads: What the score depends on: "probabilities", the "decisions" derived from them, or "scores" on any scale.
        has_units: Whether the score scales with the target, so that a minimum gain must be relative.
        compiled: Whether `jax.jit` can trace `estimate`. If not, `score` is called once per trial, which is slow.
        smooth: Whether the gradient of `compute_surrogate_score` is informative enough to screen a large pool.
        needs_threshold_tuning: Whether even calibrated probabilities need tuned thresholds, as for macro F1.
        needs_groups: Whether the score depends on the rows' groups; see `split_targets`. Multiplying the weights of
            a group's rows by `n` must then be equivalent to `n` copies of the group, with distinct ids.
        label_columns: The names of other columns of the label table that the score depends on; see `split_targets`.
    """

    tasks: ClassVar[frozenset[Task]] = frozenset(get_args(Task))
    higher_is_better: ClassVar[bool] = True
    reads: ClassVar[Literal["probabilities", "decisions", "scores"]] = "probabilities"
    has_units: ClassVar[bool] = False
    compiled: ClassVar[bool] = True
    smooth: ClassVar[bool] = False
    needs_threshold_tuning: ClassVar[bool] = False
    needs_groups: ClassVar[bool] = False
    label_columns: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def score(self, y: Array, p: Array, w: Array) -> Any:
        """Return the score as a scalar.

        Args:
            y: Labels, `(rows,)` or `(rows, columns)`; see `Labels` and `encode_targets`.
            p: Predictions, `(rows,)` for binary and regression, else `(rows, columns)`; see `Pool`.
            w: Sample weights `(rows,)`. A zero weight must be equivalent to dropping the row. A metric that
                is not `compiled` never receives such rows.
        """

    @property
    def requirements(self) -> MetricRequirements:
        return MetricRequirements(
            self.name, self.tasks, self.reads, needs_groups=self.needs_groups, columns=self.label_columns
        )

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        """Return the metric to use on a loaded dataset. Override it to complete a metric from the data.

        Raises:
            InputError: If `labels` lacks the groups or a column that the metric reads.
        """
        require_label_columns(self.name, labels, self.needs_groups, self.label_columns)
        return self

    def encode_targets(self, labels: Labels) -> Array:
        """Return the `y` that `score` receives, with one entry per row, so that any subset of rows can be scored.

        By default it is `labels.y`. With `needs_groups` or `label_columns`, it is a float64 matrix of `labels.y`,
        the group ids and those columns, in which text is replaced by its index in sorted order.
        """
        columns = [labels.columns[name] for name in self.label_columns]
        columns = [values if values.dtype.kind in "biuf" else encode_values(values) for values in columns]
        if self.needs_groups and (groups := get_metric_groups(labels)) is not None:
            columns.insert(0, groups)
        return np.column_stack([labels.y, *columns]).astype(np.float64) if columns else labels.y

    def split_targets(self, y: Any) -> tuple[Any, ...]:
        """Split the `y` of `score` into the labels, the group ids if `needs_groups`, and each of `label_columns`.

        Group ids are int32 `(rows,)`, from 0. The labels and columns are floats, even if they are class indices.
        """
        if not (column_count := self.needs_groups + len(self.label_columns)):
            return (y,)
        y_true, columns = y[:, :-column_count], [y[:, index] for index in range(-column_count, 0)]
        if self.needs_groups:
            columns[0] = columns[0].astype(np.int32)
        return y_true[:, 0] if y_true.shape[1] == 1 else y_true, *columns

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        """Return the convex loss that `auto` and `stack` minimize. If None, `auto` searches on the metric itself."""
        return None

    def scorer(self, y: Array, p: Array) -> Callable[[Array], Any]:
        """Return `w -> score(y, p, w)`. Override it to share work between bootstrap resamples."""
        if self.compiled:
            return partial(self.score, y, p)
        return lambda w: self.score(y[w > 0], p[w > 0], w[w > 0])

    def bundled(self, y: Array, p: Array, w: Array, blocks: Array) -> Callable[[Array], Any]:
        """Return `counts -> score(y, p, w * counts[blocks])`, for a block bootstrap.

        `blocks` `(rows,)` holds each row's block index, from 0, and `counts` the multiplicity of each block. On
        thousands of rows, a first-order approximation is sufficient if it is exact where all counts are 1.
        """
        scorer = self.scorer(y, p)
        return lambda counts: scorer(w * counts[blocks])

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        """Return `score`, or an approximation, in a form that `jax.jit` can trace in float32."""
        return self.score(y, p, w)

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        """Return the maximum error of `estimate` for a score of magnitude `score` on `row_count` rows."""
        return FLOAT32_RELATIVE_ERROR * (score if self.has_units else max(score, MIN_UNITLESS_MAGNITUDE))

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        """Return a differentiable surrogate of `score`. It is used only if the metric is `smooth`."""
        return self.estimate(y, p, w)

    def sweep(self, values: Sequence[Array], labels: Labels) -> Sweep | None:
        """Return a specialized `Sweep` for the candidates `values` (see `Pool`), or None to use the default."""
        return None

    def undefined(self, labels: Labels, w: Array) -> str | None:
        """Return the reason why the score is undefined on the rows where `w > 0`, or None if it is defined."""
        return None
