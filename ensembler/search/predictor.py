"""The computation from the members' predictions to the ensemble's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
from pydantic import Field

from ensembler.data.options import Options
from ensembler.data.pool import Array, Task
from ensembler.runtime.threads import map_in_threads, map_row_chunks
from ensembler.scoring.transforms import (
    BlendSpace,
    QuantileKnots,
    clip_probabilities,
    compute_weighted_sum,
    from_blend_space,
    from_logits,
    to_blend_space,
    to_logits,
    to_ranks,
)
from ensembler.stacking.correction import CorrectionStacker
from ensembler.stacking.head_stacker import HeadStacker
from ensembler.stacking.links import to_columns

FLOAT64_EPSILON = 2.0**-52
STACKER_CHUNK_VALUES = 2**12
"""A stacker expands each value to about a hundred features, so it predicts this many at a time."""

Stacker: TypeAlias = CorrectionStacker | HeadStacker


class LinearModel(Options):
    """Replaces the weighted mean of the members by `intercept + sum(coefficients[name] * member)`."""

    coefficients: dict[str, float]
    intercept: tuple[float, ...] = (0.0,)
    """One value, or one for each column."""
    clips: bool = False
    """Whether the result is mapped back to probabilities by `clip_probabilities`."""


class PostProcessor(Options):
    """What `Predictor` does besides a weighted mean, in the order of the fields."""

    linear: LinearModel | None = None
    stacker: Stacker | None = Field(None, discriminator="kind")
    """The meta-model, which reads the blend and the members."""
    temperature: float = 1.0
    """Logits are divided by this."""
    offsets: tuple[float, ...] = ()
    """Per-column offsets, added to the scaled logits: the biases of calibration, or shifts that let the default
    decision rule apply tuned thresholds. In a binary task the threshold is `1 / (1 + exp(offset))`."""
    cuts: tuple[tuple[float, float], ...] = ()
    """For ordinal regression: each cut point, and the half-integer rounding boundary that it is mapped to."""

    @property
    def interpolation_knots(self) -> tuple[Array, Array]:
        """The knots of the piecewise linear map from cut points to rounding boundaries."""
        cuts, boundaries = np.array(self.cuts).T
        return np.r_[cuts[0] - 1, cuts, cuts[-1] + 1], np.r_[boundaries[0] - 0.5, boundaries, boundaries[-1] + 0.5]

    def transform_predictions(self, y_pred: Array, task: Task) -> Array:
        """Apply `temperature`, `offsets` and `cuts`, which read only the combined predictions `y_pred`."""
        if self.cuts:
            return np.interp(y_pred, *self.interpolation_knots)
        if self.temperature == 1 and not any(self.offsets):
            return y_pred
        offsets = np.array(self.offsets or 0)
        return map_row_chunks(
            lambda chunk: from_logits(to_logits(chunk, task, FLOAT64_EPSILON) / self.temperature + offsets, task),
            y_pred,
        )

    def to_decision_values(self, y_pred: Array, task: Task) -> Array:
        """Return values with the same decisions as `transform_predictions`, without computing logarithms."""
        if not self.offsets:
            return self.transform_predictions(y_pred, task)
        offsets = np.array(self.offsets) * self.temperature
        if task == "multiclass":
            factors = np.exp(offsets)
            return map_row_chunks(lambda chunk: chunk * (factors / factors.max()), y_pred)
        thresholds = from_logits(-offsets, task)
        return map_row_chunks(lambda chunk: (chunk > thresholds).astype(np.float64), y_pred)


class Predictor(Options):
    """A fitted ensemble. Rows are predicted independently of each other."""

    task: Task
    weights: dict[str, float]
    """Every candidate that `predict` needs. One that only the stacker reads has weight 0."""
    space: BlendSpace = "plain"
    knots: dict[str, QuantileKnots] = Field(default_factory=dict)
    """In rank space, each member's quantiles."""
    finish: PostProcessor = PostProcessor()

    def predict(self, values: Sequence[Array]) -> Array:
        """Predict from the members' predictions `values`, in the order of `weights`."""
        return self.apply_post_processor(self.combine_members(values))

    def combine_members(self, values: Sequence[Array]) -> Array:
        """Return the predictions before calibration and thresholds. NaN marks a row that a member does not predict."""
        members = dict(zip(self.weights, values, strict=True))
        transformed = {name: self.to_blend_space(name, y_pred) for name, y_pred in members.items()}
        blend, stacker = self._blend_members(transformed), self.finish.stacker
        return _apply_stacker(stacker, blend, transformed if self.space == "rank" else members) if stacker else blend

    def apply_post_processor(self, blend: Array) -> Array:
        return self.finish.transform_predictions(blend, self.task)

    def select_members(self, names: Collection[str]) -> Self:
        """Return this model without its other members, as if they predicted no row. Nothing is refitted."""
        weights = {name: weight for name, weight in self.weights.items() if name in names}
        if not (total := sum(weights.values())) > 0:
            weights, total = dict.fromkeys(weights, 1.0), len(weights)
        return self.model_copy(update={"weights": {name: weight / total for name, weight in weights.items()}})

    def to_blend_space(self, name: str, y_pred: Array) -> Array:
        """Transform the predictions of the member `name` to `space`."""
        return (
            to_ranks(y_pred, self.knots[name])
            if self.space == "rank"
            else to_blend_space(y_pred, self.space, self.task)
        )

    def _blend_members(self, members: Mapping[str, Array]) -> Array:
        linear = self.finish.linear
        coefficients = linear.coefficients if linear else self.weights

        def sum_terms(terms: Mapping[str, Array]) -> Array:
            return compute_weighted_sum([(terms[name], weight) for name, weight in coefficients.items() if weight])

        if coefficients.keys() - members.keys() or np.isnan(blend := sum_terms(members)).any():
            mean = _average_present_values(members, self.weights)
            blend = sum_terms({name: _fill_missing(members.get(name, mean), mean) for name in coefficients})
        blend = from_blend_space(blend + linear.intercept if linear else blend, self.space, self.task)
        return clip_probabilities(blend, self.task) if linear and linear.clips else blend


def _fill_missing(values: Array, replacement: Array) -> Array:
    return np.where(np.isnan(values), replacement, values)


def _average_present_values(members: Mapping[str, Array], weights: Mapping[str, float]) -> Array:
    """Average each row over the members that are not NaN. Those of weight 0 count only if no other is present."""
    magnitudes = {name: abs(weight) or FLOAT64_EPSILON for name, weight in weights.items()}
    total = compute_weighted_sum([(np.nan_to_num(members[name]), weight) for name, weight in magnitudes.items()])
    return total / compute_weighted_sum([(~np.isnan(members[name]), weight) for name, weight in magnitudes.items()])


def _apply_stacker(stacker: Stacker, blend: Array, members: Mapping[str, Array]) -> Array:
    """A member that is absent or NaN counts as equal to the blend."""
    values, y_pred = [members.get(name, blend) for name in stacker.inputs.names], np.empty(blend.shape)
    chunk_size = max(1, STACKER_CHUNK_VALUES // len(stacker.inputs.centers))

    def predict_chunk(start: int) -> None:
        rows = slice(start, start + chunk_size)
        chunk = to_columns(blend[rows])
        candidates = np.array([y[rows].reshape(chunk.shape[::-1]).T for y in values], np.float64)
        np.copyto(candidates, chunk, where=np.isnan(candidates))
        y_pred[rows] = stacker.predict(chunk, candidates).T.reshape(blend[rows].shape)

    starts = range(0, len(blend), chunk_size)
    # A head may be a user's object that is not thread-safe.
    map_chunks = map if isinstance(stacker, HeadStacker) else map_in_threads
    list(map_chunks(predict_chunk, starts))
    return y_pred
