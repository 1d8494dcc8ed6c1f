"""Selects the penalty of a linear correction by inner cross-validation, from one gradient and Hessian for each cell."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensembler.data.pool import Array
from ensembler.runtime.threads import map_in_threads
from ensembler.stacking.design_matrix import DesignMatrix
from ensembler.stacking.linear_algebra import solve_penalized_systems
from ensembler.stacking.losses import Loss
from ensembler.stacking.training_data import InnerFolds

REFIT_PENALTY = 3.0
MAX_ESTIMATE_ERROR, NEGLIGIBLE_GAIN = 0.2, 1.0
"""Quadratic models rank the penalties, and only the best is measured on the rows. If its gain differs from the
estimate by more than this fraction and this amount, the loss is far from quadratic, and all are measured."""


class PenaltyChoice(NamedTuple):
    """One penalty's out-of-fold `outputs`, and their gain over those of the `baseline` on the validation rows."""

    penalty_index: int
    gain: float
    row_gains: Array
    outputs: Array
    baseline: Array


class PenaltySelector:
    """Validates corrections to `offsets` `(columns, rows)`. The rows are in the order of `folds.rows`.

    Attributes:
        expansion: The loss at `offsets`.
        gradients: Each cell's gradient there, `(cells, parameters)`.
        hessians: Each cell's Hessian there, from a sample of its rows, `(cells, parameters, parameters)`.
    """

    def __init__(self, design: DesignMatrix, loss: Loss, offsets: Array, folds: InnerFolds) -> None:
        self._design, self._loss, self._offsets, self._folds = design, loss, offsets, folds
        self.expansion = expansion = loss.expand_at(offsets)
        sample, factors = design.sample_hessian_rows(expansion)

        def summarize_cell(cell: slice) -> tuple[Array, Array]:
            part = slice(*sample.searchsorted([cell.start, cell.stop]))
            return (
                design.select_rows(cell).compute_gradient(expansion.gradient[:, cell]),
                design.select_rows(sample[part]).compute_hessian(expansion.resample_rows(sample[part], factors[part])),
            )

        gradients, hessians = zip(*map_in_threads(summarize_cell, folds.cells), strict=True)
        self.gradients, self.hessians = np.array(gradients), np.array(hessians)

    def select_penalty(self, penalties: Array, is_fitted: Array) -> PenaltyChoice | None:
        """Return the best of `penalties` `(penalties, parameters)`, or None if no gain is expected from any.

        `is_fitted` marks the parameters whose features `offsets` was already fitted along, on all rows.
        """
        baselines, steps = self._fit_folds(penalties, np.flatnonzero(is_fitted))
        estimates = self._estimate_gains(baselines, steps)
        if not estimates.max() > 0:
            return None
        choice = self._measure_gains(baselines, steps, [int(estimates.argmax())])
        if math.isclose(choice.gain, estimates.max(), rel_tol=MAX_ESTIMATE_ERROR, abs_tol=NEGLIGIBLE_GAIN):
            return choice
        return self._measure_gains(baselines, steps, range(len(penalties)))

    def _fit_folds(self, penalties: Array, fitted: Array) -> tuple[Array, Array]:
        """Return each fold's baseline `(folds, parameters)`, and its steps from there `(folds, penalties, parameters)`.

        Each fit is one Newton step on the fold's training cells, so it does not read the rows again. The offsets
        have seen the validation cells, which would favor the baseline, so a first step takes those out of them.
        """
        folds = self._folds
        gradient, hessian = (np.tensordot(folds.is_training, values, 1) for values in (self.gradients, self.hessians))
        excess = gradient - np.outer(folds.is_training @ folds.cell_sizes / len(folds.rows), self.gradients.sum(axis=0))
        baselines = np.zeros(gradient.shape, hessian.dtype)
        refit_hessian = hessian[:, fitted[:, None], fitted] + REFIT_PENALTY * np.eye(len(fitted))
        baselines[:, fitted] = -np.linalg.solve(refit_hessian, excess[:, fitted, None])[..., 0]
        return baselines, -solve_penalized_systems(hessian, penalties, gradient + (baselines[:, None] @ hessian)[:, 0])

    def _estimate_gains(self, baselines: Array, steps: Array) -> Array:
        """Return the out-of-fold gain of each penalty, by the validation cells' quadratic models."""
        gains = np.zeros(steps.shape[1])
        for gradient, hessian, fold in zip(self.gradients, self.hessians, self._folds.validation_folds, strict=True):
            if fold >= 0:
                gains -= np.vecdot(steps[fold], gradient + (baselines[fold] + steps[fold] / 2) @ hessian)
        return np.nan_to_num(gains, nan=-np.inf)

    def _measure_gains(self, baselines: Array, steps: Array, penalty_indices: Sequence[int]) -> PenaltyChoice:
        """Measure the out-of-fold gains of these penalties on the rows, and return the best."""
        folds = self._folds
        parameters = np.concatenate([baselines[:, None], baselines[:, None] + steps[:, penalty_indices]], axis=1)
        outputs = np.repeat(self._offsets[None], parameters.shape[1], axis=0)

        def predict_cell(index: int) -> None:
            if (fold := folds.validation_folds[index]) >= 0:
                cell = folds.cells[index]
                outputs[..., cell] += self._design.select_rows(cell).compute_outputs(parameters[fold])

        map_in_threads(predict_cell, range(len(folds.cells)))
        losses = np.array([self._loss.expand_at(values).row_losses[folds.validation_rows] for values in outputs])
        row_gains = losses[0] - losses[1:]
        gains = np.nan_to_num(row_gains.sum(axis=1, dtype=np.float64), nan=-np.inf)
        best = int(gains.argmax())
        return PenaltyChoice(penalty_indices[best], float(gains[best]), row_gains[best], outputs[1 + best], outputs[0])
