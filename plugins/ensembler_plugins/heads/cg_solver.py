"""Fits an L2-regularized linear model by nonlinear conjugate gradients in the dual.

The optimal weights are `X'a`, so the outputs are `a (K + 1)`, where `K = X X'` and the 1 is an intercept. An iteration
needs one product with `K`. Arrays have the shape `(outputs, rows)`. The same functions run in NumPy, or compiled
on a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ensembler.extend import (
    CONTINUOUS_TASKS,
    DeviceEmbeddings,
    Task,
    apply_inverse_link,
    compute_loss_curvature,
)

LINE_SEARCH_ITERATIONS = 2
MAX_REGRESSION_STEP, MAX_LOGIT_STEP = 100, 2
"""Limits on the root mean square change of the outputs in one Newton step."""


class DualProblem(NamedTuple):
    """The objective is the mean loss of `offsets + outputs`, plus `penalty / 2` times the squared weights."""

    targets: Any
    offsets: Any
    sample_weight: Any
    penalty: Any


class DualSolution(NamedTuple):
    coefficients: Any
    outputs: Any


class _SolverState(NamedTuple):
    solution: DualSolution
    y_pred: Any
    gradient: Any
    direction: Any
    kernel_direction: Any
    last_gradient: Any
    last_norm: Any


def solve_dual(
    backend: DeviceEmbeddings,
    task: Task,
    problem: DualProblem,
    multiply_kernel: Callable[[Any], Any],
    start: DualSolution,
    max_iterations: int,
    tolerance: float,
) -> DualSolution:
    """Iterate from `start` until the squared gradient norm is `tolerance` times the largest so far."""
    state, max_norm = backend.bind_kernel(_initialize_state, task)(problem, start), 0.0
    advance_state = backend.bind_kernel(_advance_state, task)
    for _ in range(max_iterations):
        state = advance_state(problem, state, multiply_kernel(state.gradient))
        max_norm = max(max_norm, norm := float(state.last_norm))
        if norm <= tolerance * max_norm:
            break
    return state.solution


def _evaluate_solution(task: Task, problem: DualProblem, solution: DualSolution) -> tuple[Any, Any]:
    """Return the predictions, and the gradient in the coordinates of the dual coefficients."""
    y_pred = apply_inverse_link(task, solution.outputs + problem.offsets)
    return y_pred, problem.sample_weight[None] * (y_pred - problem.targets) + problem.penalty * solution.coefficients


def _initialize_state(task: Task, problem: DualProblem, start: DualSolution) -> _SolverState:
    zeros = problem.targets.__array_namespace__().zeros_like(problem.targets)
    return _SolverState(start, *_evaluate_solution(task, problem, start), zeros, zeros, zeros, zeros[0, 0])


def _advance_state(task: Task, problem: DualProblem, state: _SolverState, product: Any) -> _SolverState:
    """Take one Polak-Ribiere step. Its Newton line search uses only the outputs, not the features."""
    xp, (coefficients, outputs), is_regression = product.__array_namespace__(), state.solution, task in CONTINUOUS_TASKS

    def compute_ratio(numerator: Any, denominator: Any) -> Any:
        is_valid = denominator > 1e-30 * abs(numerator)
        return xp.where(is_valid, numerator, 0) / xp.where(is_valid, denominator, 1)

    kernel_gradient = product + state.gradient.sum(axis=1, keepdims=True)
    norm = xp.vdot(state.gradient, kernel_gradient)
    beta = xp.maximum(compute_ratio(norm - xp.vdot(state.last_gradient, kernel_gradient), state.last_norm), 0)
    direction = beta * state.direction - state.gradient
    kernel_direction = beta * state.kernel_direction - kernel_gradient
    weighted_direction = problem.sample_weight[None] * kernel_direction
    max_output_change = MAX_REGRESSION_STEP if is_regression else MAX_LOGIT_STEP
    max_step = max_output_change / xp.sqrt(xp.vdot(weighted_direction, kernel_direction) + 1e-36)
    penalty_slope = problem.penalty * xp.vdot(coefficients, kernel_direction)
    penalty_curvature = problem.penalty * xp.vdot(direction, kernel_direction)
    y_pred, step = state.y_pred, 0 * norm
    for iteration in range(1 if is_regression else LINE_SEARCH_ITERATIONS):
        if iteration:
            y_pred = apply_inverse_link(task, outputs + problem.offsets + step * kernel_direction)
        slope = xp.vdot(y_pred - problem.targets, weighted_direction) + penalty_slope + step * penalty_curvature
        curvature = compute_loss_curvature(task, y_pred, kernel_direction, problem.sample_weight) + penalty_curvature
        step = step - xp.clip(compute_ratio(slope, curvature), -max_step, max_step)
    solution = DualSolution(coefficients + step * direction, outputs + step * kernel_direction)
    y_pred, gradient = _evaluate_solution(task, problem, solution)
    return _SolverState(solution, y_pred, gradient, direction, kernel_direction, state.gradient, norm)
