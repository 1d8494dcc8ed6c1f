"""Temperature scaling of a linear model's outputs, in arrays of the shape `(outputs, rows)`."""

from typing import Any

import numpy as np

from ensembler.data.pool import Array, Task, is_regression_task

MAX_LOGIT = 40
MAX_NEWTON_STEPS = 12
SCALE_TOLERANCE = 0.05
"""Newton's method stops after a step that changes the scale by less than this fraction."""


def apply_inverse_link(task: Task, outputs: Any) -> Any:
    """Return the softmax or sigmoid of logits, or regression values unchanged, in NumPy or JAX."""
    xp = outputs.__array_namespace__()
    if task != "multiclass":
        return outputs if is_regression_task(task) else 1 / (1 + xp.exp(xp.clip(-outputs, -MAX_LOGIT, MAX_LOGIT)))
    odds = xp.exp(xp.maximum(outputs - outputs.max(axis=0, keepdims=True), -MAX_LOGIT))
    odds *= 1 / odds.sum(axis=0, keepdims=True)
    return odds


def compute_loss_curvature(task: Task, y_pred: Any, direction: Any, sample_weight: Any) -> Any:
    """Return the second derivative of the weighted loss at `y_pred`, for a change `direction` of the outputs."""
    xp = direction.__array_namespace__()
    if task == "multiclass":
        direction = direction - xp.einsum("or,or->r", y_pred, direction)[None]
        slopes = y_pred * direction
    else:
        slopes = direction if is_regression_task(task) else y_pred * (1 - y_pred) * direction
    return xp.einsum("or,or->r", slopes, direction) @ sample_weight


def compute_constant_outputs(task: Task, targets: Array, sample_weight: Array) -> Array:
    """Return the logits or values `(outputs, 1)` that predict the weighted mean of `targets`."""
    mean = (targets @ (sample_weight / sample_weight.sum()).astype(np.float32))[:, None]
    if is_regression_task(task):
        return mean
    floor = 0.5 / int(np.count_nonzero(sample_weight))
    mean = np.clip(mean.astype(np.float64), floor, 1 - floor)
    return np.log(mean if task == "multiclass" else mean / (1 - mean)).astype(np.float32)


def fit_logit_scale(
    task: Task, offsets: Array, outputs: Array, targets: Array, sample_weight: Array, limits: tuple[float, float]
) -> float:
    """Return the scale within `limits` that minimizes the log loss of `offsets + scale * outputs`; 1 for regression.

    The targets are smoothed, as in Platt scaling, which keeps the scale finite on separable data.
    """
    if is_regression_task(task):
        return 1.0
    weights, smoothing = (sample_weight / sample_weight.sum()).astype(np.float32), 1 / np.count_nonzero(sample_weight)
    uniform_term = outputs.sum(axis=0) @ weights / (len(outputs) if task == "multiclass" else 2)
    target_term = (1 - smoothing) * (np.einsum("or,or->r", targets, outputs) @ weights) + smoothing * uniform_term
    (low, high), scale = limits, float(np.sqrt(limits[0] * limits[1]))
    for _ in range(MAX_NEWTON_STEPS):
        y_pred = apply_inverse_link(task, offsets + scale * outputs)
        slope = float(np.einsum("or,or->r", y_pred, outputs) @ weights - target_term)
        step = -slope / max(float(compute_loss_curvature(task, y_pred, outputs, weights)), 1e-30)
        # The loss is convex, so the sign of its slope brackets the minimum. Bisection replaces a step beyond that.
        low, high = (scale, high) if slope < 0 else (low, scale)
        previous, scale = scale, scale + step if low <= scale + step <= high else float(np.sqrt(low * high))
        if abs(scale - previous) < SCALE_TOLERANCE * scale:
            break
    return scale
