"""Link functions, which map predictions to the scale on which a meta-model is linear.

Arrays here have the shape `(columns, rows)`, since NumPy reduces over a short last axis slowly. `xp` is `numpy` or
`keras.ops`.
"""

from typing import Any, Literal, TypeAlias

import numpy as np

from ensembler.data.pool import Array

Link: TypeAlias = Literal["identity", "log1p", "logit", "log"]
"""`logit` is for independent probabilities, and `log` for those of mutually exclusive classes."""

MIN_LOG1P_ARGUMENT = -0.999
MAX_EXPONENT = 80.0
"""`exp` of this is still finite in float32."""


def to_columns(values: Array, dtype: type[np.floating[Any]] = np.float64) -> Array:
    """Convert predictions, shaped as in `Pool`, to a contiguous array `(columns, rows)`."""
    return np.ascontiguousarray(values.reshape(len(values), -1).T, dtype)


def apply_link(values: Any, link: Link, smoothing: float, xp: Any = np) -> Any:
    """Apply `link`. `smoothing` is added to probabilities, and bounds the influence of those near 0."""
    if link == "identity":
        return values
    if link == "log1p":
        return xp.log1p(xp.maximum(values, MIN_LOG1P_ARGUMENT))
    values = xp.clip(values, 0.0, 1.0)
    if link == "logit":
        return xp.log((values + smoothing) / (1 - values + smoothing))
    logarithms = xp.log(values + smoothing)
    return logarithms - xp.mean(logarithms, axis=-2, keepdims=True)


def invert_link(outputs: Any, link: Link, xp: Any = np) -> Any:
    """Map `outputs` from the scale of `link` to predictions."""
    if link == "identity":
        return outputs
    if link == "log1p":
        return xp.expm1(outputs)
    if link == "logit":
        return 1 / (1 + xp.exp(xp.minimum(-outputs, MAX_EXPONENT)))
    exponentials = xp.exp(xp.maximum(outputs - xp.max(outputs, axis=-2, keepdims=True), -MAX_EXPONENT))
    return exponentials / xp.sum(exponentials, axis=-2, keepdims=True)
