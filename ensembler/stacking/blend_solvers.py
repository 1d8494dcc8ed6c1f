"""Newton solvers for the non-negative weights of a blend. Each returns the last quadratic model of its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ensembler.data.pool import Array
from ensembler.stacking.linear_algebra import MIN_HESSIAN_VALUES, compute_weighted_gram, sample_by_importance
from ensembler.stacking.links import apply_link
from ensembler.stacking.losses import Loss
from ensembler.stacking.newton import MAX_STEP_HALVINGS
from ensembler.stacking.quadratic import regularize_hessian, solve_simplex_quadratic

MAX_NEWTON_ITERATIONS = 12
HESSIAN_VALUES_PER_CANDIDATE = 100
CONVERGENCE_TOLERANCE = 1e-4
"""The solver stops when a step would gain less than this fraction of the loss."""
MAX_CURVATURE_CHANGE, MIN_LOSS_RATIO = 0.05, 0.25
"""A Hessian is reused until the curvature has changed by this fraction, or the loss has fallen to this fraction.
After such a fall, the vectors must be centered on the new blend for float32 to resolve their differences."""

PAIRWISE_STEP_SIZES = (0.7, 0.7, 1.0)
PAIRWISE_BANDWIDTH = 0.7
"""A sigmoid smooths each pair's order. Its width, in standard deviations of the blend, is this times the size of the
rarer class to the power -1/5, as in kernel density estimation."""
PAIRWISE_CURVATURE = 0.8
"""The sigmoid is not convex, so its slope times its width times this stands in for its curvature."""
PAIRWISE_BIN_COUNT, PAIRWISE_RANGE = 160, 5.0
"""Pairs are counted between bins of the blend, which cover this many standard deviations on each side."""
PAIRWISE_SMOOTHING = 1e-6


@dataclass(frozen=True)
class QuadraticModel:
    """A blend's loss near some weights, as `weights @ hessian @ weights / 2 + linear_term @ weights`.

    Attributes:
        weights: The best weights found, `(candidates,)`.
        loss: The loss of the blend.
        blend_gradient: The derivative of the loss with respect to each value of the blend, `(values,)`.
        compute_term_changes: Maps relative changes of the values' weights `(samples, values)` to the first-order
            changes of `linear_term`, `(samples, candidates)`.
    """

    weights: Array
    loss: float
    hessian: Array
    linear_term: Array
    blend_gradient: Array
    compute_term_changes: Callable[[Array], Array]


def _blend_vectors(vectors: Array, weights: Array) -> Array:
    return weights.astype(np.float32)[None] @ vectors


def _estimate_hessian(directions: Array, curvature: Array) -> Array:
    """Gradients are exact, so the error of a sampled Hessian costs an iteration, and does not move the optimum."""
    sample_size = max(MIN_HESSIAN_VALUES, HESSIAN_VALUES_PER_CANDIDATE * len(directions))
    sample, factors = sample_by_importance(curvature * np.einsum("cn,cn->n", directions, directions), sample_size)
    return compute_weighted_gram(directions.take(sample, axis=1), curvature[sample] * factors)


def minimize_pointwise_loss(vectors: Array, weights: Array, make_loss: Callable[[Array], Loss]) -> QuadraticModel:
    """Minimize the loss of `weights @ vectors`, from the initial `weights`. `make_loss` takes their blend."""
    hessian_curvature, hessian_loss, directions = np.zeros(1), np.inf, np.empty_like(vectors)
    loss = make_loss(blend := _blend_vectors(vectors, weights))
    expansion = loss.expand_at(blend)
    for _ in range(MAX_NEWTON_ITERATIONS):
        total, (blend_gradient,), (curvature,) = expansion.total, expansion.gradient, expansion.curvature
        curvature_change = abs(curvature - hessian_curvature).sum()
        if total < MIN_LOSS_RATIO * hessian_loss or curvature_change > MAX_CURVATURE_CHANGE * curvature.sum():
            # The weights sum to 1, so the model is the same for directions from any origin.
            np.subtract(vectors, blend, out=directions)
            hessian = regularize_hessian(_estimate_hessian(directions, curvature))
            hessian_curvature, hessian_loss = curvature, total
        gradient = directions @ blend_gradient
        linear_term = gradient - hessian @ weights
        step = solve_simplex_quadratic(hessian, linear_term[None], weights > 0)[0] - weights
        if -step @ (gradient + hessian @ step / 2) <= CONVERGENCE_TOLERANCE * total:
            break
        for _ in range(MAX_STEP_HALVINGS):
            if (expansion := loss.expand_at(blend := _blend_vectors(vectors, weights + step))).total < total:
                break
            step /= 2
        else:
            break
        weights = weights + step
        if (refitted_loss := loss.refit_to(blend)) is not loss:
            loss, expansion = refitted_loss, refitted_loss.expand_at(blend)
    return QuadraticModel(
        weights, total, hessian, linear_term, blend_gradient, lambda changes: (changes * blend_gradient) @ directions.T
    )


def minimize_pairwise_loss(
    vectors: Array, weights: Array, y_true: Array, sample_weight: Array, are_probabilities: bool
) -> QuadraticModel:
    """Minimize the smoothed count of (positive, negative) pairs that the blend puts in the wrong order: 1 - AUC."""
    for step_size in PAIRWISE_STEP_SIZES:
        model = _build_pairwise_model(vectors, weights, y_true, sample_weight, are_probabilities)
        weights = weights + step_size * (model.weights - weights)
    return model


def _build_pairwise_model(
    vectors: Array, weights: Array, y_true: Array, sample_weight: Array, are_probabilities: bool
) -> QuadraticModel:
    """With `z` the scaled logit of the blend and `J` its Jacobian, a pair `(i, j)` costs `sigmoid(z[j] - z[i])`.

    With `k` the sigmoid's slope there, the pair adds `k * (J[j] - J[i])` to the gradient, and `k` times the outer
    product of that difference to the Hessian. `k` depends only on the two rows' bins, so sums over bins suffice.
    """
    (blend,) = _blend_vectors(vectors, weights)
    scores, slopes = blend, np.ones_like(blend)
    if are_probabilities:
        blend = blend.clip(0, 1)
        scores = apply_link(blend, "logit", PAIRWISE_SMOOTHING)
        slopes = 1 / (blend + PAIRWISE_SMOOTHING) + 1 / (1 - blend + PAIRWISE_SMOOTHING)
    relative_bandwidth = PAIRWISE_BANDWIDTH * max(1, int(np.bincount(y_true).min())) ** -0.2
    bandwidth = relative_bandwidth * (float(scores.std()) or 1.0)
    scores, slopes, limit = (
        (scores - scores.mean()) / bandwidth,
        slopes / bandwidth,
        PAIRWISE_RANGE / relative_bandwidth,
    )
    # The last direction scales the scores. That changes the smoothed loss but not the order, so it is projected out.
    jacobian = np.empty((len(vectors) + 1, len(scores)), np.float32)
    np.subtract(vectors, blend, out=jacobian[:-1])
    jacobian[:-1] *= slopes
    jacobian[-1] = scores

    bins = np.rint((scores.clip(-limit, limit) + limit) * ((PAIRWISE_BIN_COUNT - 1) / (2 * limit))).astype(np.intp)
    bins += PAIRWISE_BIN_COUNT * y_true  # The negatives' bins come first.
    pair_losses, kernel = _build_pair_kernel(limit)
    bin_weights = np.bincount(bins, sample_weight, len(kernel))
    bin_sums = np.array([np.bincount(bins, row * sample_weight, len(kernel)) for row in jacobian])
    partner_sums, row_weights = bin_sums @ kernel, sample_weight * (kernel @ bin_weights).astype(np.float32)[bins]

    signs, gram = (1 - 2 * y_true).astype(np.float32), compute_weighted_gram(jacobian, row_weights)
    hessian = PAIRWISE_CURVATURE * relative_bandwidth * (gram - partner_sums @ bin_sums.T)
    projection = np.c_[np.eye(len(weights)), -hessian[:-1, -1] / (hessian[-1, -1] or 1)]
    rounding_error = np.finfo(np.float32).resolution * gram.diagonal()[:-1]
    hessian = regularize_hessian(projection @ hessian @ projection.T + np.diag(rounding_error))
    linear_term = projection @ (jacobian @ (signs * row_weights)) - hessian @ weights

    def compute_term_changes(changes: Array) -> Array:
        bin_sums = [np.bincount(bins, change, len(kernel)) for change in changes * (signs * sample_weight)]
        bin_changes = np.reshape(bin_sums, (len(changes), len(kernel)))
        return ((changes * (signs * row_weights)) @ jacobian.T - bin_changes @ partner_sums.T) @ projection.T

    return QuadraticModel(
        solve_simplex_quadratic(hessian, linear_term[None], weights > 0)[0],
        float(bin_weights[:PAIRWISE_BIN_COUNT] @ pair_losses @ bin_weights[PAIRWISE_BIN_COUNT:]),
        hessian,
        linear_term,
        signs * row_weights * slopes,
        compute_term_changes,
    )


@lru_cache(8)
def _build_pair_kernel(limit: float) -> tuple[Array, Array]:
    """Return the loss for each bin of a negative and of a positive, and its slope for any two of both classes' bins."""
    centers = np.linspace(-limit, limit, PAIRWISE_BIN_COUNT)
    pair_losses = 1 / (1 + np.exp(centers[None] - centers[:, None]))
    return pair_losses, np.kron([[0, 1], [1, 0]], pair_losses * (1 - pair_losses))
