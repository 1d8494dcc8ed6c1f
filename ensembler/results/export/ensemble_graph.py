"""The ensemble's arithmetic on tensors, for both export formats. It mirrors `InferenceModel.predict_inputs`.

`xp` is `keras.ops` or `jax.numpy`. Every tensor of predictions has the shape `(batch, outputs)`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensembler.data.pool import Array, Task
from ensembler.io.embeddings.centering import expand_offsets
from ensembler.io.tabular.value_checks import compute_sum_tolerance
from ensembler.probing.probe import FittedHead, FittedHeadEnsemble, Head, HeadParameters
from ensembler.results.inference_model import InferenceModel
from ensembler.scoring.transforms import PROBABILITY_FLOOR
from ensembler.search.predictor import FLOAT64_EPSILON
from ensembler.stacking.head_stacker import HeadStacker, to_head_features
from ensembler.stacking.links import Link, invert_link
from ensembler.vision.base import Tensor


@dataclass(frozen=True)
class EnsembleGraph:
    """Builds the computation from the members' outputs to the output of `Result.predict`.

    Attributes:
        apply_head: Applies a fitted head to a tensor of standardized features, like `Head.as_keras`.
    """

    model: InferenceModel
    xp: Any
    apply_head: Callable[[Head, HeadParameters, Tensor, Task], Tensor]

    @property
    def task(self) -> Task:
        return self.model.record.layout.task

    def convert_input(self, name: str, values: Tensor) -> Tensor:
        """Convert the member's embeddings or predictions as `InferenceModel.read_inputs` does."""
        layout, xp = self.model.record.layout, self.xp
        if self.model.heads:
            offsets = layout.feature_offsets.get(name)
            return values - expand_offsets(offsets, values.shape[1]) if offsets else values
        values = (xp.expand_dims(values, 1) if values.ndim == 1 else values) * layout.scale
        is_distribution = layout.task in ("binary", "multiclass") and values.shape[1] > 1
        if name in layout.partial and is_distribution:
            values = xp.where(xp.sum(xp.abs(values), axis=1, keepdims=True) == 0, np.nan, values)
        if name in layout.logits:
            values = self._from_logits(values, "multiclass" if is_distribution else "binary")
        if layout.task == "binary" and is_distribution:
            sums, index = xp.sum(values, axis=1, keepdims=True), layout.order.index(layout.classes[1])
            values = xp.where(xp.abs(sums - 1) > compute_sum_tolerance(2), values / sums, values)[:, index : index + 1]
        return xp.expm1(values) if name in layout.log1p else values

    def predict(self, members: Mapping[str, Tensor]) -> Tensor:
        """Return the predictions, in the shape of `Result.predict`."""
        if heads := self.model.heads:
            blend = _add_all([self._apply_term(heads, term, members) * term.weight for term in heads.terms])
        else:
            blend = self._combine_members(members)
        y_pred, layout = self._apply_post_processor(blend), self.model.record.layout
        if layout.task == "binary" and layout.two_columns:
            columns = [y_pred if name == layout.classes[1] else 1 - y_pred for name in layout.order]
            return self.xp.concatenate(columns, axis=1)
        return self.xp.squeeze(y_pred, axis=1) if layout.is_single_output else y_pred

    def _apply_term(self, heads: FittedHeadEnsemble, term: FittedHead, members: Mapping[str, Tensor]) -> Tensor:
        x = self.xp.concatenate([members[name] for name in term.members], axis=1)
        x = self.xp.clip((x - term.mean) * term.scale, -heads.limit, heads.limit)
        return self.apply_head(heads.head, term.parameters, x, heads.task)

    def _combine_members(self, members: Mapping[str, Tensor]) -> Tensor:
        record, xp = self.model.record, self.xp
        transformed = {name: self._to_blend_space(name, y_pred) for name, y_pred in members.items()}
        blend, stacker = self._blend_members(transformed), record.finish.stacker
        if not stacker:
            return blend
        inputs = self._fill_missing(transformed if record.space == "rank" else members, blend)
        blend, candidates = xp.transpose(blend), xp.stack([xp.transpose(inputs[name]) for name in stacker.inputs.names])
        if not isinstance(stacker, HeadStacker):
            return xp.transpose(stacker.predict(blend, candidates, xp))
        features = to_head_features(stacker.inputs.compute_inputs(blend, candidates, xp), xp)
        outputs = self.apply_head(stacker.get_head(), stacker.head_parameters, features, self.task)
        return stacker.average_with_blend(xp.transpose(blend), outputs)

    def _to_blend_space(self, name: str, y_pred: Tensor) -> Tensor:
        match self.model.record.space:
            case "log":
                return self.xp.log1p(self.xp.maximum(y_pred, 0.0))
            case "logit":
                return self._to_logits(y_pred, PROBABILITY_FLOOR)
            case "rank":
                return self._interpolate_columns(y_pred, self.model.record.knots[name])
        return y_pred

    def _blend_members(self, members: Mapping[str, Tensor]) -> Tensor:
        record, linear, xp = self.model.record, self.model.record.finish.linear, self.xp
        if members.keys() & record.layout.partial:
            members = self._fill_missing(members, self._average_present_values(members))
        coefficients = linear.coefficients if linear else record.weights
        blend = _add_all([members[name] * weight for name, weight in coefficients.items()])
        blend = blend + np.array(linear.intercept) if linear else blend
        if record.space in ("log", "logit"):
            blend = xp.expm1(blend) if record.space == "log" else self._from_logits(blend, self.task)
        if not (linear and linear.clips):
            return blend
        blend = xp.clip(blend, PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        return blend / xp.sum(blend, axis=1, keepdims=True) if self.task == "multiclass" else blend

    def _fill_missing(self, members: Mapping[str, Tensor], replacement: Tensor) -> dict[str, Tensor]:
        """Replace NaN in the members that may leave rows unpredicted. In any other, it reaches the output."""
        return {
            name: self.xp.where(self.xp.isnan(values), replacement, values)
            if name in self.model.record.layout.partial
            else values
            for name, values in members.items()
        }

    def _average_present_values(self, members: Mapping[str, Tensor]) -> Tensor:
        totals, weights = [], []
        for name, weight in self.model.record.weights.items():
            is_missing, magnitude = self.xp.isnan(members[name]), abs(weight) or FLOAT64_EPSILON
            totals.append(self.xp.where(is_missing, 0.0, members[name] * magnitude))
            weights.append(self.xp.where(is_missing, 0.0, magnitude))
        return _add_all(totals) / _add_all(weights)

    def _apply_post_processor(self, y_pred: Tensor) -> Tensor:
        finish = self.model.record.finish
        if finish.cuts:
            return self._interpolate_columns(y_pred, [finish.interpolation_knots])
        if finish.temperature == 1 and not any(finish.offsets):
            return y_pred
        logits = self._to_logits(y_pred, FLOAT64_EPSILON) / finish.temperature
        return self._from_logits(logits + np.array(finish.offsets or [0.0]), self.task)

    def _to_logits(self, y_pred: Tensor, floor: float) -> Tensor:
        """Each side is clipped separately, because `1 - floor` may round to 1 in float32."""
        logits = self.xp.log(self.xp.clip(y_pred, floor, 1 - floor))
        return logits if self.task == "multiclass" else logits - self.xp.log(self.xp.clip(1 - y_pred, floor, 1 - floor))

    def _from_logits(self, logits: Tensor, task: Task) -> Tensor:
        link: Link = "log" if task == "multiclass" else "logit"
        return self.xp.transpose(invert_link(self.xp.transpose(logits), link, self.xp))

    def _interpolate_columns(self, x: Tensor, knots: Sequence[tuple[Any, Any]]) -> Tensor:
        """Apply `np.interp` to each column of `x` with its own `knots`, by a binary search without branches."""
        xp, step_count = self.xp, (max(len(points) for points, _ in knots) - 1).bit_length()
        table_size = 2**step_count + 1

        def build_table(rows: Sequence[Array]) -> Array:
            return np.concatenate([np.pad(row, (0, table_size - len(row)), "edge") for row in rows])

        points, heights = map(build_table, zip(*knots, strict=True))
        indices = xp.zeros_like(x, "int32") + table_size * np.arange(len(knots), dtype=np.int32)
        for step in (2**power for power in reversed(range(step_count))):
            indices = xp.where(xp.take(points, indices + step) <= x, indices + step, indices)
        spacings = np.maximum(np.diff(points, append=points[-1]), np.finfo(x.dtype).tiny)
        fractions = xp.clip((x - xp.take(points, indices)) / xp.take(spacings, indices), 0.0, 1.0)
        return xp.take(heights, indices) + fractions * xp.take(np.diff(heights, append=heights[-1]), indices)


def _add_all(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
