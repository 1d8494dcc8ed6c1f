"""Small quadratic programs over non-negative weights that sum to 1, solved in batches."""

import numpy as np

from ensembler.data.pool import Array

MAX_PIVOTING_ROUNDS = 12
"""After this many rounds, weights may only leave the support, which rules out cycles."""
RELATIVE_RIDGE = 1e-6
"""The fraction of its diagonal that is added to a Hessian, which duplicate candidates make singular."""


def solve_simplex_quadratic(
    hessian: Array, linear_terms: Array, support: Array, is_allowed: Array | bool = True
) -> Array:
    """Minimize `x @ hessian @ x / 2 + linear_term @ x` over the simplex, by block principal pivoting.

    Args:
        hessian: Positive definite, `(size, size)`.
        linear_terms: One row for each program, `(programs, size)`.
        support: A guess at the mask of positive weights, broadcastable to that shape.
        is_allowed: The mask of weights that may be positive, broadcastable to that shape.

    Returns:
        The minimizers, `(programs, size)`.
    """
    support, identity = np.broadcast_to(support & is_allowed, linear_terms.shape), np.eye(len(hessian))
    round_index = 0
    while True:
        systems = np.where(support[:, :, None] & support[:, None], hessian, identity)
        solutions = np.linalg.solve(systems, np.stack([-linear_terms * support, support], axis=2))
        weights, unit_responses = solutions[..., 0], solutions[..., 1]
        multipliers = (1 - weights.sum(axis=1, keepdims=True)) / unit_responses.sum(axis=1, keepdims=True)
        weights = weights + multipliers * unit_responses
        next_support = support & (weights > 0)
        if (round_index := round_index + 1) <= MAX_PIVOTING_ROUNDS:
            next_support |= ~support & is_allowed & (weights @ hessian + linear_terms < multipliers)
        if np.array_equal(next_support, support):
            return np.where(support, weights, 0)
        support = next_support


def regularize_hessian(hessian: Array) -> Array:
    """Return `hessian` in float64, made positive definite despite float32 rounding."""
    diagonal = hessian.diagonal().astype(np.float64)
    return hessian + np.diag(RELATIVE_RIDGE * (diagonal + (np.median(diagonal) or diagonal.mean() or 1)))
