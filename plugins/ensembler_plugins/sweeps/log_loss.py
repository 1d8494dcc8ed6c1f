"""Log loss by branch and bound, which evaluates no logarithm for most candidates.

With the likelihood of the true label `b` for the blend and `c` for a candidate, the gain is
`mean(log(1 + weight * d / b))`, where `d = c - b`. As `log(1 + x) <= x - x**2 / (2 * max(1, 1 + x))`, the gain is at
most `weight * mean(d / b) - weight**2 * mean(d**2 / (b * max(b, c))) / 2`. Candidates are evaluated in descending
order of that bound until it falls below the best gain. The gain is concave, so bisection finds its maximum.

In this module, `blend` and `candidate` hold flattened likelihoods, and `value_weights` sums to 1 over them.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ensembler import Estimates, Labels, Trials
from ensembler.extend import (
    Array,
    BatchSweep,
    DeviceKernel,
    broadcast_sample_weights,
    compute_candidate_means,
    make_candidate_batches,
    should_use_numpy,
)
from ensembler_plugins.metrics.base import LOG_LOSS_EPSILON, get_array_namespace, make_likelihood_getter

_BOUND_RELATIVE_TOLERANCE, _BOUND_ABSOLUTE_TOLERANCE = 1e-4, 1e-7
_SCORE_RELATIVE_ERROR, _SCORE_ABSOLUTE_ERROR = 1e-5, 5e-8
_BATCH_GROWTH_FACTOR = 4


class LogLossSweep(BatchSweep):
    def __init__(self, values: Sequence[Array], labels: Labels) -> None:
        self.values, self.y_true, self.shape = values, labels.y, labels.y.shape
        self.is_on_host = True
        get_likelihood = make_likelihood_getter(labels.y, values[0].shape)
        self.get_likelihood: Callable[[Array], Array] = lambda y_pred: np.maximum(
            get_likelihood(y_pred), LOG_LOSS_EPSILON
        ).ravel()

    @cached_property
    def batches(self) -> Any:
        self.is_on_host &= should_use_numpy(self.values)
        return make_candidate_batches(self.values, self.get_likelihood)

    def make_device_kernel(self) -> DeviceKernel:
        encode_weights = partial(_compute_value_weights, self.shape)
        return DeviceKernel(_compute_pool_likelihoods, _estimate_device_trials, encode_weights, (self.y_true,))

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        value_weights = [_compute_value_weights(self.shape, sample_weight) for sample_weight in sample_weights]
        all_losses = -compute_candidate_means(
            self.values, lambda y_pred: np.log(self.get_likelihood(y_pred)), value_weights
        )
        return [Estimates(losses, _SCORE_RELATIVE_ERROR * losses.min()) for losses in all_losses]

    def score_trials(self, trials: Trials) -> Estimates:
        blend, weights = self.get_likelihood(trials.blend), trials.weights
        value_weights = _compute_value_weights(self.shape, trials.sample_weight)
        derivatives, curvatures = self.batches.map_candidates(_compute_bound_terms, blend, value_weights / blend).T
        bounds = (np.outer(derivatives, weights) - np.outer(curvatures, weights**2 / 2)).max(axis=1)
        bounds += _BOUND_RELATIVE_TOLERANCE * np.abs(bounds) + _BOUND_ABSOLUTE_TOLERANCE
        pending = np.flatnonzero(trials.is_allowed)
        pending = pending[np.argsort(-bounds[pending], kind="stable")]

        gains, batch_size = np.full((len(bounds), len(weights)), np.nan), _BATCH_GROWTH_FACTOR
        while len(pending):
            batch, pending, batch_size = pending[:batch_size], pending[batch_size:], _BATCH_GROWTH_FACTOR * batch_size
            maxima = self.batches.map_candidates(_find_best_weights, blend, value_weights, weights, among=batch)
            weight_indices, batch_gains = np.hsplit(maxima, 2)
            gains[batch[:, None], weight_indices.astype(int)] = batch_gains
            best_gain = np.nanmax(gains)
            pending = pending[bounds[pending] >= best_gain]
        error_bound = _SCORE_RELATIVE_ERROR * abs(best_gain) + _SCORE_ABSOLUTE_ERROR
        return Estimates(-(value_weights * np.log(blend)).sum() - gains, error_bound)


def _compute_value_weights(shape: tuple[int, ...], sample_weight: Array) -> Array:
    return broadcast_sample_weights(sample_weight, shape).ravel()


def _compute_likelihood(y_pred: Any, y_true: Any) -> Any:
    return make_likelihood_getter(y_true, y_pred.shape)(y_pred).clip(LOG_LOSS_EPSILON).ravel()


def _compute_pool_likelihoods(pool: Any, y_true: Any) -> Any:
    from jax import vmap

    return vmap(lambda y_pred: _compute_likelihood(y_pred, y_true).astype(np.float32))(pool)


def _estimate_device_trials(pool: Any, blend: Any, value_weights: Any, weights: Any, y_true: Any) -> tuple[Any, Any]:
    """Bisect for every candidate, which an accelerator does faster than it can branch on the bound."""
    from jax import vmap

    xp, blend = get_array_namespace(pool), _compute_likelihood(blend, y_true)
    args = [array.astype(np.float32) for array in (blend, value_weights, weights)]
    weight_indices, best_gains = xp.hsplit(vmap(lambda candidate: _find_best_weights(candidate, *args))(pool), 2)
    gains = xp.full((len(pool), len(weights)), xp.nan)
    gains = gains.at[xp.arange(len(pool))[:, None], weight_indices.astype(int)].set(best_gains)
    error_bound = _SCORE_RELATIVE_ERROR * abs(best_gains.max()) + _SCORE_ABSOLUTE_ERROR
    return _compute_log_loss(blend, value_weights) - gains, error_bound


def _compute_log_loss(candidate: Any, value_weights: Any) -> Any:
    return -(value_weights * get_array_namespace(candidate).log(candidate)).sum(axis=-1)


def _compute_bound_terms(candidate: Any, blend: Any, gradient: Any) -> Any:
    xp, direction = get_array_namespace(candidate), candidate - blend
    curvature = (gradient * (direction**2 / xp.maximum(blend, candidate))).sum(axis=-1)
    return xp.stack([(gradient * direction).sum(axis=-1), curvature], axis=-1)


def _find_best_weights(candidate: Any, blend: Any, value_weights: Any, weights: Any) -> Any:
    """Return the indices of the two weights that bracket the maximum, followed by their gains."""
    xp = get_array_namespace(candidate)
    low, high = (xp.full(candidate.shape[:-1], index) for index in (0, len(weights) - 1))

    def compute_likelihood(weight_index: Any) -> Any:
        weight = weights[weight_index][..., None]
        return (1 - weight) * blend + weight * candidate

    for _ in range((len(weights) - 1).bit_length()):
        middle = (low + high) // 2
        is_increasing = (value_weights * (candidate - blend) / compute_likelihood(middle)).sum(axis=-1) > 0
        low, high = xp.where(is_increasing, middle, low), xp.where(is_increasing, high, middle)
    gains = [(value_weights * xp.log(compute_likelihood(index) / blend)).sum(axis=-1) for index in (low, high)]
    return xp.stack([low, high, *gains], axis=-1)
