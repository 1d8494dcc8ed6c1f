"""Fits a `CorrectionStacker`: select its penalty in inner folds, drop the inputs that do not pay, and refit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.training_loss import TrainingLoss
from ensembler.stacking.calibration import Calibrator
from ensembler.stacking.correction import OFFSET_SMOOTHING, CorrectionStacker, InputScaling
from ensembler.stacking.design_matrix import DesignMatrix
from ensembler.stacking.links import apply_link, invert_link
from ensembler.stacking.losses import LogisticLoss, Loss, PinballLoss, SoftmaxLoss, SquaredLoss
from ensembler.stacking.newton import Evaluation, minimize_loss
from ensembler.stacking.penalty_selection import PenaltySelector
from ensembler.stacking.significance import is_significant_gain
from ensembler.stacking.training_data import InnerFolds

PENALTY_GRID = ((4000, 0.15), (4000, 0.75), (600, 0.15), (600, 0.75), (100, 0.15), (100, 0.75), (15, 0.3), (2, 0.1))
"""Each L2 penalty on the summed loss, with the prior scale of the hidden units relative to the linear terms."""
MIN_PENALTY_LOSS_PRODUCT = 4000
"""A penalty is tried only if its product with the blend's summed loss is at least this. On few or nearly separable
rows, the converged fit under a weak penalty overfits far more than the Newton step that the inner folds validate."""
BLEND_TERM_SCALE = 4.0
"""The prior scale of the intercepts and of the blend's own coefficients, relative to a candidate's."""
DEVIATION_SCALE = 0.5
"""The prior scale of a column's own coefficient for a candidate or for another column, relative to a shared one."""
MAX_SPECIFIC_PARAMETERS = 500
HIDDEN_BIAS_SCALE = 0.7
MIN_Z_SCORE = 1.0
"""The inner out-of-fold gain must exceed this many standard errors."""
PRUNING_LOSS_FRACTION, PRUNING_GAIN_FRACTION = 2e-4, 0.03
"""Inputs are dropped until the loss has risen by the larger of these fractions of itself and of the inner gain."""
GAIN_TOLERANCE = 0.02
"""The final fit stops when a step would add less than this fraction to its gain on the training rows."""

GainTest = Callable[[Array, Array], bool]
"""Whether inner out-of-fold predictions beat a baseline's by the user's metric. Both are `(columns, rows)`."""


@dataclass(frozen=True)
class CorrectionTrainer:
    """The training rows of one correction, in the order of `folds.rows`.

    Attributes:
        scaling: The scaling of the inputs. Its first `member_count` names are the members of the blend.
        linear: A 1 and the standardized inputs, `(columns, 2 + names, rows)`.
        blend: The blend's predictions, `(columns, rows)`.
        targets: The labels in the same shape.
        weights: See `Loss`.
        units: The index of each row's independent unit, `(rows,)`.
        is_scale_free: Whether the metric ignores a slope and a bias, so that the output keeps the blend's scale.
    """

    scaling: InputScaling
    member_count: int
    linear: Array
    blend: Array
    targets: Array
    weights: Array
    units: Array
    folds: InnerFolds
    training_loss: TrainingLoss
    is_scale_free: bool
    hidden_unit_count: int
    seed: int

    def fit_stacker(self, has_metric_gain: GainTest | None) -> CorrectionStacker | None:
        """Return the correction, or None if it does not clearly improve on the calibrated blend."""
        design = self._design
        selector = PenaltySelector(design, self._loss, self._offsets, self.folds)
        expansion = selector.expansion
        # The grid descends, so the penalties that are tried come first.
        tried_count = sum(penalty * expansion.total >= MIN_PENALTY_LOSS_PRODUCT for penalty, _ in PENALTY_GRID)
        best = selector.select_penalty(self._penalties[: max(1, tried_count)], self._is_fitted)
        if not best or not is_significant_gain(best.row_gains, self.units[self.folds.validation_rows], MIN_Z_SCORE):
            return None
        if has_metric_gain and not has_metric_gain(*map(self._to_predictions, (best.outputs, best.baseline))):
            return None

        gradient, hessian = selector.gradients.sum(axis=0), selector.hessians.sum(axis=0)
        penalties = self._penalties[best.penalty_index]
        tolerance = max(PRUNING_LOSS_FRACTION * expansion.total, PRUNING_GAIN_FRACTION * best.gain)
        is_kept, covariance = self._prune_features(gradient, hessian + np.diag(penalties), tolerance)
        is_free = design.expand_per_feature(is_kept, is_kept)
        parameters, _ = minimize_loss(
            partial(design.evaluate_loss, self._loss, self._offsets),
            np.where(is_free, penalties, np.inf),
            Evaluation(expansion.row_losses, gradient),
            covariance[np.ix_(is_free, is_free)],
            GAIN_TOLERANCE,
        )
        return self._build_stacker(parameters, is_kept, PENALTY_GRID[best.penalty_index][0])

    @property
    def _is_probabilistic(self) -> bool:
        return self.scaling.link in ("logit", "log")

    @cached_property
    def _linked_blend(self) -> Array:
        return apply_link(self.blend, self.scaling.link, OFFSET_SMOOTHING)

    @cached_property
    def _calibration(self) -> tuple[float, Array]:
        """The slope and the biases `(columns,)` of the baseline, to which the correction is added.

        For values, they only put a blend of arbitrary scale on that of the labels.
        """
        linked = self._linked_blend
        if self._is_probabilistic:
            return Calibrator(linked.astype(np.float32), self._loss).fit_calibration()[:2]
        if not self.is_scale_free:
            return 1.0, np.zeros(len(linked))
        centered, targets = linked - linked.mean(axis=1, keepdims=True), apply_link(self.targets, self.scaling.link, 0)
        covariance = np.vdot(centered, targets)
        slope = float(covariance / np.vdot(centered, centered)) if covariance > 0 else 1.0
        return slope, (targets - slope * linked).mean(axis=1)

    @cached_property
    def _calibrated_blend(self) -> Array:
        slope, biases = self._calibration
        return slope * self._linked_blend + biases[:, None]

    @cached_property
    def _residuals(self) -> tuple[Array, Array]:
        """For values, the blend's residuals in units of their mean size, and that size `(columns,)`."""
        residuals = apply_link(self.targets, self.scaling.link, 0) - self._calibrated_blend
        power = 1 if self.training_loss.kind == "pinball" else 2
        scales = np.mean(self.weights * abs(residuals) ** power, axis=1) ** (1 / power)
        scales = np.where(scales > 0, scales, 1.0)
        return (residuals / scales[:, None]).astype(np.float32), scales

    @cached_property
    def _loss(self) -> Loss:
        if self._is_probabilistic:
            loss_class = SoftmaxLoss if self.scaling.link == "log" else LogisticLoss
            return loss_class(self.targets.astype(np.float32), self.weights)
        residuals = self._residuals[0]
        if self.training_loss.kind == "pinball":
            return PinballLoss.from_outputs(residuals, self.weights, self.training_loss.quantile, 0 * residuals)
        return SquaredLoss(residuals, self.weights)

    @cached_property
    def _offsets(self) -> Array:
        """The outputs without a correction. For values, the loss is of residuals, so they are 0."""
        return (self._calibrated_blend if self._is_probabilistic else np.zeros_like(self.blend)).astype(np.float32)

    def _to_predictions(self, outputs: Array) -> Array:
        outputs = outputs.astype(np.float64)
        if not self._is_probabilistic:
            outputs = self._calibrated_blend + outputs * self._residuals[1][:, None]
        return invert_link(outputs, self.scaling.link)

    @cached_property
    def _hidden_weights(self) -> Array:
        """Random directions in the blend and its members, `(hidden units, 2 + members)`."""
        scales = np.r_[HIDDEN_BIAS_SCALE, 1, np.full(self.member_count, self.member_count**-0.5)]
        weights = np.random.default_rng(self.seed).standard_normal((self.hidden_unit_count, len(scales))) * scales
        return weights.round(3)

    @cached_property
    def _design(self) -> DesignMatrix:
        """Gives each column its own coefficients for as many kinds of features as the parameter limit allows."""
        column_count, linear_count = self.linear.shape[:2]
        choices = (linear_count + column_count, linear_count, 2, 0) if column_count > 1 else (0,)
        specific_count = next(count for count in choices if count * column_count <= MAX_SPECIFIC_PARAMETERS)
        hidden_weights = self._hidden_weights.astype(np.float32)
        return DesignMatrix(self.linear, specific_count, hidden_weights, has_cross_terms=specific_count > linear_count)

    @cached_property
    def _penalties(self) -> Array:
        """The penalty of each parameter for each entry of `PENALTY_GRID`, `(models, parameters)`."""
        indices = np.arange(feature_count := self._design.feature_count)
        is_hidden, scales = (
            indices >= feature_count - self.hidden_unit_count,
            np.where(indices < 2, BLEND_TERM_SCALE, 1),
        )
        specific_scales = np.where(indices < 2, BLEND_TERM_SCALE, DEVIATION_SCALE)
        return np.array(
            [
                penalty
                / self._design.expand_per_feature(np.where(is_hidden, hidden_scale, scales), specific_scales) ** 2
                for penalty, hidden_scale in PENALTY_GRID
            ]
        )

    @property
    def _is_fitted(self) -> Array:
        """The mask of the parameters that the blend's weights and its calibration amount to."""
        indices = np.arange(self._design.feature_count)
        is_fitted = (indices < 2 + self.member_count) & ((indices >= 2) | self._is_probabilistic)
        return self._design.expand_per_feature(is_fitted, is_fitted & (indices == 0))

    def _prune_features(self, gradient: Array, hessian: Array, tolerance: float) -> tuple[Array, Array]:
        """Eliminate candidates outside the blend one by one. Return the mask of the kept features, and their `C`.

        At the optimum `x` of a quadratic with inverse Hessian `C`, fixing the parameters `G` at 0 raises the loss by
        `x[G] @ inv(C[G, G]) @ x[G] / 2`, and a Schur complement gives the new `x` and `C`.
        """
        indices = np.arange(self._design.feature_count)
        is_kept, owners = np.ones(len(indices), bool), self._design.expand_per_feature(indices, indices)
        optional = list(range(2 + self.member_count, self.linear.shape[1]))
        covariance = np.linalg.inv(hessian)
        optimum, groups = -covariance @ gradient, np.array([np.flatnonzero(owners == index) for index in optional])
        while optional:
            blocks = covariance[groups[:, :, None], groups[:, None]]
            multipliers = np.linalg.solve(blocks, optimum[groups][..., None])[..., 0]
            costs = (optimum[groups] * multipliers).sum(axis=1) / 2
            cheapest = int(costs.argmin())
            if (tolerance := tolerance - costs[cheapest]) < 0:
                break
            columns = covariance[:, groups[cheapest]]
            optimum = optimum - columns @ multipliers[cheapest]
            covariance = covariance - columns @ np.linalg.solve(blocks[cheapest], columns.T)
            is_kept[optional.pop(cheapest)], groups = False, np.delete(groups, cheapest, axis=0)
        return is_kept, covariance

    def _build_stacker(self, parameters: Array, is_kept: Array, penalty: float) -> CorrectionStacker:
        design, scaling, (slope, biases) = self._design, self.scaling, self._calibration
        output_scales = np.ones(len(biases)) if self._is_probabilistic else self._residuals[1]
        if self.is_scale_free and slope > 0:
            # Folds are scored together, so those with and without a correction must be on one scale.
            slope, biases, output_scales = 1.0, 0 * biases, output_scales / slope
        is_input_kept = is_kept[1 : 2 + len(scaling.names)]
        kept_inputs = {
            "names": tuple(np.array(scaling.names, object)[is_input_kept[1:]]),
            "lower_bounds": tuple(np.compress(is_input_kept, scaling.lower_bounds).tolist()),
            "upper_bounds": tuple(np.compress(is_input_kept, scaling.upper_bounds).tolist()),
        }
        deviations = parameters[len(is_kept) :].reshape(len(biases), design.specific_count)
        return CorrectionStacker(
            inputs=scaling.model_copy(update=kept_inputs),
            slope=slope,
            biases=biases.tolist(),
            output_scales=output_scales.tolist(),
            has_cross_terms=design.has_cross_terms,
            hidden_weights=self._hidden_weights.tolist(),
            coefficients=parameters[: len(is_kept)][is_kept].tolist(),
            deviations=deviations[:, is_kept[: design.specific_count]].tolist(),
            penalty=penalty,
        )
