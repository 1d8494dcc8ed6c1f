"""Duplicate rows of embeddings, as oversampling or a repeated input produces them.

A partition of the rows is an array that holds, for each row, the index of the first row in its set.
"""

import numpy as np

from ensembler.data.pool import Array

PREFILTER_COLUMN_COUNT = 16
"""Only rows that collide in this many columns are read in full."""
MAX_CATEGORY_COUNT = 25
MIN_ROWS_PER_CATEGORY = 5
"""A matrix with so few distinct rows, repeated this often on average, encodes a categorical feature."""
MAX_EXPECTED_COLLISIONS = 0.01
"""Identical rows are duplicates if independent columns would produce that row less often than this."""


def find_first_rows(keys: Array) -> Array:
    """Return the partition of the rows by equal `keys`."""
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows[inverse]


def find_repeated_rows(partition: Array) -> Array:
    """Return the mask of rows whose set has more than one row."""
    return np.bincount(partition)[partition] > 1


def find_identical_rows(matrix: Array) -> Array:
    """Return the partition of `matrix` `(rows, width)` into identical rows. Adding zero normalizes -0.0."""
    prefix = np.add(matrix[:, :PREFILTER_COLUMN_COUNT], 0.0, order="C")
    partition = find_first_rows(prefix.view(f"V{prefix[0].nbytes}").ravel())
    rows = np.flatnonzero(find_repeated_rows(partition))
    hashes = np.array([hash((matrix[row] + 0.0).tobytes()) for row in rows], np.int64)
    partition[rows] = rows[find_first_rows(hashes)]
    return partition


def find_duplicate_rows(matrix: Array, partition: Array) -> Array:
    """Return the mask of repeated rows in `partition` that low-cardinality features do not explain.

    New rows collide with training rows in such features too, so splitting those rows across folds is no leak.
    An all-zero row is the usual placeholder for a missing input.
    """
    row_count = len(partition)
    set_sizes = np.bincount(partition, minlength=row_count)
    if np.count_nonzero(set_sizes) <= min(MAX_CATEGORY_COUNT, row_count / MIN_ROWS_PER_CATEGORY):
        return np.zeros(row_count, bool)
    first_rows = np.array([row for row in np.flatnonzero(set_sizes > 1) if matrix[row].any()], int)
    expected_collisions = np.full(len(first_rows), float(row_count))
    for column in matrix.T:
        if (expected_collisions < MAX_EXPECTED_COLLISIONS).all():
            break
        _, inverse, value_counts = np.unique(column, return_inverse=True, return_counts=True)
        expected_collisions *= value_counts[inverse[first_rows]] / row_count
    return np.isin(partition, first_rows[expected_collisions < MAX_EXPECTED_COLLISIONS])


def refine_partition(first: Array, second: Array) -> Array:
    """Return the partition whose rows share a set in both arguments."""
    return find_first_rows(first * len(second) + second)


def merge_partitions(first: Array, second: Array) -> Array:
    """Return the connected components of rows that share a set in either argument."""
    from scipy.sparse import coo_array  # Imported late: most runs have no duplicates.
    from scipy.sparse.csgraph import connected_components

    row_count = len(first)
    edges = (np.tile(np.arange(row_count), 2), np.concatenate([first, second]))
    graph = coo_array((np.ones(2 * row_count), edges), (row_count, row_count))
    return find_first_rows(connected_components(graph, directed=False)[1])
