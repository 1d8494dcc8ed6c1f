"""The compiled functions of `JitSweep`."""

import jax
import jax.numpy as jnp

from ensembler.scoring.jax_batches import map_leading_rows
from ensembler.scoring.metric import Metric


@jax.jit(static_argnames="metric")
def score_trial_chunk(
    metric: Metric,
    y: jax.Array,
    blend: jax.Array,
    sample_weight: jax.Array,
    batch: jax.Array,
    offsets: jax.Array,
    weights: jax.Array,
    count: jax.Array,
) -> jax.Array:
    """Score the first `count` of the trials `(offsets, weights)`."""

    def score_trial(offset: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.asarray(
            metric.estimate(y, (1 - weight) * blend + weight * batch[offset], sample_weight), jnp.float32
        )

    with jax.default_matmul_precision("highest"):
        return map_leading_rows(count, score_trial, offsets, weights)


@jax.jit(static_argnames="metric")
def compute_score_gradient(metric: Metric, y: jax.Array, blend: jax.Array, sample_weight: jax.Array) -> jax.Array:
    return jnp.nan_to_num(
        jax.grad(lambda y_pred: metric.compute_surrogate_score(y, y_pred, sample_weight))(blend), posinf=0, neginf=0
    )
