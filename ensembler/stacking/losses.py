"""Convex losses of a meta-model's outputs `(columns, rows)`, with their first two derivatives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ensembler.data.pool import Array

MAX_LOGIT = 20.0
"""Products of smaller probabilities than this allows are subnormal in float32, which is slow."""
PINBALL_SMOOTHING = 0.03
"""The width of the pinball loss's rounded corner, as a fraction of the median absolute residual."""
PINBALL_DAMPING = 0.1
"""The pinball loss is linear far from its corner. This fraction of its secant's curvature keeps steps finite."""


class LossExpansion(NamedTuple):
    """The weighted loss of each row `(rows,)`, and its derivatives `(columns, rows)`.

    A row's Hessian is `diag(curvature) - outer(coupling, coupling)`.
    """

    row_losses: Array
    gradient: Array
    curvature: Array
    coupling: Array | None = None

    @property
    def total(self) -> float:
        return float(self.row_losses.sum(dtype=np.float64))

    def resample_rows(self, rows: Array, factors: Array) -> "LossExpansion":
        """Return the expansion of the indices `rows`, with their weights multiplied by `factors`."""
        row_losses, gradient, curvature = (values.take(rows, axis=-1) * factors for values in self[:3])
        coupling = None if self.coupling is None else self.coupling.take(rows, axis=1) * np.sqrt(factors)
        return LossExpansion(row_losses, gradient, curvature, coupling)


@dataclass(frozen=True)
class Loss(ABC):
    """The loss against `targets` `(columns, rows)`. `weights` has that shape, or `(1, rows)`."""

    targets: Array
    weights: Array

    @abstractmethod
    def expand_at(self, outputs: Array) -> LossExpansion:
        """Return the loss of `outputs` `(columns, rows)` with its first two derivatives."""

    def refit_to(self, outputs: Array) -> Self:
        """Return the loss with any smoothing chosen again for `outputs`."""
        return self

    def select_rows(self, rows: slice) -> Self:
        return replace(self, targets=self.targets[:, rows], weights=self.weights[:, rows])

    def _sum_columns(self, losses: Array) -> Array:
        return np.einsum("cn,cn->n", self.weights, losses)


class SoftmaxLoss(Loss):
    def expand_at(self, outputs: Array) -> LossExpansion:
        shifted = outputs - outputs.max(axis=0)
        probabilities = np.exp(shifted.clip(-MAX_LOGIT, 0))
        probabilities *= 1 / (sums := probabilities.sum(axis=0))
        return LossExpansion(
            self.weights[0] * (np.log(sums) - np.einsum("cn,cn->n", shifted, self.targets)),
            self.weights * (probabilities - self.targets),
            self.weights * probabilities,
            np.sqrt(self.weights) * probabilities,
        )


class LogisticLoss(Loss):
    def expand_at(self, outputs: Array) -> LossExpansion:
        logits = outputs.clip(-MAX_LOGIT, MAX_LOGIT)
        inverse_odds = np.exp(-logits)
        probabilities = 1 / (1 + inverse_odds)
        softplus = np.maximum(outputs, logits) - np.log(probabilities)
        return LossExpansion(
            self._sum_columns(softplus - self.targets * outputs),
            self.weights * (probabilities - self.targets),
            self.weights * inverse_odds * probabilities * probabilities,
        )


class SquaredLoss(Loss):
    def expand_at(self, outputs: Array) -> LossExpansion:
        residuals = outputs - self.targets
        return LossExpansion(
            self._sum_columns(residuals**2) / 2, self.weights * residuals, np.broadcast_to(self.weights, outputs.shape)
        )


@dataclass(frozen=True)
class PinballLoss(Loss):
    """Twice the pinball loss, `|r| + (1 - 2 * quantile) * r`, with `sqrt(r**2 + width**2)` in place of `|r|`."""

    quantile: float
    width: float

    @classmethod
    def from_outputs(cls, targets: Array, weights: Array, quantile: float, outputs: Array) -> Self:
        """Choose the width from the residuals of `outputs`."""
        errors = abs(outputs - targets)
        # The median is 0 if most rows are predicted exactly.
        width = PINBALL_SMOOTHING * float(max(np.median(errors), PINBALL_SMOOTHING * errors.mean()))
        return cls(targets, weights, quantile, width or 1.0)

    def refit_to(self, outputs: Array) -> Self:
        return self.from_outputs(self.targets, self.weights, self.quantile, outputs)

    def expand_at(self, outputs: Array) -> LossExpansion:
        residuals, tilt = outputs - self.targets, 1 - 2 * self.quantile
        inverse = 1 / (magnitudes := np.sqrt(residuals**2 + self.width**2))
        return LossExpansion(
            self._sum_columns(magnitudes + tilt * residuals),
            self.weights * (residuals * inverse + tilt),
            self.weights * inverse * ((self.width * inverse) ** 2 + PINBALL_DAMPING),
        )
