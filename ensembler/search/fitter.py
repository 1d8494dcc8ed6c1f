"""One complete fit: transform, search, enforce the budget, stack, post-process, prune. Each outer fold repeats it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import RecipeError
from ensembler.probing.probe import FittedHeadEnsemble
from ensembler.runtime.progress import raise_if_cancelled
from ensembler.runtime.threads import map_in_threads, single_threaded_blas
from ensembler.scoring.transformed_metric import make_transformed_metric
from ensembler.scoring.transforms import (
    INVERSE_TRANSFORMS,
    BlendSpace,
    LazyTransformedArrays,
    QuantileKnots,
    fit_quantile_transform,
    from_blend_space,
    to_blend_space,
    to_ranks,
)
from ensembler.search import postprocessing
from ensembler.search.best_single import can_deliver_single, find_challenger, get_single_candidates
from ensembler.search.blend_step import find_best_candidate
from ensembler.search.constraints import add_required_members, search_within_budget
from ensembler.search.control import SearchControl
from ensembler.search.ensemble import WEIGHT_SUM_TOLERANCE, Ensemble, SelectionStep
from ensembler.search.predictor import LinearModel, PostProcessor, Predictor
from ensembler.search.problem import Problem
from ensembler.search.pruning import can_prune_to, make_pruning_test
from ensembler.search.stacking import LinkedPool, fit_stacker
from ensembler.search.strategy import Plan

T = TypeVar("T")
R = TypeVar("R")

CURVE_SIZES = (2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)
"""The member counts that the size curve scores, and that pruning tries."""
MEAN_PARTITION_COUNT = 4
"""The partial sums of the uniform average. The count is fixed, so that rounding does not depend on the machine."""


@dataclass(frozen=True)
class FittedEnsemble:
    ensemble: Ensemble
    predictor: Predictor
    problem: Problem
    """The problem that was searched."""
    heads: FittedHeadEnsemble | None = None
    unpruned: "FittedEnsemble | None" = None
    """The larger fit that `budget.prune` replaced with this one."""


def replace_post_processor(fit: FittedEnsemble, post_processor: PostProcessor) -> FittedEnsemble:
    """Return `fit` with the calibration and thresholds of `post_processor`."""
    finish = fit.predictor.finish
    finish = post_processor.model_copy(update={"linear": finish.linear, "stacker": finish.stacker})
    return replace(fit, predictor=fit.predictor.model_copy(update={"finish": finish}))


def truncate_blend(fit: FittedEnsemble, member_count: int) -> FittedEnsemble:
    """Keep the first members of the blend and rescale their weights. A stacker goes, with the thresholds after it."""
    finish = fit.predictor.finish
    finish = PostProcessor(linear=finish.linear) if finish.stacker else finish
    update = {"weights": fit.ensemble.truncate_weights(member_count), "finish": finish}
    return replace(fit, predictor=fit.predictor.model_copy(update=update))


@dataclass(frozen=True)
class EnsembleFitter:
    """Fits an ensemble to `problem` with any sample weights."""

    problem: Problem
    plan: Plan
    space: BlendSpace = "plain"

    def __post_init__(self) -> None:
        metric, labels = self.problem.metric, self.problem.labels
        is_classification = self.problem.is_classification
        if self.space == "logit" and not is_classification:
            raise RecipeError(f"space: logit needs a classification task; got {labels.task}.")
        if self.space == "log" and is_classification:
            raise RecipeError(f"space: log needs a regression task; got {labels.task}. Use space: logit.")
        if self.space == "log" and labels.y.min() < 0:
            raise RecipeError(f"space: log needs labels of at least 0; the smallest is {labels.y.min():g}.")
        if self.space == "rank" and metric.reads != "scores":
            raise RecipeError(f"space: rank keeps only the order of rows, and {metric.name} needs their values.")
        if self.plan.stacking and self.problem.probe:
            raise RecipeError("stack applies to predictions, but the candidates are embeddings. Use greedy_concat.")
        if self.plan.calibrate and not (is_classification and metric.reads == "probabilities"):
            raise RecipeError(f"calibrate is for metrics of probabilities, such as log_loss, not {metric.name}.")
        if self.plan.thresholds and metric.reads != "decisions":
            raise RecipeError(f"thresholds are for metrics of decisions, such as f1, not {metric.name}.")

    @cached_property
    def transformed_problem(self) -> Problem:
        """The problem in the blend space. The transform does not use the labels."""
        problem, task = self.problem, self.problem.labels.task
        if self.space == "plain":
            return problem
        if self.space == "rank":
            values = LazyTransformedArrays(problem.pool.values, lambda p: to_ranks(p, fit_quantile_transform(p)))
            metric = problem.metric
        else:
            values = LazyTransformedArrays(problem.pool.values, partial(to_blend_space, space=self.space, task=task))
            metric = make_transformed_metric(problem.metric, INVERSE_TRANSFORMS[self.space], task)
        return replace(problem, pool=replace(problem.pool, values=values), metric=metric, sweeps={})

    @property
    def sample_weights(self) -> Array:
        """The weights of all the rows. `problem.w` omits those that a probe cannot predict."""
        return self.problem.probe.sample_weight if self.problem.probe else self.problem.w

    @property
    def has_post_processing(self) -> bool:
        return self.plan.calibrate or self.plan.thresholds

    @property
    def has_stacking(self) -> bool:
        return bool(self.plan.stacking) and self.problem.budget.members != 1

    def map_searches(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Map `function` over searches, in threads unless that would call a user's Python code concurrently."""
        is_thread_safe = self.problem.metric.compiled and not (self.plan.stacking and self.plan.stacking.model)
        if not is_thread_safe:
            return list(map(function, items))
        with single_threaded_blas:
            return map_in_threads(function, items, self.problem.pool.value_count)

    def count_fold_threads(self) -> int:
        """Return how many outer folds that are not searched in lockstep can run beside the search on all rows."""
        return 0

    def fit_ensemble(self, sample_weight: Array, control: SearchControl) -> FittedEnsemble:
        return self.fit_ensembles([sample_weight], control)[0]

    def fit_ensembles(self, sample_weights: Sequence[Array], control: SearchControl) -> list[FittedEnsemble]:
        """Fit an ensemble for each of `sample_weights`, with one batch of searches."""
        settings = partial(replace, control=control, has_threshold_tuning=self.plan.thresholds)
        problems = [settings(self._reweight_problem(sample_weight)) for sample_weight in sample_weights]
        if self.problem.budget.members == 1 and can_deliver_single(self.problem):
            return [self.fit_heads(self.fit_best_single(problem)) for problem in problems]
        search_problems = problems  # The same objects, so that the baselines reuse their cached candidate scores.
        if self.space != "plain":
            search_problems = [settings(self.transformed_problem, w=problem.w) for problem in problems]
        ensembles = search_within_budget(self.plan.strategy, search_problems)
        ensembles = list(map(add_required_members, ensembles, problems))
        fits = [self.fit_heads(self.wrap_ensemble(*pair)) for pair in zip(ensembles, problems, strict=True)]
        was_stopped = control.stop_reason
        with control.handle_interrupt():
            if self.has_stacking:
                control.on_step()
            fits = self.map_searches(self._finish_fit, fits)
            if self.problem.budget.prune:
                fits = self.map_searches(self._prune_fit, fits)
        if (reason := control.stop_reason) and not was_stopped:
            return [replace(fit, ensemble=replace(fit.ensemble, stop_reason=reason)) for fit in fits]
        return fits

    def fit_best_single(self, problem: Problem, known_fit: FittedEnsemble | None = None) -> FittedEnsemble:
        """Fit the candidate that scores best after post-processing, without heads unless it is `known_fit`."""
        start_time = time.perf_counter()

        def fit_candidate(name: str) -> FittedEnsemble:
            finish = known_fit.predictor.finish if known_fit else PostProcessor()
            if known_fit and list(known_fit.predictor.weights) == [name] and not (finish.stacker or finish.linear):
                return known_fit
            step = SelectionStep(name, 1.0, problem.score(problem.values(name)), time.perf_counter() - start_time)
            reason = "the budget allows one member, so the best single candidate was selected"
            ensemble = Ensemble(((name, 1.0),), reason, (step,))
            return self._add_post_processor(self.wrap_ensemble(ensemble, problem))

        best_name = find_best_candidate(problem, get_single_candidates(problem))
        challenger = find_challenger(problem, best_name) if self.has_post_processing else None
        if challenger is None:
            return fit_candidate(best_name)
        fits = map(fit_candidate, (best_name, challenger))
        return max(fits, key=lambda fit: problem.sign * problem.score(self.predict_out_of_fold(fit)))

    def fit_uniform_baseline(self, fit: FittedEnsemble) -> FittedEnsemble:
        """Fit the uniform combination of all candidates on the rows of `fit`."""
        combined = self.fit_heads(self.wrap_ensemble(Ensemble.from_terms(self.get_baseline_terms(), ""), fit.problem))
        return replace_post_processor(combined, self._fit_baseline_post_processor(fit))

    def fit_unstacked(self, fit: FittedEnsemble) -> FittedEnsemble:
        """Return what `fit` would be without stacking: its blend, with its own post-processing."""
        if not fit.predictor.finish.stacker:
            return fit
        return self._add_post_processor(self.wrap_ensemble(fit.ensemble, fit.problem))

    def fit_heads(self, fit: FittedEnsemble) -> FittedEnsemble:
        """Add the heads that predict new rows from embeddings. A blend has none."""
        return fit

    def _finish_fit(self, fit: FittedEnsemble) -> FittedEnsemble:
        raise_if_cancelled()
        if self.has_stacking and not fit.problem.control.poll_stop_reason():
            fit = self._add_stacker(fit)
        # A stacker's probabilities are calibrated, so they need no temperature, and most metrics no thresholds.
        metric = fit.problem.metric
        is_calibration_sufficient = self.plan.calibrate or bool(
            metric.get_training_loss(fit.predictor.task) and not metric.needs_threshold_tuning
        )
        return fit if fit.predictor.finish.stacker and is_calibration_sufficient else self._add_post_processor(fit)

    def _prune_fit(self, fit: FittedEnsemble) -> FittedEnsemble:
        """Return the smallest fit whose score on the searched rows is within `budget.prune` standard errors."""
        if (member_count := len(fit.predictor.weights)) == 1:
            return fit
        problem, loss = fit.problem, self.plan.selection_metric
        has_similar_score = make_pruning_test(problem, self.predict_out_of_fold(fit))
        # Accuracy changes in few rows, so its standard error alone would hide gains that the loss shows clearly.
        has_similar_loss = loss and make_pruning_test(
            replace(problem, metric=loss), problem.predict_out_of_fold(fit.ensemble)
        )
        for smaller in self._generate_smaller_fits(fit):
            if has_similar_score(self.predict_out_of_fold(smaller)) and (
                not has_similar_loss or has_similar_loss(problem.predict_out_of_fold(smaller.ensemble))
            ):
                tolerance = problem.budget.prune
                reason = (
                    f"{len(smaller.predictor.weights)} of the {member_count} selected members scored within "
                    f"{tolerance:g} standard error{'s' * (tolerance != 1)} of them all, so the others were pruned"
                )
                ensemble = replace(smaller.ensemble, stop_reason=reason)
                return replace(self.fit_heads(smaller), ensemble=ensemble, unpruned=fit)
            raise_if_cancelled()
        return fit

    def _generate_smaller_fits(self, fit: FittedEnsemble) -> Iterator[FittedEnsemble]:
        """Yield the first members of `fit` by increasing count, each with its own post-processing and no stacker."""
        problem, ensemble = fit.problem, fit.ensemble
        if not ensemble.steps and can_deliver_single(problem):  # Otherwise the search started from the best.
            yield self.fit_best_single(problem)
        for size in sorted({1, *CURVE_SIZES, len(ensemble.weights)}):
            if size < len(fit.predictor.weights) and size <= len(ensemble.weights):
                truncated = self.truncate_ensemble(ensemble, size)
                if can_prune_to(problem, list(truncated.weights)):
                    yield self._add_post_processor(self.wrap_ensemble(truncated, problem))

    def truncate_ensemble(self, ensemble: Ensemble, size: int) -> Ensemble:
        """Keep the first `size` members of `ensemble`, with their weights rescaled."""
        if size == len(ensemble.weights):
            return ensemble
        return Ensemble(tuple(ensemble.truncate_weights(size).items()), "")

    @cached_property
    def _linked_pool(self) -> LinkedPool:
        return LinkedPool(self.transformed_problem if self.space == "rank" else self.problem)

    def _add_stacker(self, fit: FittedEnsemble) -> FittedEnsemble:
        assert self.plan.stacking
        weights, y_pred = fit.predictor.weights, self.predict_out_of_fold(fit)
        if not (stacker := fit_stacker(fit.problem, self._linked_pool, weights, y_pred, self.plan.stacking)):
            return fit
        weights = weights | {name: 0.0 for name in stacker.inputs.names if name not in weights}
        finish = fit.predictor.finish.model_copy(update={"stacker": stacker})
        update = {"weights": weights, "knots": self._fit_knots(weights), "finish": finish}
        return replace(fit, predictor=fit.predictor.model_copy(update=update))

    def _fit_knots(self, names: Iterable[str]) -> dict[str, QuantileKnots]:
        return {name: fit_quantile_transform(self.problem.values(name)) for name in names if self.space == "rank"}

    def _fit_post_processor(self, problem: Problem, predictions: Array) -> PostProcessor:
        fit_post_processor = postprocessing.fit_temperature if self.plan.calibrate else postprocessing.fit_thresholds
        return fit_post_processor(problem, predictions)

    def _fit_baseline_post_processor(self, fit: FittedEnsemble) -> PostProcessor:
        if not self.has_post_processing:
            return PostProcessor()
        return self._fit_post_processor(fit.problem, self._mean_predictions)

    def _add_post_processor(self, fit: FittedEnsemble) -> FittedEnsemble:
        if not self.has_post_processing:
            return fit
        return replace_post_processor(fit, self._fit_post_processor(fit.problem, self.predict_out_of_fold(fit)))

    def wrap_ensemble(self, ensemble: Ensemble, problem: Problem) -> FittedEnsemble:
        """Attach a predictor to an ensemble that is already selected."""
        coefficients = weights = ensemble.weights
        is_affine = abs(sum(weights.values()) - 1) > WEIGHT_SUM_TOLERANCE or np.any(ensemble.total_intercept)
        if is_affine:
            total = sum(map(abs, weights.values()))
            weights = {name: abs(weight) / total for name, weight in weights.items()}
        has_probabilities = problem.is_classification and problem.metric.reads != "scores" and self.space == "plain"
        clips = bool(has_probabilities and (is_affine or min(weights.values()) < 0))
        linear = None
        if is_affine or clips:
            linear = LinearModel(coefficients=coefficients, intercept=ensemble.total_intercept.tolist(), clips=clips)
        predictor = Predictor(
            task=problem.labels.task,
            weights=weights,
            space=self.space,
            knots=self._fit_knots(weights),
            finish=PostProcessor(linear=linear),
        )
        return FittedEnsemble(ensemble, predictor, problem)

    def predict_out_of_fold(self, fit: FittedEnsemble) -> Array:
        """Return the ensemble's out-of-fold predictions for the rows that it was selected on."""
        return self.predict_rows(fit, slice(None))

    def predict_rows(self, fit: FittedEnsemble, rows: Array | slice) -> Array:
        """Predict `rows` as if they were new rows."""
        return fit.predictor.predict(self.problem.get_masked_values(list(fit.predictor.weights), rows))

    def predict_uniform_baseline(self, fit: FittedEnsemble, rows: Array) -> Array | None:
        """Return the predictions of `fit_uniform_baseline(fit)`, with one pass over the pool for all folds."""
        return self._fit_baseline_post_processor(fit).transform_predictions(
            self._mean_predictions[rows], self.problem.labels.task
        )

    def get_baseline_terms(self) -> dict[tuple[str, ...], float]:
        """Return the `Ensemble.terms` of the uniform baseline."""
        return {(name,): 1.0 for name in self.problem.pool.names}

    def _reweight_problem(self, sample_weight: Array) -> Problem:
        return replace(self.problem, w=sample_weight)

    @cached_property
    def _mean_predictions(self) -> Array:
        values = self.transformed_problem.pool.values

        def sum_partition(partition: int) -> Array:
            partial_sum = np.zeros(values[0].shape)
            for index in range(partition, len(values), MEAN_PARTITION_COUNT):
                partial_sum += values[index]
            return partial_sum

        mean = np.sum(map_in_threads(sum_partition, range(MEAN_PARTITION_COUNT)), axis=0) / len(values)
        return from_blend_space(mean, self.space, self.problem.labels.task)
