"""Out-of-fold predictions of ridge regression in closed form, which rank concatenations without fitting a head.

With weighted features `A` and `A'A + penalty * I = L L'`, the basis `Q = A inv(L')` gives the hat matrix `Q Q'`.
Appending an embedding `P` appends the columns `(P - Q B) inv(S')` to `Q`, where `B = Q'P` and
`S S' = P'P - B'B + penalty * I`. So a trial costs a few thin matrix products, for all outputs at once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ensembler.data.pool import Array, Labels, is_regression_task
from ensembler.data.targets import TrainingTargets, compute_losses
from ensembler.io.writers import to_pool_shape
from ensembler.probing.calibration import apply_inverse_link, compute_constant_outputs, fit_logit_scale
from ensembler.probing.projection import Projection, choose_selection_rank
from ensembler.runtime.progress import raise_if_cancelled
from ensembler.runtime.threads import map_in_threads

PENALTY_GRID = (1.0, 0.2, 0.04, 8e-3, 1.6e-3, 2e-4)
"""L2 penalties on the mean squared error, for rows of unit length."""
MAX_PENALTY_FACTOR = 4
"""The penalty grows with the members, as for a mean of Gram matrices, up to this many. After that, fits are reused."""
LOGIT_SCALE_LIMITS = (1 / 64, 256.0)
MAX_LEFT_OUT_ROWS = 64
"""With a larger group, the inner folds replace leave-one-group-out, whose cost grows with the group size."""
MIN_UNEXPLAINED_FRACTION = 0.01
"""Added to each class's unexplained variance, which can be 0 on separable data."""
MIN_RESIDUAL_FRACTION = 1e-6
"""A lower bound on one minus the leverage, for a row that has nearly all the weight."""


@dataclass(frozen=True)
class _RidgeFit:
    """`coordinates` is `Q' targets`. `leverages` holds the hat matrix's blocks for `_RidgeSplit.groups`."""

    basis_blocks: tuple[Array, ...]
    coordinates: Array
    outputs: Array
    leverages: tuple[Array, ...]

    @cached_property
    def basis(self) -> Array:
        return np.hstack(self.basis_blocks)


@dataclass(frozen=True)
class _RidgeSplit:
    """One ridge regression. `rows` lists the training rows, then any validation rows.

    Attributes:
        row_scales: The square root of each training row's normalized weight, and 1 for a validation row.
        targets: The scaled targets of the training rows, `(training rows, outputs)`.
        means: The weighted mean of the targets `(outputs,)`, which is subtracted from them.
        groups: For each group size, the groups' positions `(groups, size)`. Empty if there are validation rows.
    """

    rows: Array
    row_scales: Array
    targets: Array
    means: Array
    groups: tuple[Array, ...]

    @classmethod
    def from_weights(cls, targets: Array, weights: Array, validation_rows: Array, groups: Array | None) -> _RidgeSplit:
        rows = np.flatnonzero(weights)
        row_scales = np.r_[np.sqrt(weights[rows] / weights.sum()), np.ones(len(validation_rows))]
        row_scales = row_scales.astype(np.float32)[:, None]
        positions = () if groups is None else _index_groups_by_size(groups[rows])
        means = (weights / weights.sum()).astype(np.float32) @ targets
        scaled_targets = (targets[rows] - means) * row_scales[: len(rows)]
        return cls(np.r_[rows, validation_rows], row_scales, scaled_targets, means, positions)

    def fit_intercept(self) -> _RidgeFit:
        outputs = np.zeros((len(self.rows), self.targets.shape[1]), np.float32)
        empty = _RidgeFit((outputs[:, :0],), outputs[:0], outputs, tuple(np.zeros(()) for _ in self.groups))
        return self._append_columns(empty, self.row_scales, 0.0)

    def append_features(self, fit: _RidgeFit, features: Array, penalty: float) -> _RidgeFit:
        return self._append_columns(fit, features[self.rows] * self.row_scales, penalty)

    def _append_columns(self, fit: _RidgeFit, columns: Array, penalty: float) -> _RidgeFit:
        count = len(self.targets)
        overlap = fit.basis[:count].T @ columns[:count]
        schur = columns[:count].T @ columns[:count] - overlap.T @ overlap + penalty * np.eye(columns.shape[1])
        basis = (columns - fit.basis @ overlap) @ np.linalg.inv(np.linalg.cholesky(schur)).T.astype(np.float32)
        leverages = tuple(
            leverage + np.einsum("gik,gjk->gij", group_basis, group_basis)
            for leverage, group_basis in zip(fit.leverages, map(basis.__getitem__, self.groups), strict=True)
        )
        coordinates = basis[:count].T @ self.targets
        outputs = fit.outputs + basis @ coordinates
        return _RidgeFit((fit.basis, basis), np.vstack([fit.coordinates, coordinates]), outputs, leverages)

    def predict_held_out(self, fit: _RidgeFit) -> tuple[Array, Array]:
        """Return row indices and their outputs. A left-out group's residuals are `inv(I - leverage) @ residuals`."""
        if not self.groups:
            return self.rows[len(self.targets) :], fit.outputs[len(self.targets) :]
        residuals = self.targets - fit.outputs
        for positions, leverage in zip(self.groups, fit.leverages, strict=True):
            complement = (1 + MIN_RESIDUAL_FRACTION) * np.eye(positions.shape[1]) - leverage
            if positions.shape[1] == 1:
                residuals[positions] /= np.maximum(complement, MIN_RESIDUAL_FRACTION).astype(np.float32)
            else:
                residuals[positions] = np.linalg.solve(complement, residuals[positions])
        return self.rows, (self.targets - residuals) / self.row_scales


def _to_discriminants(outputs: Array, coordinates: Array, priors: Array) -> Array:
    """Convert ridge outputs for centered one-hot targets to the logits of regularized linear discriminant analysis.

    Raw outputs rank many classes poorly (Hastie, Buja and Tibshirani, "Penalized discriminant analysis", 1995). The
    Woodbury identity replaces their total covariance with the within-class one, given `B = coordinates' coordinates`:
    the logits are `outputs @ T - diag(B T) / priors / 2`, where `T = inv(diag(priors) - B)`.
    """
    priors, explained = np.where(priors > 0, priors, 1), coordinates.T @ coordinates
    transform = np.linalg.inv(np.diag((1 + MIN_UNEXPLAINED_FRACTION) * priors) - explained).astype(np.float32)
    return outputs @ transform - ((explained * transform).sum(axis=1) / priors / 2).astype(np.float32)


def _index_groups_by_size(groups: Array) -> tuple[Array, ...]:
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    return tuple(order[sizes == size].reshape(-1, size) for size in np.unique(sizes))


class RidgeSelector:
    """Predicts concatenations like `Probe`, by ridge regression on the embeddings' projections.

    Each row or group is left out exactly. With times, given folds or large groups, the inner folds are used.

    Args:
        projections: Each embedding's projection.
        labels: The labels of all rows.
        sample_weight: Non-negative weights `(rows,)`. The labels of rows with zero weight affect nothing.
        inner_folds: The training weights `(rows,)` and the validation row indices of each inner fold.
    """

    def __init__(
        self,
        projections: Mapping[str, Projection],
        labels: Labels,
        sample_weight: Array,
        inner_folds: Sequence[tuple[Array, Array]],
    ) -> None:
        self._projections, self._task, self._rank = projections, labels.task, choose_selection_rank(labels)
        self._targets = TrainingTargets.from_labels(labels, sample_weight)
        self._transposed_targets = np.ascontiguousarray(self._targets.values.T)
        self._offsets = compute_constant_outputs(labels.task, self._transposed_targets, sample_weight)
        self._means = np.average(self._targets.values, axis=0, weights=sample_weight).astype(np.float32)
        self._last_member_fits: tuple[tuple[str, ...], float, list[_RidgeFit]] = (), 0.0, []
        self._prediction_cache: dict[frozenset[str], Array] = {}
        groups = np.arange(len(labels)) if labels.groups is None else labels.groups
        has_large_group = np.bincount(groups[sample_weight > 0]).max() > MAX_LEFT_OUT_ROWS
        if has_large_group or labels.times is not None or labels.folds is not None:
            self._splits = [_RidgeSplit.from_weights(self._targets.values, *fold, None) for fold in inner_folds]
            is_predicted = np.isin(np.arange(len(labels)), np.concatenate([rows for _, rows in inner_folds]))
            self._validation_weights = sample_weight * is_predicted
        else:
            self._splits = [_RidgeSplit.from_weights(self._targets.values, sample_weight, np.empty(0, int), groups)]
            self._validation_weights = sample_weight

    def predict_extensions(self, members: Sequence[str], candidates: Sequence[str]) -> list[Array]:
        """Return, for each candidate, the out-of-fold predictions on `members` plus that candidate."""
        if pending := [name for name in candidates if frozenset({*members, name}) not in self._prediction_cache]:
            penalty = self._penalty * min(len(members) + 1, MAX_PENALTY_FACTOR)
            fits = self._fit_members(tuple(members), penalty)

            def predict_extension(name: str) -> Array:
                return self._to_predictions(self._predict_outputs(self._append_embedding(fits, name, penalty)))

            for name, y_pred in zip(pending, map_in_threads(predict_extension, pending), strict=True):
                self._prediction_cache[frozenset({*members, name})] = y_pred
        return [self._prediction_cache[frozenset({*members, name})] for name in candidates]

    def get_oof_predictions(self, names: Sequence[str]) -> Array:
        """Return the cached out-of-fold predictions on the embeddings `names`, shaped as in `Pool`."""
        return self.predict_extensions(names[:-1], names[-1:])[0]

    def _fit_members(self, members: tuple[str, ...], penalty: float) -> list[_RidgeFit]:
        """Extend the previous call's fits if they apply, as they do from one greedy step to the next."""
        known_members, known_penalty, fits = self._last_member_fits
        if known_penalty != penalty or members[: len(known_members)] != known_members:
            known_members, fits = (), self._intercept_fits
        for name in members[len(known_members) :]:
            fits = self._append_embedding(fits, name, penalty)
        self._last_member_fits = members, penalty, fits
        return fits

    @cached_property
    def _intercept_fits(self) -> list[_RidgeFit]:
        return [split.fit_intercept() for split in self._splits]

    @cached_property
    def _penalty(self) -> float:
        """The penalty with the lowest loss, for the embedding that covaries most with the targets."""
        weights, targets = self._validation_weights, self._transposed_targets
        centered = (targets - self._means[:, None]) * weights.astype(np.float32)
        name = max(self._projections, key=lambda name: np.linalg.norm(centered @ self._get_features(name)))

        def compute_loss(penalty: float) -> float:
            outputs = self._predict_outputs(self._append_embedding(self._intercept_fits, name, penalty))
            return compute_losses(outputs, targets, self._task, 0) @ weights

        return min(PENALTY_GRID, key=compute_loss)

    def _get_features(self, name: str) -> Array:
        """Return the projection, scaled so that the whole embedding's rows have unit mean squared length."""
        projection = self._projections[name]
        return projection.features[:, : self._rank] * max(1, int(np.count_nonzero(projection.scale))) ** -0.5

    def _append_embedding(self, fits: Sequence[_RidgeFit], name: str, penalty: float) -> list[_RidgeFit]:
        raise_if_cancelled()
        features = self._get_features(name)
        return [split.append_features(fit, features, penalty) for split, fit in zip(self._splits, fits, strict=True)]

    def _predict_outputs(self, fits: Sequence[_RidgeFit]) -> Array:
        """Return calibrated logits or standardized values, `(outputs, rows)`."""
        task, targets, outputs = self._task, self._transposed_targets, np.zeros_like(self._targets.values)
        for split, fit in zip(self._splits, fits, strict=True):
            rows, values = split.predict_held_out(fit)
            if task == "multiclass":
                outputs[rows] = _to_discriminants(values, fit.coordinates, split.means)
            else:
                outputs[rows] = values + split.means - self._means
        outputs = np.ascontiguousarray(outputs.T)
        scale = fit_logit_scale(task, self._offsets, outputs, targets, self._validation_weights, LOGIT_SCALE_LIMITS)
        return self._offsets + scale * outputs

    def _to_predictions(self, outputs: Array) -> Array:
        task, targets = self._task, self._targets
        y_pred = np.ascontiguousarray(apply_inverse_link(task, outputs).T)
        return to_pool_shape(y_pred * targets.std + targets.mean if is_regression_task(task) else y_pred, task)
