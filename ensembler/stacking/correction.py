"""The built-in meta-model: a blend plus a correction that is linear in features of the members' predictions."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.stacking.links import Link, apply_link, invert_link

Vector = tuple[float, ...]

FEATURE_SMOOTHING = 3e-3
"""Added to probabilities before they become features, since models disagree arbitrarily about very small ones."""
OFFSET_SMOOTHING = 1e-6
"""Added to the blend's probabilities where they enter the output directly."""


def _to_column_vector(values: Sequence[float]) -> Any:
    return np.array(values)[:, None]


class InputScaling(Options):
    """Standardizes the blend and the candidates' differences from it, on the scale of `link`."""

    link: Link
    names: tuple[str, ...]
    """The candidates that the meta-model reads."""
    centers: Vector
    scales: Vector
    """For each column, the blend's mean and standard deviation."""
    spreads: Vector
    """For each column, the typical size of a candidate's difference from the blend."""
    lower_bounds: Vector
    upper_bounds: Vector
    """The range of each standardized input in the searched rows: the blend's, and then each candidate's."""

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if not len(self.centers) == len(self.scales) == len(self.spreads) or min(*self.scales, *self.spreads) <= 0:
            raise ValueError("expected a center, a positive scale and a positive spread for each column")
        if not len(self.lower_bounds) == len(self.upper_bounds) == 1 + len(self.names):
            raise ValueError("expected bounds for the blend and for each name")
        return self

    def compute_inputs(self, blend: Any, candidates: Any, xp: Any = np) -> Any:
        """Map the predictions of the blend `(columns, rows)` and of `names` `(names, columns, rows)` to the inputs.

        They are `(columns, 1 + names, rows)`.
        """
        linked_blend = apply_link(blend, self.link, FEATURE_SMOOTHING, xp)
        level = (linked_blend - _to_column_vector(self.centers)) / _to_column_vector(self.scales)
        differences = apply_link(candidates, self.link, FEATURE_SMOOTHING, xp) - linked_blend
        inputs = xp.concatenate([xp.expand_dims(level, 0), differences / _to_column_vector(self.spreads)], axis=0)
        inputs = xp.maximum(xp.transpose(inputs, (1, 0, 2)), _to_column_vector(self.lower_bounds))
        return xp.minimum(inputs, _to_column_vector(self.upper_bounds))


def build_features(linear: Any, hidden_weights: Any, has_cross_terms: bool, xp: Any = np) -> list[Any]:
    """Extend `linear` `(columns, 1 + inputs, rows)`, which holds 1 and the inputs, to blocks of features.

    The blocks `(columns, features, rows)` are `linear`, every column's first input if `has_cross_terms`, and the
    hidden units `abs(hidden_weights @ linear)`, which read only as many features as they have weights for.
    """
    cross_terms = [linear[:, :1] * xp.expand_dims(linear[:, 1], 0)] if has_cross_terms else []
    hidden = [abs(xp.matmul(hidden_weights, linear[:, : hidden_weights.shape[1]]))] if len(hidden_weights) else []
    return [linear, *cross_terms, *hidden]


def combine_features(coefficients: Array, blocks: Sequence[Any], xp: Any = np) -> Any:
    """Map coefficients `(..., columns, features)` and the blocks of `build_features` to `(..., columns, rows)`."""
    bounds = pairwise(accumulate((block.shape[1] for block in blocks), initial=0))
    first, *others = (
        xp.matmul(coefficients[..., None, start:stop], block)
        for (start, stop), block in zip(bounds, blocks, strict=True)
    )
    return xp.squeeze(sum(others, first), -2)


class CorrectionStacker(Options):
    """Predicts `inverse_link(slope * link(blend) + biases + output_scales * (coefficients @ features))`."""

    kind: Literal["correction"] = "correction"
    inputs: InputScaling
    slope: float
    biases: Vector
    output_scales: Vector
    has_cross_terms: bool
    hidden_weights: tuple[Vector, ...]
    coefficients: Vector
    """For each feature of `build_features`, the coefficient that all columns share."""
    deviations: tuple[Vector, ...]
    """For each column, what it adds to the coefficients of the first features."""
    penalty: float
    """The L2 penalty that inner cross-validation selected."""

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        column_count, linear_count = len(self.inputs.centers), 2 + len(self.inputs.names)
        feature_count = linear_count + column_count * self.has_cross_terms + len(self.hidden_weights)
        if not len(self.biases) == len(self.output_scales) == len(self.deviations) == column_count:
            raise ValueError(f"expected biases, output_scales and deviations for {column_count} columns")
        if len(self.coefficients) != feature_count or np.shape(self.deviations)[1] > feature_count:
            raise ValueError(f"expected coefficients for {feature_count} features")
        if self.hidden_weights and np.shape(self.hidden_weights)[1] > linear_count:
            raise ValueError(f"expected at most {linear_count} weights for each hidden unit")
        return self

    def predict(self, blend: Any, candidates: Any, xp: Any = np) -> Any:
        """Return the predictions `(columns, rows)`. The arguments are those of `InputScaling.compute_inputs`."""
        inputs, link = self.inputs.compute_inputs(blend, candidates, xp), self.inputs.link
        linear = xp.concatenate([xp.ones_like(inputs[:, :1]), inputs], axis=1)
        blocks = build_features(linear, np.array(self.hidden_weights), self.has_cross_terms, xp)
        coefficients = np.tile(self.coefficients, (len(self.deviations), 1))
        coefficients[:, : len(self.deviations[0])] += self.deviations
        coefficients *= _to_column_vector(self.output_scales)
        offsets = self.slope * apply_link(blend, link, OFFSET_SMOOTHING, xp) + _to_column_vector(self.biases)
        return invert_link(offsets + combine_features(coefficients, blocks, xp), link, xp)
