"""Trains batch normalization and dense layers with Keras's default Adam, in one compiled program for all folds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ensembler import Probe
from ensembler.extend import (
    Array,
    HeadParameters,
    Task,
    TrainingTargets,
    compute_losses,
    get_cpu_compiler_options,
    is_cpu_device,
    map_in_threads,
)

NORM_MOMENTUM, NORM_EPSILON = 0.99, 1e-3
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-7
GPU_CANDIDATE_BATCH_SIZE = 8


class AdamHyperparameters(NamedTuple):
    hidden_widths: tuple[int, ...]
    epochs: int
    batch_size: int
    learning_rate: float


def predict_with_adam(
    config: AdamHyperparameters,
    predict: Callable[[HeadParameters, Array, Task], Array],
    probe: Probe,
    members: Sequence[str],
    candidates: Sequence[str],
) -> list[Array]:
    """Implement `Head.extend`. A GPU batches candidates of equal width; a CPU trains one per core."""
    member_x, batch_size = _concatenate_members(probe, members), 1 if is_cpu_device() else GPU_CANDIDATE_BATCH_SIZE
    groups = [list(names) for _, names in groupby(candidates, lambda name: len(probe.get_mean_and_scale(name)[0]))]

    def predict_batch(names: list[str]) -> list[Array]:
        candidate_x = np.array([probe.concatenate_standardized([name]) for name in names])
        models = _fit_models(config, probe, probe.training_weights, member_x, candidate_x)
        predictions = []
        for x, fold_models in zip(candidate_x, models, strict=True):
            x = np.hstack([member_x, x])
            fold_predictions = np.array([predict(model, x, probe.labels.task) for model in fold_models])
            predictions.append(fold_predictions[probe.validation_folds, np.arange(len(x))])
        return predictions

    batches = [names[start : start + batch_size] for names in groups for start in range(0, len(names), batch_size)]
    return [y_pred for batch in map_in_threads(predict_batch, batches) for y_pred in batch]


def refit_with_adam(config: AdamHyperparameters, probe: Probe, members: Sequence[str]) -> HeadParameters:
    x = probe.concatenate_standardized(members)
    return _fit_models(config, probe, probe.sample_weight[None], _concatenate_members(probe, ()), x[None])[0][0]


def _concatenate_members(probe: Probe, names: Sequence[str]) -> Array:
    return probe.concatenate_standardized(names) if names else np.empty((len(probe.sample_weight), 0), np.float32)


def _fit_models(
    config: AdamHyperparameters, probe: Probe, fold_weights: Array, member_x: Array, candidate_x: Array
) -> list[list[HeadParameters]]:
    """Fit one model per candidate in `candidate_x` and per fold in `fold_weights`."""
    rng, sample_weight, batch_size = np.random.default_rng(probe.seed), probe.sample_weight, config.batch_size
    targets = TrainingTargets.from_labels(probe.labels, sample_weight)
    widths = (member_x.shape[1] + candidate_x.shape[2], *config.hidden_widths, targets.values.shape[1])
    dense = [(rng.uniform(-1, 1, shape) * (6 / sum(shape)) ** 0.5, np.zeros(shape[1])) for shape in pairwise(widths)]
    initial_weights = jax.tree.map(np.float32, [(np.ones(widths[0]), np.zeros(widths[0])), *dense])

    # Each epoch's last batch wraps around, and the batch list is padded, so that all folds have the same shape.
    steps_per_epoch = -(-np.count_nonzero(fold_weights, axis=1).max() // batch_size)
    step_count, padded_count = config.epochs * steps_per_epoch, config.epochs * -(-len(sample_weight) // batch_size)
    batches = np.zeros((len(fold_weights), padded_count, batch_size), np.int32)
    for fold_batches, rows in zip(batches, map(np.flatnonzero, fold_weights), strict=True):
        epochs = [np.resize(rng.permutation(rows), (steps_per_epoch, batch_size)) for _ in range(config.epochs)]
        fold_batches[:step_count] = np.concatenate(epochs)
    sample_weight = (sample_weight / sample_weight[sample_weight > 0].mean()).astype(np.float32)
    inputs = (initial_weights, member_x, targets.values, sample_weight, step_count, config.learning_rate)
    train = _compile_training(is_cpu_device())
    trained = jax.tree.map(np.asarray, train(probe.labels.task, inputs, candidate_x, batches))

    def extract_parameters(candidate: int, fold: int) -> HeadParameters:
        """Fuse the batch normalization into the first layer, and the target scaling into the last."""
        ((gamma, beta), *layers), (mean, variance) = jax.tree.map(lambda leaf: leaf[candidate, fold], trained)
        scale, (kernel, bias) = gamma / np.sqrt(variance + NORM_EPSILON), layers[0]
        layers[0] = (kernel * scale[:, None], bias + (beta - mean * scale) @ kernel)
        layers[-1] = (layers[-1][0] * targets.std, layers[-1][1] * targets.std + targets.mean)
        return {
            f"{key}{index}": array
            for index, layer in enumerate(layers)
            for key, array in zip(("kernel", "bias"), layer, strict=True)
        }

    return [[extract_parameters(index, fold) for fold in range(len(fold_weights))] for index in range(len(candidate_x))]


@cache
def _compile_training(for_cpu: bool) -> Callable[..., Any]:
    options = get_cpu_compiler_options() if for_cpu else None
    return jax.jit(_train_models, static_argnames="task", compiler_options=options)


def _train_models(task: Task, inputs: Any, candidate_x: jax.Array, batches: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(jax.vmap(partial(_train_model, task, inputs), (None, 0)), (0, None))(candidate_x, batches)


def _update_moving_average(decay: float, averages: Any, values: Any) -> Any:
    return jax.tree.map(lambda average, value: decay * average + (1 - decay) * value, averages, values)


def _train_model(task: Task, inputs: Any, candidate_x: jax.Array, batches: jax.Array) -> Any:
    """Return the trained weights, and the moving mean and variance."""
    initial_weights, member_x, targets, sample_weight, step_count, learning_rate = inputs

    def compute_loss(weights: Any, x: jax.Array, rows: jax.Array) -> jax.Array:
        (gamma, beta), *layers = weights
        x = x * gamma[None] + beta[None]
        for index, (kernel, bias) in enumerate(layers):
            x = (jax.nn.relu(x) if index else x) @ kernel + bias[None]
        return (sample_weight[rows] * compute_losses(x, targets[rows], task, 1)).mean()

    def run_step(step: jax.Array, state: Any) -> Any:
        weights, moving_stats, momentums, velocities = state
        rows = batches[step]
        x = jnp.hstack([member_x[rows], candidate_x[rows]])
        mean, variance = x.mean(axis=0), x.var(axis=0)
        x = (x - mean[None]) * jax.lax.rsqrt(variance + NORM_EPSILON)[None]
        gradients = jax.grad(compute_loss)(weights, x, rows)
        momentums = _update_moving_average(ADAM_BETAS[0], momentums, gradients)
        velocities = _update_moving_average(ADAM_BETAS[1], velocities, jax.tree.map(jnp.square, gradients))
        step_size = learning_rate * jnp.sqrt(1 - ADAM_BETAS[1] ** (step + 1)) / (1 - ADAM_BETAS[0] ** (step + 1))
        weights = jax.tree.map(
            lambda weight, m, v: weight - step_size * m / (jnp.sqrt(v) + ADAM_EPSILON), weights, momentums, velocities
        )
        return weights, _update_moving_average(NORM_MOMENTUM, moving_stats, (mean, variance)), momentums, velocities

    zeros, (unit_variance, zero_mean) = jax.tree.map(jnp.zeros_like, initial_weights), initial_weights[0]
    return jax.lax.fori_loop(0, step_count, run_step, (initial_weights, (zero_mean, unit_variance), zeros, zeros))[:2]
