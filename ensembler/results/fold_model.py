"""The predictions of one outer fold's model for its held-out rows, with a candidate added or a member removed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ensembler.data.pool import Array
from ensembler.search.predictor import PostProcessor, Predictor
from ensembler.search.problem import Problem
from ensembler.stacking.correction import FEATURE_SMOOTHING
from ensembler.stacking.links import Link, apply_link, invert_link, to_columns

MIN_VALUES_PER_MEMBER = 3
"""With fewer held-out values, a stacker cannot be linearized, and a removed member's terms are deleted from it."""
_OUTPUT_SMOOTHING = 1e-15
_RELATIVE_RIDGE = 1e-9


@dataclass(frozen=True)
class FoldModel:
    """All predictions are for `rows`, and precede calibration and thresholds until `apply_post_processor`.

    Attributes:
        outputs: The fold's final predictions, as cross-validation scored them.
        get_values: Returns a candidate's predictions for all rows, on the scale of the ensemble's.
    """

    problem: Problem
    predictor: Predictor
    rows: Array
    outputs: Array
    get_values: Callable[[str], Array]

    @property
    def is_post_processed(self) -> bool:
        finish = self.predictor.finish
        return finish != PostProcessor(linear=finish.linear, stacker=finish.stacker)

    def apply_post_processor(self, y_pred: Array) -> Array:
        finish, reads_decisions = self.predictor.finish, self.problem.metric.reads == "decisions"
        transform = finish.to_decision_values if reads_decisions else finish.transform_predictions
        return transform(y_pred, self.problem.labels.task)

    def predict_unstacked(self, rows: Array | slice) -> Array:
        """Return the fold's blend, without its stacker, for any `rows`."""
        finish = PostProcessor(linear=self.predictor.finish.linear)
        weights = {name: weight for name, weight in self.predictor.weights.items() if weight}
        return self._combine_members(self.predictor.model_copy(update={"weights": weights, "finish": finish}), rows)

    def predict_with(self, name: str, weight: float) -> Array:
        """Return `(1 - weight) * ensemble + weight * candidate`, wherever the candidate `name` has a prediction."""
        change = self.get_values(name).take(self.rows, axis=0) - self._ensemble
        change *= weight
        if (mask := self.problem.get_coverage(name)) is not None:
            change[~mask[self.rows]] = 0
        return np.add(change, self._ensemble, out=change)

    def predict_without(self, name: str) -> Array:
        """Drop the member `name`, and rescale the other weights. A stacker's refit is approximated."""
        predictor, finish = self.predictor, self.predictor.finish
        if finish.stacker and self.outputs.size >= MIN_VALUES_PER_MEMBER * len(predictor.weights):
            link, linked_ensemble, contributions = self._unique_contributions
            return invert_link(linked_ensemble - contributions[name], link).T.reshape(self.outputs.shape)
        is_mean = predictor.space in ("plain", "rank") and not (finish.stacker or finish.linear)
        if is_mean and (weight := predictor.weights[name]) < 1 and not self.problem.pool.coverage:
            return self.predict_with(name, -weight / (1 - weight))
        return self._combine_members(predictor.select_members(predictor.weights.keys() - {name}), self.rows)

    def _combine_members(self, predictor: Predictor, rows: Array | slice) -> Array:
        return predictor.combine_members(self.problem.get_masked_values(list(predictor.weights), rows))

    @cached_property
    def _ensemble(self) -> Array:
        return self._combine_members(self.predictor, self.rows) if self.is_post_processed else self.outputs

    @cached_property
    def _unique_contributions(self) -> tuple[Link, Array, dict[str, Array]]:
        """The stacker's link, the ensemble on that scale, and the part of it that only each member explains.

        A stacker's coefficients cancel each other, so deleting one would overstate the loss. Instead, regress the
        ensemble on the members `X`, which reads no label. With `P = inverse(X @ X.T)`, that fit loses
        `slopes[j] * (P @ X)[j] / P[j, j]` if it is repeated without the member `j`.
        """
        stacker, names = self.predictor.finish.stacker, list(self.predictor.weights)
        assert stacker
        link, ensemble = stacker.inputs.link, to_columns(self._ensemble)
        members = np.array([self.get_values(name).take(self.rows, axis=0).T for name in names])
        members = apply_link(members.reshape(len(names), *ensemble.shape), link, FEATURE_SMOOTHING).astype(np.float64)
        members = np.subtract(members, members.mean(axis=2, keepdims=True), out=members).reshape(len(names), -1)
        gram = members @ members.T
        precision = np.linalg.inv(gram + np.diag(_RELATIVE_RIDGE * gram.diagonal() + (gram.diagonal() == 0)))
        slopes = precision @ (members @ apply_link(ensemble, link, FEATURE_SMOOTHING).ravel())
        contributions = (precision * (slopes / precision.diagonal())[:, None]) @ members
        contribution_by_name = dict(zip(names, contributions.reshape(-1, *ensemble.shape), strict=True))
        return link, apply_link(ensemble, link, _OUTPUT_SMOOTHING), contribution_by_name
