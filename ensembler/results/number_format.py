"""Formats scores and gains with enough digits to show their differences, and no more."""

import math
from collections.abc import Iterable
from itertools import pairwise
from statistics import median

MIN_SCORE_DIGITS, MAX_SCORE_DIGITS, GAIN_DIGITS = 4, 8, 2
"""Counts of significant digits."""
_FIXED_POINT_EXPONENTS = range(-4, 12)
_ROUNDING_TOLERANCE = 1e-12


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0


def remove_rounding_error(difference: float, score: float) -> float:
    """Return 0 for a `difference` that is only floating-point error in `score`."""
    return difference if abs(difference) > _ROUNDING_TOLERANCE * abs(score) else 0.0


def choose_score_format(scores: Iterable[float], differences: Iterable[float] | None = None) -> str:
    """Return a format specification for `scores` that resolves the smallest of `differences` to `GAIN_DIGITS`.

    By default it resolves the median gap between neighboring scores.
    """
    values = sorted({score for score in scores if math.isfinite(score)}) or [0.0]
    magnitude = median(map(abs, values))
    if differences is None:
        differences = [median([high - low for low, high in pairwise(values)] or [0.0])]
    smallest = min((abs(value) for value in differences if remove_rounding_error(value, magnitude)), default=magnitude)
    exponent = _get_exponent(magnitude)
    digits = min(max(exponent - _get_exponent(smallest) + GAIN_DIGITS, MIN_SCORE_DIGITS), MAX_SCORE_DIGITS)
    return f"z,.{max(0, digits - 1 - exponent)}f" if exponent in _FIXED_POINT_EXPONENTS else f"z.{digits - 1}e"


def format_gain(gain: float) -> str:
    if not gain:
        return "0"
    exponent = _get_exponent(float(scientific := f"{gain:+.{GAIN_DIGITS - 1}e}"))
    return f"{gain:+,.{max(0, GAIN_DIGITS - 1 - exponent)}f}" if exponent in _FIXED_POINT_EXPONENTS else scientific


def format_percent(gain: float, reference: float) -> str:
    """Format `gain` as a percentage of the score `reference`."""
    return f"{format_gain(100 * gain / abs(reference))}%" if reference else "n/a"


def format_percent_column(gains: Iterable[float], references: Iterable[float]) -> list[str]:
    """As `format_percent`, but all with the number of decimals that the smallest gain needs."""
    ratios = [gain / abs(reference) if reference else None for gain, reference in zip(gains, references, strict=True)]
    exponent = _get_exponent(100 * min((abs(ratio) for ratio in ratios if ratio), default=1))
    decimals = min(max(GAIN_DIGITS - 1 - exponent, 0), MAX_SCORE_DIGITS)
    return ["n/a" if ratio is None else f"{ratio:+z,.{decimals}%}" for ratio in ratios]


def format_gain_with_percent(gain: float, reference: float) -> str:
    gain = remove_rounding_error(gain, reference)
    return f"{format_gain(gain)} ({format_percent(gain, reference)})" if gain and reference else format_gain(gain)
