"""Rounding to ordinal labels (grades). Metrics and writers share it, so that a score describes the submission."""

from typing import Any


def find_nearest_grade(values: Any, grades: Any) -> Any:
    """Return the index of the nearest of the sorted `grades` for each value, in NumPy or JAX.

    `grades` may be padded with infinity. Ties are broken as `rint` does when the grades are consecutive.
    """
    xp = values.__array_namespace__()
    upper_bounds = xp.append((grades[:-1] + grades[1:]) / 2, xp.inf)
    index = xp.searchsorted(upper_bounds, values)
    return index + ((upper_bounds[index] == values) & ((index + grades[0]) % 2 == 1))
