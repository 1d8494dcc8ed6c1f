"""Gram matrices and penalized linear systems, as the Newton solvers need them."""

import numpy as np

from ensembler.data.pool import Array

CHUNK_VALUE_COUNT, MIN_CHUNK_LENGTH = 2**19, 128
"""A chunk of this many float32 values stays in the processor's cache between the operations on it."""
MIN_HESSIAN_VALUES = 5000
"""A Hessian is estimated from a sample of at least this size."""
UNIFORM_SAMPLE_FRACTION = 0.1
"""This part of a sample ignores the importances, which bounds the factors."""
MAX_DIRECT_SIZE = 128
"""Larger systems are solved by conjugate gradients, which share each pass over a Hessian between all penalties."""
MAX_CG_ITERATIONS, CG_TOLERANCE = 50, 1e-5


def split_into_chunks(length: int, width: int) -> list[slice]:
    """Split `length` rows of `width` values into equal ranges of at most about `CHUNK_VALUE_COUNT` values."""
    count = -(-length // max(MIN_CHUNK_LENGTH, CHUNK_VALUE_COUNT // width))
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def compute_weighted_gram(vectors: Array, weights: Array) -> Array:
    """Return `(vectors * weights) @ vectors.T` in float64, for non-negative `weights` `(values,)`."""
    gram, scales = np.zeros((len(vectors),) * 2), np.sqrt(weights)
    for chunk in split_into_chunks(len(weights), len(vectors)):
        scaled = vectors[:, chunk] * scales[chunk]
        gram += scaled @ scaled.T
    return gram


def sample_by_importance(importances: Array, sample_size: int) -> tuple[Array, Array]:
    """Return about `sample_size` increasing indices at most, and the factors that make a sum over them unbiased.

    An index is kept with a probability that follows its non-negative importance, by systematic sampling. So the
    large terms of a heavy-tailed sum are all kept, with the factor 1.
    """
    count, total = len(importances), float(importances.sum(dtype=np.float64))
    if count <= min(sample_size, MIN_HESSIAN_VALUES) or not total > 0:
        return np.arange(count), np.ones(count, np.float32)
    shares = importances * ((1 - UNIFORM_SAMPLE_FRACTION) / total) + UNIFORM_SAMPLE_FRACTION / count
    probabilities = np.minimum(sample_size * shares, 1).astype(np.float64)
    totals = probabilities.cumsum()
    indices = totals.searchsorted(np.arange(0.5, totals[-1]))
    return indices, (1 / probabilities[indices]).astype(np.float32)


def solve_penalized_systems(hessians: Array, penalties: Array, right_sides: Array) -> Array:
    """Solve `(hessian + diag(penalty)) @ x = right_side` for every pair of a system and a penalty.

    Args:
        hessians: Positive semidefinite, `(systems, size, size)`.
        penalties: Positive, `(penalties, size)`.
        right_sides: `(systems, size)`.

    Returns:
        The solutions, `(systems, penalties, size)`.
    """
    if (size := penalties.shape[1]) <= MAX_DIRECT_SIZE:
        matrices = hessians[:, None] + penalties[:, None] * np.eye(size)
        return np.linalg.solve(matrices, right_sides[:, None, :, None])[..., 0]
    hessians, penalties = hessians.astype(np.float32, copy=False), penalties.astype(np.float32)
    diagonals = hessians.diagonal(axis1=1, axis2=2)[:, None] + penalties
    residuals = np.repeat(right_sides[:, None], len(penalties), axis=1).astype(np.float32)
    solutions, directions = np.zeros_like(residuals), residuals / diagonals
    norms = initial_norms = np.vecdot(residuals, directions)
    for _ in range(MAX_CG_ITERATIONS):
        if not (is_active := norms > CG_TOLERANCE * initial_norms).any():
            break
        products = directions @ hessians + penalties * directions
        steps = np.divide(norms, np.vecdot(directions, products), out=np.zeros_like(norms), where=is_active)
        solutions += steps[..., None] * directions
        residuals -= steps[..., None] * products
        previous_norms, norms = norms, np.vecdot(residuals, preconditioned := residuals / diagonals)
        momenta = np.divide(norms, previous_norms, out=np.zeros_like(norms), where=is_active)
        directions = preconditioned + momenta[..., None] * directions
    return solutions
