"""A pool that stays on an accelerator, and the compiled loop that runs greedy steps on it.

Trials are estimated in float32 or in integer counts. Blends and finalists are in float64. No matrix product is in
float32, so TF32 never applies. Scores are signed, so that higher is better.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ensembler.data.pool import Array
from ensembler.runtime.threads import map_in_threads
from ensembler.scoring.metric import Metric
from ensembler.scoring.sweep import DeviceKernel, Estimates

FLOAT64_RELATIVE_ERROR = 1e-13
"""Bounds the difference between the device's and the host's summation orders, in a blend or a score."""


class PlannedSteps(NamedTuple):
    """Arrays whose leading axes are `(searches, steps)`. The fields are those of `Finalists`."""

    indices: Any
    estimates: Any
    error: Any
    exact_scores: Any
    """NaN if a decision is tied, since then the score depends on the summation order."""
    chosen_index: Any
    """The trial from which the loop continued, or -1 for a step that did not run."""


class DevicePool:
    def __init__(self, kernel: DeviceKernel, metric: Metric, values: Sequence[Array], y_true: Array) -> None:
        self.kernel, self.metric = kernel, metric
        arrays = [np.asarray(y_pred) for y_pred in values]
        pool = np.empty((len(arrays), *arrays[0].shape), np.result_type(np.float32, *{array.dtype for array in arrays}))
        map_in_threads(lambda index: np.copyto(pool[index], arrays[index]), range(len(pool)))
        with jax.enable_x64(True):
            self.pool, self.y_true, self.kernel_args = jax.device_put((pool, y_true, kernel.args))

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        """See `Sweep.score_candidate_batch`."""
        with jax.enable_x64(True):
            all_scores = jax.device_get(_score_pool(self.metric, self.pool, self.y_true, np.stack(sample_weights)))
        return [Estimates(scores, FLOAT64_RELATIVE_ERROR * np.abs(scores).max()) for scores in all_scores]

    def plan_steps(
        self,
        sample_weights: Sequence[Array],
        coefficients: Array,
        is_allowed: Array,
        thresholds: Array,
        weight_grids: Array,
        *,
        max_steps: int,
        finalist_count: int,
        is_approximate: bool,
    ) -> PlannedSteps:
        """Run up to `max_steps` steps of every search, in one compiled call.

        Args:
            sample_weights: For each search, `(rows,)`.
            coefficients: Each candidate's weight in the current blend, `(searches, candidates)`.
            is_allowed: The selectable candidates, `(searches, candidates)`. A search with none is skipped.
            thresholds: The score that the next step must exceed and the minimum gain after it, `(searches, 2)`.
            weight_grids: The weights to try, `(steps, weights)`.
            max_steps: At most `len(weight_grids)`.
            finalist_count: The number of trials to return for each step.
            is_approximate: See `Finalists`.
        """
        kernel_weights = np.stack(map_in_threads(self.kernel.encode_weights, sample_weights))
        searches = (np.stack(sample_weights), kernel_weights, coefficients, is_allowed, thresholds)
        finalist_count = min(finalist_count, len(self.pool) * weight_grids.shape[1])
        static_args = (self.metric, self.kernel.prepare_pool, self.kernel.estimate_trials, finalist_count)
        with jax.enable_x64(True):
            arrays = (self.pool, self.y_true, self.kernel_args, searches, weight_grids, max_steps, is_approximate)
            return jax.device_get(_plan_steps(*static_args, *arrays))


@jax.jit(static_argnums=0)
def _score_pool(metric: Metric, pool: jax.Array, y_true: Any, sample_weights: jax.Array) -> jax.Array:
    def score_candidates(sample_weight: Any) -> jax.Array:
        return jax.vmap(lambda y_pred: metric.score(y_true, y_pred.astype(np.float64), sample_weight))(pool)

    return jax.lax.map(score_candidates, sample_weights.astype(np.float64))


def _has_tied_decision(y_true: jax.Array, y_pred: jax.Array, sample_weight: jax.Array) -> jax.Array:
    if y_true.ndim < y_pred.ndim:
        is_tied = (y_pred >= y_pred.max(axis=1, keepdims=True) - FLOAT64_RELATIVE_ERROR).sum(axis=1) > 1
    else:
        is_tied = (abs(y_pred - 0.5) <= FLOAT64_RELATIVE_ERROR).reshape(len(y_pred), -1).any(axis=1)
    return (is_tied & (sample_weight > 0)).any()


@jax.jit(static_argnums=(0, 1, 2, 3))
def _plan_steps(
    metric: Metric,
    prepare_pool: Any,
    estimate_trials: Any,
    finalist_count: int,
    pool: jax.Array,
    y_true: Any,
    kernel_args: Any,
    searches: tuple[jax.Array, ...],
    weight_grids: jax.Array,
    max_steps: jax.Array,
    is_approximate: jax.Array,
) -> PlannedSteps:
    sign, prepared_pool = 1 if metric.higher_is_better else -1, prepare_pool(pool, *kernel_args)

    def plan_search(search: tuple[Any, ...]) -> PlannedSteps:
        sample_weight, kernel_weight, coefficients, is_allowed, (first_threshold, min_gain) = search
        sample_weight = sample_weight.astype(np.float64)

        def run_step(blend: jax.Array, weights: jax.Array, threshold: jax.Array) -> tuple[Any, Any, PlannedSteps]:
            def blend_trial(index: jax.Array) -> jax.Array:
                weight = weights[index // len(pool)]
                return (1 - weight) * blend + weight * pool[index % len(pool)]

            estimates, error = estimate_trials(prepared_pool, blend, kernel_weight, weights, *kernel_args)
            estimates = jnp.where(is_allowed[None] & ~jnp.isnan(estimates.T), sign * estimates.T, -jnp.inf).ravel()
            indices = jnp.argsort(-estimates, stable=True)[:finalist_count].astype(np.int32)
            estimates, y_preds = estimates[indices], jax.vmap(blend_trial)(indices)
            scores = sign * jax.vmap(lambda y_pred: metric.score(y_true, y_pred, sample_weight))(y_preds)
            scores = jnp.where(estimates > -jnp.inf, scores, -jnp.inf)
            is_best = scores >= scores.max() - FLOAT64_RELATIVE_ERROR * abs(scores.max())
            best = jnp.where(is_best, indices, np.iinfo(np.int32).max).argmin()
            chosen = jnp.where(is_approximate, (scores > threshold).argmax(), best)
            is_tied = jax.vmap(lambda y_pred: _has_tied_decision(y_true, y_pred, sample_weight))(y_preds)
            exact_scores = jnp.where(is_tied & (metric.reads == "decisions"), jnp.nan, scores)
            return (
                y_preds[chosen],
                scores[chosen],
                PlannedSteps(indices, estimates, error, exact_scores, indices[chosen]),
            )

        def advance_loop(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, step, blend, threshold, planned = carry
            blend, score, outputs = run_step(blend, weight_grids[step], threshold)
            planned = jax.tree.map(lambda array, row: array.at[step].set(row), planned, outputs)
            return (score > threshold) & (step + 1 < max_steps), step + 1, blend, score + min_gain, planned

        blend = (coefficients.reshape(-1, *[1] * (pool.ndim - 1)) * pool).sum(axis=0)
        output_specs = jax.eval_shape(run_step, blend, weight_grids[0], first_threshold)[2]
        planned = jax.tree.map(lambda spec: jnp.full((len(weight_grids), *spec.shape), -1, spec.dtype), output_specs)
        initial = (is_allowed.any(), 0, blend, first_threshold, planned)
        return jax.lax.while_loop(lambda carry: carry[0], advance_loop, initial)[-1]

    return jax.lax.map(plan_search, searches)
