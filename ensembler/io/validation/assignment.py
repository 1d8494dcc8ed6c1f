"""The permutation of columns that matches a reference best."""

from collections.abc import Iterator

import numpy as np

from ensembler.data.pool import Array

MAX_PERMUTED_COLUMNS = 1000
"""With more columns, no permutation is searched for: the score matrix is quadratic in their number."""
_FALSE_REFUSAL_RATE = 1e-3
_MAX_SCORE_RATIO = 0.7
"""A permutation is far better only if the current order has at most this fraction of its score."""
_MIN_GAIN_Z_SCORE = 3.0
_MAX_SCORE = 1e100


def solve_assignment(scores: Array) -> Array:
    """For each row of a square matrix, its column in the assignment with the highest sum (Hungarian algorithm)."""
    scores = np.nan_to_num(scores, posinf=_MAX_SCORE, neginf=-_MAX_SCORE)  # The search needs finite sums to end.
    size = len(scores)
    row_potential, column_potential = np.zeros(size), np.zeros(size + 1)
    assigned_row = np.full(size + 1, -1)
    for row in range(size):
        assigned_row[size], column = row, size
        slack, previous = np.full(size, np.inf), np.full(size, size)
        visited = np.zeros(size + 1, bool)
        while (current_row := assigned_row[column]) >= 0:
            visited[column] = True
            reduced = -scores[current_row] - row_potential[current_row] - column_potential[:size]
            improved = ~visited[:size] & (reduced < slack)
            slack[improved], previous[improved] = reduced[improved], column
            column = int(np.where(visited[:size], np.inf, slack).argmin())
            step = slack[column]
            row_potential[assigned_row[visited]] += step
            column_potential[visited] -= step
            slack -= step
        while column != size:
            assigned_row[column], column = assigned_row[previous[column]], int(previous[column])
    return np.argsort(assigned_row[:size])


def iterate_cycles(permutation: Array) -> Iterator[Array]:
    """The indices in each cycle of two or more."""
    visited = permutation == np.arange(len(permutation))
    for index in range(len(permutation)):
        cycle = []
        while not visited[index]:
            visited[index] = True
            cycle.append(index)
            index = int(permutation[index])
        if cycle:
            yield np.array(cycle)


def has_better_column(z_scores: Array, min_z_score: float) -> Array:
    """Whether any reference column in `(..., reference, column)` scores far better with another column than its own."""
    own_scores = np.diagonal(z_scores, axis1=-2, axis2=-1)
    best_scores = z_scores.max(axis=-1)
    return np.asarray(((best_scores > min_z_score) & (own_scores < _MAX_SCORE_RATIO * best_scores)).any(axis=-1))


def find_better_permutation(z_scores: Array, test_count: int) -> Array | None:
    """For each reference column, the column that holds it, or None unless that is far better than the current order.

    `z_scores` is `(reference, column)`. A calibrated model has each class's highest score in that class's own
    column, however weak it is, so only noise and miscalibration favor a permutation. A cycle of m among k
    columns is one of at most k^m, which gives the union bound on its score over `test_count` matrices.
    """
    if not has_better_column(z_scores, _MIN_GAIN_Z_SCORE):
        return None
    permutation = solve_assignment(z_scores)
    is_significant = False
    for cycle in list(iterate_cycles(permutation)):
        proposed, current = z_scores[cycle, permutation[cycle]].sum(), z_scores[cycle, cycle].sum()
        bound = np.sqrt(2 * (len(cycle) * np.log(len(z_scores)) + np.log(test_count / _FALSE_REFUSAL_RATE)))
        gain_z_score = (proposed - current) / np.sqrt(2 * len(cycle))
        is_far_better = gain_z_score > _MIN_GAIN_Z_SCORE and current < _MAX_SCORE_RATIO * proposed
        # Grades that are biased upward favor a rotation too, but the class that wraps around loses by it.
        is_far_better &= (z_scores[cycle, cycle] - z_scores[cycle, permutation[cycle]]).max() < _MIN_GAIN_Z_SCORE
        is_significant |= bool(is_far_better and proposed > bound * np.sqrt(len(cycle)))
        if gain_z_score < 1:
            permutation[cycle] = cycle
    return permutation if is_significant else None
