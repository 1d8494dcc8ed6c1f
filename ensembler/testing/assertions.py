"""Assertions that raise `PluginError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ensembler.errors import PluginError


def require_condition(condition: object, message: str) -> None:
    if not condition:
        raise PluginError(f"{message}.")


@contextmanager
def enforce_rule(rule: str) -> Iterator[None]:
    """Reports any exception in the block as a violation of `rule`."""
    try:
        yield
    except Exception as error:
        detail = error if isinstance(error, PluginError) else f"It raised {type(error).__name__}: {error}"
        raise PluginError(f"{rule}. {detail}") from error


def require_close(actual: Any, expected: Any, tolerance: float) -> None:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    require_condition(actual.shape == expected.shape, f"The shapes are {actual.shape} and {expected.shape}")
    difference = np.abs(actual - expected).max()
    require_condition(difference <= tolerance, f"They differ by {difference:.3g}; the tolerance is {tolerance:.3g}")
