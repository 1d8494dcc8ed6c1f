"""Candidates as vectors that already hold the labels, so that a blend's loss depends only on their blend."""

from collections.abc import Callable

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.data.training_loss import TrainingLoss
from ensembler.stacking.links import MIN_LOG1P_ARGUMENT
from ensembler.stacking.losses import Loss, LossExpansion, PinballLoss, SquaredLoss

LIKELIHOOD_SMOOTHING = 1e-7


def make_vector_encoder(
    labels: Labels, training_loss: TrainingLoss, example: Array, are_probabilities: bool
) -> Callable[[Array], Array]:
    """Return the affine map from predictions like `example` to likelihoods, ratios, residuals or scores."""
    y = labels.y
    if training_loss.kind == "log" and labels.task == "multiclass":
        flat_indices = np.arange(len(y)) * len(labels.classes) + y
        return lambda y_pred: y_pred.reshape(-1).take(flat_indices)
    if training_loss.kind == "log":
        is_negative = (1 - y).astype(np.float32)
        return lambda y_pred: abs(y_pred - is_negative)
    if training_loss.kind == "squared_log":
        return lambda y_pred: (1 + y_pred) / (1 + y)
    # Any units then fit float32. The scale must not depend on the labels, since it affects rounding.
    scale = float(example.std()) or float(abs(example).max()) or 1.0
    if training_loss.kind == "pairwise":
        return lambda y_pred: y_pred if are_probabilities else (y_pred - y_pred.mean()) / scale
    return lambda y_pred: (y_pred - y) / scale


def make_blend_loss(training_loss: TrainingLoss, weights: Array, blend: Array) -> Loss:
    """Return the loss of a blend `(1, values)` of encoded vectors, with `weights` `(values,)`."""
    targets = np.zeros_like(blend)
    if training_loss.kind == "pinball":
        return PinballLoss.from_outputs(targets, weights[None], training_loss.quantile, blend)
    if training_loss.kind == "log":
        return LikelihoodLoss(targets, weights[None])
    return (LogRatioLoss if training_loss.kind == "squared_log" else SquaredLoss)(targets, weights[None])


class LikelihoodLoss(Loss):
    """The negative logarithm of the probability of the true label."""

    def expand_at(self, outputs: Array) -> LossExpansion:
        inverse = 1 / (np.maximum(outputs, 0) + LIKELIHOOD_SMOOTHING)
        return LossExpansion(self._sum_columns(np.log(inverse)), -self.weights * inverse, self.weights * inverse**2)


class LogRatioLoss(Loss):
    """Half the squared logarithm of `(1 + prediction) / (1 + label)`, with the Gauss-Newton curvature."""

    def expand_at(self, outputs: Array) -> LossExpansion:
        errors = np.log(ratios := np.maximum(outputs, 1 + MIN_LOG1P_ARGUMENT))
        return LossExpansion(self._sum_columns(errors**2) / 2, self.weights * errors / ratios, self.weights / ratios**2)
