"""A quasi-Newton solver for a convex loss with an L2 penalty."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ensembler.data.pool import Array

MAX_ITERATIONS, MAX_STEP_HALVINGS = 20, 10
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.05, 1e-4
"""The solver stops when a step would lower the summed loss by less than either."""


class Evaluation(NamedTuple):
    """The loss of each row `(rows,)`, and the gradient of their sum `(parameters,)`."""

    row_losses: Array
    gradient: Array


def minimize_loss(
    evaluate: Callable[[Array], Evaluation],
    penalties: Array,
    start: Evaluation,
    inverse_hessian: Array,
    gain_tolerance: float = 0.0,
) -> tuple[Array, Evaluation]:
    """Minimize the loss plus `penalties @ parameters**2 / 2`, by BFGS from parameters of 0.

    Args:
        evaluate: Maps parameters to their loss, without the penalty.
        penalties: A positive penalty for each parameter. An infinite one fixes the parameter at 0.
        start: The result of `evaluate` at 0.
        inverse_hessian: An estimate of that of the objective at 0, for the parameters that are not fixed.
        gain_tolerance: Also stop when a step would add less than this fraction to the gain of the earlier steps.

    Returns:
        The parameters and their evaluation.
    """
    is_free = np.isfinite(penalties)
    penalties, parameters = np.where(is_free, penalties, 0), np.zeros(len(penalties))
    current, gradient, updates = start, start.gradient[is_free], list[tuple[Array, Array]]()
    objective = initial_objective = float(start.row_losses.sum(dtype=np.float64))
    for _ in range(MAX_ITERATIONS):
        step = np.zeros(len(parameters))
        step[is_free] = -_apply_updated_inverse(inverse_hessian, updates, gradient)
        min_gain = max(RELATIVE_TOLERANCE * objective, gain_tolerance * (initial_objective - objective))
        if not -gradient @ step[is_free] / 2 > max(ABSOLUTE_TOLERANCE, min_gain):
            break
        for _ in range(MAX_STEP_HALVINGS):
            trial = evaluate(parameters + step)
            trial_objective = float(trial.row_losses.sum(dtype=np.float64) + penalties @ (parameters + step) ** 2 / 2)
            if trial_objective < objective:
                break
            step /= 2
        else:
            break
        parameters, current, objective = parameters + step, trial, trial_objective
        gradient_change = (trial.gradient + penalties * parameters)[is_free] - gradient
        if step[is_free] @ gradient_change > 0:  # Rounding can make the measured curvature negative.
            updates.append((step[is_free], gradient_change))
        gradient = gradient + gradient_change
    return parameters, current


def invert_penalized_hessian(hessian: Array, penalties: Array) -> Array:
    """Return the `inverse_hessian` of `minimize_loss` from the Hessian of the loss."""
    free = np.flatnonzero(np.isfinite(penalties))
    return np.linalg.inv(hessian[np.ix_(free, free)] + np.diag(penalties[free]))


def _apply_updated_inverse(inverse_hessian: Array, updates: list[tuple[Array, Array]], vector: Array) -> Array:
    """Multiply `vector` by `inverse_hessian` after the BFGS `updates`, each a step and its change of the gradient."""
    if not updates:
        return inverse_hessian @ vector
    step, change = updates[-1]
    coefficient = step @ vector / (step @ change)
    product = _apply_updated_inverse(inverse_hessian, updates[:-1], vector - coefficient * change)
    return product + (coefficient - change @ product / (step @ change)) * step
