"""The test that decides whether a fitted model is kept."""

import numpy as np

from ensembler.data.pool import Array


def is_significant_gain(row_gains: Array, units: Array, min_z_score: float) -> bool:
    """Whether the summed gain exceeds `min_z_score` standard errors. With only one unit, it does not.

    Args:
        row_gains: The baseline's loss minus the model's, `(rows,)`.
        units: The index of each row's independent unit, such as its group, `(rows,)`.
        min_z_score: The number of standard errors.
    """
    row_counts, unit_gains = np.bincount(units), np.bincount(units, row_gains)
    unit_count, total = np.count_nonzero(row_counts), unit_gains.sum()
    deviations = unit_gains - total * row_counts / len(units)
    return bool(
        unit_count > 1 and total > min_z_score * np.sqrt(deviations @ deviations * unit_count / (unit_count - 1))
    )
