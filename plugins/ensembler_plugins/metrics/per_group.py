"""Any metric, computed within each group and averaged over the groups."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pydantic import field_validator

from ensembler import Function, Labels, Layout, Metric
from ensembler.extend import Array, MetricRequirements, get_metric_groups, make_function_metric, select_rows
from ensembler_plugins.metrics.group_mean import GroupMeanMetric
from ensembler_plugins.metrics.wrapper import WrapperMetric

MAX_PADDING_RATIO = 3
"""A bucket holds the groups whose size is within this factor of its largest group's."""


@dataclass(frozen=True, eq=False)
class _PaddedLayout:
    """Assigns each row a slot in a few padded matrices (buckets) with one group per row, for `jax.vmap`."""

    group_offsets: Array
    """By group id, its first slot, or -1 if the wrapped metric is undefined on the group."""
    bucket_shapes: tuple[tuple[int, int], ...]
    target_shape: tuple[int, ...]
    """The shape of one row of the wrapped metric's targets."""
    has_class_indices: bool

    @classmethod
    def from_sizes(cls, sizes: Array, targets: Array) -> Self:
        """`sizes` holds each group's row count, or 0 to exclude it."""
        offsets, shapes, slot_count = np.full(len(sizes), -1), [], 0
        while width := int(sizes.max()):
            members = np.flatnonzero(MAX_PADDING_RATIO * sizes > width)
            offsets[members] = slot_count + width * np.arange(len(members))
            shapes.append((len(members), width))
            slot_count += len(members) * width
            sizes = np.where(offsets < 0, sizes, 0)
        return cls(offsets, tuple(shapes), targets.shape[1:], targets.dtype.kind == "i")


def _split_rows_by_group(groups: Array, rows: Array) -> list[Array]:
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []


class PerGroup(WrapperMetric, GroupMeanMetric):
    """The mean over the groups of another `metric`, without the groups on which that is undefined."""

    name = "per_group"

    _layout: _PaddedLayout | None = None

    @field_validator("metric", mode="before")
    @classmethod
    def _wrap_function(cls, value: Any) -> Any:
        return make_function_metric(value) if isinstance(value, Function) or callable(value) else value

    @property
    def requirements(self) -> MetricRequirements:
        return replace(self.metric.requirements, needs_groups=True)

    @property
    def padded_layout(self) -> _PaddedLayout:
        if self._layout is None:
            raise TypeError(f"Call bind_labels on the metric {self.name!r} before scoring.")
        return self._layout

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        super().bind_labels(labels, layout)
        metric, groups = self.metric.bind_labels(labels, layout), np.asarray(get_metric_groups(labels))
        sample_weight, sizes = np.ones(len(labels)) if labels.weights is None else labels.weights, np.bincount(groups)
        for rows in _split_rows_by_group(groups, np.arange(len(labels))):
            if not sample_weight[rows].any() or metric.undefined(select_rows(labels, rows), sample_weight[rows]):
                sizes[groups[rows[0]]] = 0
        bound = self.model_copy(update={"metric": metric})
        bound._layout = _PaddedLayout.from_sizes(sizes, metric.encode_targets(labels))
        return bound

    def encode_targets(self, labels: Labels) -> Array:
        """Append each row's group id and slot to the wrapped metric's targets."""
        groups, targets = np.asarray(get_metric_groups(labels)), self.metric.encode_targets(labels)
        if not self.compiled:  # A function's targets may hold text.
            records = np.empty(len(groups), [("targets", targets.dtype, targets.shape[1:]), ("group", int)])
            records["targets"], records["group"] = targets, groups
            return records
        order, indices = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
        indices[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
        offsets = self.padded_layout.group_offsets[groups]
        return np.column_stack(
            [targets.reshape(len(groups), -1), groups, np.where(offsets < 0, -1.0, offsets + indices)]
        )

    def get_groups(self, y: Array) -> Array:
        return y[:, -2].astype(int) if self.compiled else y["group"]

    def _get_inner_targets(self, y: Any) -> Any:
        if not self.compiled:
            return y["targets"]
        targets = y[:, :-2].reshape(len(y), *self.padded_layout.target_shape)
        return targets.astype(np.int32) if self.padded_layout.has_class_indices else targets

    def score_groups(self, y: Array, y_pred: Array, sample_weight: Array) -> tuple[Array, Array, Array]:
        groups, targets = self.get_groups(y), self._get_inner_targets(y)
        is_scored = (sample_weight > 0) & (self.padded_layout.group_offsets[groups] >= 0)

        def score_group(rows: Array) -> tuple[int, float, float]:
            weights = sample_weight[rows]
            score = self.metric.score(targets[rows], y_pred[rows], weights / weights.min())
            return groups[rows[0]], float(score), weights.sum() / len(rows)

        table = np.array(list(map(score_group, _split_rows_by_group(groups, np.flatnonzero(is_scored))))).reshape(-1, 3)
        group_ids, scores, weights = table[~np.isnan(table[:, 1])].T
        return group_ids.astype(int), scores, weights

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        return self._average_buckets(self.metric.estimate, y, p, w)

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        return self._average_buckets(self.metric.compute_surrogate_score, y, p, w)

    def _average_buckets(self, score_group: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
        import jax
        import jax.numpy as jnp

        shapes, targets = self.padded_layout.bucket_shapes, self._get_inner_targets(y)
        ends = np.cumsum([count * width for count, width in shapes])
        slots = jnp.where((sample_weight > 0) & (y[:, -1] >= 0), y[:, -1].astype(np.int32), ends[-1])
        slot_rows = jnp.full(ends[-1], -1).at[slots].set(jnp.arange(len(y)), mode="drop")
        score_sum = weight_sum = 0.0
        for shape, rows in zip(shapes, jnp.split(slot_rows, ends[:-1]), strict=True):
            is_filled = rows.reshape(shape) >= 0
            # An empty slot repeats a row of its group at zero weight, so that it does not widen the group's range.
            rows = jnp.where(is_filled, rows.reshape(shape), rows.reshape(shape).max(axis=1, keepdims=True))
            weights = sample_weight[rows] * is_filled
            min_weights = jnp.where(is_filled, weights, jnp.inf).min(axis=1, keepdims=True)
            is_empty = ~is_filled.any(axis=1, keepdims=True)  # Unit weights keep NaN out of such a group's gradient.
            scores = jax.vmap(score_group)(targets[rows], y_pred[rows], weights / min_weights + is_empty)
            group_weights = weights.sum(axis=1) / jnp.maximum(is_filled.sum(axis=1), 1) * ~jnp.isnan(scores)
            score_sum += (jnp.where(group_weights > 0, scores, 0) * group_weights).sum()
            weight_sum += group_weights.sum()
        return score_sum / weight_sum

    def undefined(self, labels: Labels, w: Array) -> str | None:
        offsets = self.padded_layout.group_offsets[np.asarray(get_metric_groups(labels))[w > 0]]
        group_reason = None if (offsets >= 0).any() else f"{self.metric.name} is undefined within every group"
        return self.metric.undefined(labels, w) or group_reason
