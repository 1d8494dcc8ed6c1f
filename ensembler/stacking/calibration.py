"""Calibration: one slope on the scale of a link, and a bias for each column."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ensembler.data.pool import Array
from ensembler.stacking.design_matrix import DesignMatrix
from ensembler.stacking.losses import Loss
from ensembler.stacking.newton import Evaluation, invert_penalized_hessian, minimize_loss

SLOPE_PENALTY, SHARED_BIAS_PENALTY, COLUMN_BIAS_PENALTY = 1.0, 0.1, 2.0
"""The precisions of Gaussian priors, which keep the parameters finite on separable rows and absent classes."""
MAX_BIAS_COLUMNS = 200
MIN_SLOPE = 1e-3
"""Calibration never inverts predictions. For those without signal, it approaches the class frequencies instead."""


class Calibration(NamedTuple):
    """The outputs `slope * inputs + biases[:, None]` have the losses `row_losses`."""

    slope: float
    biases: Array
    row_losses: Array


class Calibrator:
    """Minimizes `loss` over the slope and the biases of `inputs` `(columns, rows)`."""

    def __init__(self, inputs: Array, loss: Loss) -> None:
        self._inputs, self._loss = inputs, loss
        has_column_biases = 1 < len(inputs) <= MAX_BIAS_COLUMNS
        self._design = DesignMatrix(np.stack([np.ones_like(inputs), inputs], axis=1), int(has_column_biases))
        expansion = loss.expand_at(inputs)
        self._start = Evaluation(expansion.row_losses, self._design.compute_gradient(expansion.gradient))
        self._hessian = self._design.compute_hessian(expansion)

    @property
    def uncalibrated_losses(self) -> Array:
        return self._start.row_losses

    def fit_calibration(self, has_biases: bool = True) -> Calibration:
        calibration = self._minimize_loss(has_biases, SLOPE_PENALTY)
        if calibration.slope >= MIN_SLOPE:
            return calibration
        flattened = Calibrator(MIN_SLOPE * self._inputs, self._loss)
        return flattened._minimize_loss(has_biases, np.inf)._replace(slope=MIN_SLOPE)

    def _minimize_loss(self, has_biases: bool, slope_penalty: float) -> Calibration:
        design = self._design
        shared_penalty, column_penalty = (SHARED_BIAS_PENALTY, COLUMN_BIAS_PENALTY) if has_biases else (np.inf, np.inf)
        penalties = design.expand_per_feature(np.array([shared_penalty, slope_penalty]), np.array([column_penalty]))
        parameters, evaluation = minimize_loss(
            partial(design.evaluate_loss, self._loss, self._inputs),
            penalties,
            self._start,
            invert_penalized_hessian(self._hessian, penalties),
        )
        return Calibration(1 + float(parameters[1]), design.to_coefficients(parameters)[:, 0], evaluation.row_losses)
