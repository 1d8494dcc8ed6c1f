"""Fits a linear head: the inner folds choose its penalty and logit scale, and warm-start the model on all rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensembler import Probe
from ensembler.extend import (
    CONTINUOUS_TASKS,
    Array,
    LinearKernel,
    TrainingTargets,
    compute_constant_outputs,
    compute_losses,
    fit_logit_scale,
)
from ensembler_plugins.heads.cg_solver import DualProblem, DualSolution, solve_dual

PENALTY_PATHS = tuple(
    tuple(10**-exponent for exponent in path) for path in ((1.5, 2.25, 3, 3.75, 4.5, 5.25), (0.75, 0))
)
"""The weaker penalties, then the stronger ones, which are tried only if the very first was the best."""
PATH_STOP_RATIO = 1.01
"""A path ends when the out-of-fold loss is this multiple of the lowest."""
LOGIT_SCALE_LIMITS = (0.5, 8.0)
"""The penalty that maximizes accuracy gives underconfident logits, so their scale is tuned separately."""
EXACT_TOLERANCE, PATH_TOLERANCE, FINAL_TOLERANCE = 1e-11, 1e-2, 1e-4
"""The `tolerance` of `solve_dual`: for a given penalty, and for a tuned one in an inner fold and on all rows."""
LOGIT_PER_PROBABILITY = 4
"""The slope of the logit at probability 0.5, which converts least-squares class outputs to logits."""


class LinearHyperparameters(NamedTuple):
    strength: float | None
    iterations: int
    uses_squared_loss: bool


class LinearValidation(NamedTuple):
    """The best penalty. `coefficients` `(outputs, rows)` is the mean of its inner folds' dual solutions."""

    strength: float
    logit_scale: float
    loss: float
    oof_outputs: Array
    coefficients: Array


class _LinearModel:
    """A model on the rows with `sample_weight`. Each call of `minimize_loss` continues from the previous solution."""

    def __init__(
        self, config: LinearHyperparameters, kernel: LinearKernel, targets: Array, sample_weight: Array
    ) -> None:
        self._backend, self._task, self._shape = kernel.probe.embeddings, kernel.probe.labels.task, targets.shape
        if config.uses_squared_loss and self._task not in CONTINUOUS_TASKS:
            self._task, targets = "regression", LOGIT_PER_PROBABILITY * targets
        self.offsets = compute_constant_outputs(self._task, targets, sample_weight)
        self._kernel = kernel.select_rows(sample_weight)
        weights = (sample_weight / sample_weight.sum()).astype(np.float32)[self._kernel.rows]
        targets = np.ascontiguousarray(targets[:, self._kernel.rows])
        self._problem = self._backend.to_device(DualProblem(targets, self.offsets, weights, None))
        self._solution = self._backend.to_device(DualSolution(np.zeros_like(targets), np.zeros_like(targets)))

    def set_coefficients(self, coefficients: Array) -> None:
        start = self._backend.to_device(np.ascontiguousarray(coefficients[:, self._kernel.rows]))
        self._solution = DualSolution(start, self._kernel.multiply(start) + start.sum(axis=1, keepdims=True))

    def minimize_loss(self, strength: float, max_iterations: int, tolerance: float) -> None:
        problem = self._problem._replace(penalty=np.float32(strength))
        self._solution = solve_dual(
            self._backend, self._task, problem, self._kernel.multiply, self._solution, max_iterations, tolerance
        )

    def get_coefficients(self) -> Array:
        coefficients = np.zeros(self._shape, np.float32)
        coefficients[:, self._kernel.rows] = self._solution.coefficients
        return coefficients

    def predict_outputs(self) -> Array:
        """Return the outputs for all rows, without the offsets."""
        coefficients = self._solution.coefficients
        return np.asarray(self._kernel.predict(coefficients) + coefficients.sum(axis=1, keepdims=True))


def cross_validate_linear(config: LinearHyperparameters, probe: Probe, names: Sequence[str]) -> LinearValidation:
    """Fit the inner folds on the embeddings `names`. A tuned result is cached, since `fit_linear` needs it too."""
    if config.strength:
        return _search_penalties(config, LinearKernel(probe, names), [[config.strength]], EXACT_TOLERANCE)
    if (key := (config, frozenset(names))) not in probe.head_cache:
        kernel = LinearKernel(probe, sorted(names))
        probe.head_cache[key] = _search_penalties(config, kernel, PENALTY_PATHS, PATH_TOLERANCE)
    return probe.head_cache[key]


def fit_linear(config: LinearHyperparameters, probe: Probe, names: Sequence[str]) -> tuple[Array, Array]:
    """Return the weights `(width, outputs)` on the standardized columns, and the bias `(outputs,)`."""
    validation, kernel = cross_validate_linear(config, probe, names), LinearKernel(probe, names)
    targets = TrainingTargets.from_labels(probe.labels, probe.sample_weight)
    model = _LinearModel(config, kernel, targets.values.T, probe.sample_weight)
    model.set_coefficients(validation.coefficients)
    model.minimize_loss(
        validation.strength, 2 * config.iterations, EXACT_TOLERANCE if config.strength else FINAL_TOLERANCE
    )
    coefficients, scale = model.get_coefficients(), validation.logit_scale * targets.std
    bias = model.offsets[:, 0] * targets.std + targets.mean + coefficients.sum(axis=1) * scale
    return kernel.compute_primal_weights(coefficients) * scale.astype(np.float32), bias


def _search_penalties(
    config: LinearHyperparameters, kernel: LinearKernel, paths: Sequence[Sequence[float]], tolerance: float
) -> LinearValidation:
    probe, task = kernel.probe, kernel.probe.labels.task
    targets, weights = TrainingTargets.from_labels(probe.labels, probe.sample_weight), probe.validation_weights
    y_true = np.ascontiguousarray(targets.values.T)
    models = [_LinearModel(config, kernel, y_true, sample_weight) for sample_weight in probe.training_weights]
    offsets = np.hstack([model.offsets for model in models]).take(probe.validation_folds, axis=1)

    def validate_penalty(strength: float) -> LinearValidation:
        outputs = np.empty_like(y_true)
        for fold, model in enumerate(models):
            model.minimize_loss(strength, config.iterations, tolerance)
            np.copyto(outputs, model.predict_outputs(), where=probe.validation_folds == fold)
        scale = fit_logit_scale(task, offsets, outputs, y_true, weights, LOGIT_SCALE_LIMITS)
        outputs = offsets + scale * outputs
        loss = float(np.average(compute_losses(outputs, y_true, task, 0), weights=weights))
        coefficients = np.mean([model.get_coefficients() for model in models], axis=0)
        return LinearValidation(strength, scale, loss, outputs.T, coefficients)

    first_strength = paths[0][0]
    best = validate_penalty(first_strength)
    for path in (paths[0][1:], *paths[1:]):
        for validation in map(validate_penalty, path if best.strength == first_strength else ()):
            best = min(best, validation, key=lambda candidate: candidate.loss)
            if validation.loss > PATH_STOP_RATIO * best.loss:
                break
    if task in CONTINUOUS_TASKS:
        return best._replace(oof_outputs=best.oof_outputs * targets.std + targets.mean)
    return best._replace(oof_outputs=np.ascontiguousarray(best.oof_outputs))
