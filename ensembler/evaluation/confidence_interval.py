"""Bootstrap confidence intervals for the gain over a baseline."""

from collections.abc import Callable

import numpy as np

from ensembler.data.pool import Array
from ensembler.search.bootstrap import compute_standard_error


def apply_nadeau_bengio_correction(interval: tuple[float, float], fold_count: int) -> tuple[float, float]:
    """Widen `interval` for the variance due to the training rows, which a bootstrap of fixed predictions omits."""
    center, half_width = np.mean(interval), np.ptp(interval) / 2 * np.sqrt(1 + fold_count / max(1, fold_count - 1))
    return float(center - half_width), float(center + half_width)


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t. From 20 on, a series is accurate to 1e-5 and avoids SciPy."""
    if degrees_of_freedom >= 20:
        return float(np.polyval([1.5895, 2.556, 2.8225, 2.372272, 1.959964], 1 / degrees_of_freedom))
    from scipy.special import stdtrit

    return stdtrit(degrees_of_freedom, 0.975)


def compute_gain_interval(
    compute_gain: Callable[[Array], float],
    block_count: int,
    sample_count: int,
    rng: np.random.Generator,
    is_thread_safe: bool = False,
) -> tuple[float, float] | None:
    """Return the 95% interval of a gain, from its bootstrap standard error.

    `compute_gain` takes the multiplicity of each block. Returns None for one block, or if few resamples have a score.
    """
    standard_error = compute_standard_error(compute_gain, block_count, sample_count, rng, is_thread_safe)
    if standard_error is None:
        return None
    center = compute_gain(np.ones(block_count))
    half_width = _compute_t_quantile(standard_error.degrees_of_freedom) * standard_error.value
    return center - half_width, center + half_width
