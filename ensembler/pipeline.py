"""One run: load, search, cross-validate and save."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ensembler.data.splits import make_cv_splits
from ensembler.evaluation.cross_validation import fit_and_cross_validate, validate_metric_defined
from ensembler.evaluation.held_out import DeliveredModel
from ensembler.io.dataset import Dataset
from ensembler.io.dataset_validation import validate_dataset
from ensembler.io.output_directory import check_output_directory
from ensembler.io.row_relations import resolve_relations
from ensembler.recipe.schema import Recipe, Settings
from ensembler.results.builder import ResultBuilder
from ensembler.results.result import Result
from ensembler.runtime.execution_options import ExecutionOptions
from ensembler.runtime.progress import Progress, log, report_progress
from ensembler.scoring.metric_output import validate_metric_output
from ensembler.search.control import SearchControl
from ensembler.search.fitter import EnsembleFitter, FittedEnsemble
from ensembler.search.problem import Problem


class _TimeBudget:
    """Allocates each search an equal fraction of the remaining time, and reports its progress."""

    def __init__(self, search_count: int, seconds: float | None) -> None:
        self.search_count, self.step_count = search_count, 0
        self.deadline = time.perf_counter() + (seconds or math.inf)

    def make_control(self, completed_count: int) -> SearchControl:
        now = time.perf_counter()
        return SearchControl(
            now + (self.deadline - now) / (self.search_count - completed_count),
            partial(self._report_step, completed_count),
        )

    def _report_step(self, completed_count: int) -> None:
        self.step_count += 1
        report_progress(Progress("searching", completed_count, self.search_count, self.step_count))


def _build_problem(dataset: Dataset, settings: Settings) -> Problem:
    labels = dataset.labels
    sample_weight = np.ones(len(labels)) if labels.weights is None else labels.weights
    # The measured costs stay out of `settings`, so that the saved recipe measures them again on another machine.
    budget = settings.budget.model_copy(update={"costs": settings.budget.costs or dict(dataset.costs)})
    return Problem(dataset.pool, labels, settings.metric, sample_weight, settings.seed, budget=budget)


def _bind_metric(dataset: Dataset, settings: Settings) -> tuple[Dataset, Settings]:
    metric = settings.metric.bind_labels(dataset.labels, dataset.layout)
    layout = dataset.layout.model_copy(update={"reads": metric.reads})
    return replace(dataset, layout=layout), settings.model_copy(update={"metric": metric})


def compute_candidate_scores(dataset: Dataset, settings: Settings) -> dict[str, float]:
    """Score each candidate on the rows that it predicts."""
    problem = _build_problem(*_bind_metric(dataset, settings))
    validate_metric_defined(problem, None)

    def score_candidate(name: str) -> float:
        is_covered = problem.get_coverage(name)
        return (problem if is_covered is None else replace(problem, w=problem.w * is_covered)).score(
            problem.values(name)
        )

    return {name: score_candidate(name) for name in problem.pool.names}


def run_recipe(recipe: Recipe, overwrite: bool, execution: ExecutionOptions) -> Result:
    def load_dataset() -> tuple[Dataset, Settings]:
        return recipe.candidates.load(recipe.labels, recipe.submission, recipe.metric.requirements), recipe

    return execute_run(load_dataset, recipe, overwrite, execution)


def execute_run(
    load_dataset: Callable[[], tuple[Dataset, Settings]],
    settings: Settings,
    overwrite: bool,
    execution: ExecutionOptions,
) -> Result:
    """Run on the dataset from `load_dataset`, which also returns `settings` completed from the data."""
    if settings.out:
        check_output_directory(Path(settings.out), overwrite)
    with execution.enable_context(settings.device, settings.cluster):
        dataset, settings = load_dataset()
        dataset, settings = _bind_metric(validate_dataset(dataset), settings)
        if settings.holdout or settings.head:  # Otherwise the rows are never split.
            dataset = resolve_relations(dataset, is_embedded=settings.head is not None)
        log.info("%s", "\n".join(dataset.notes))
        if settings.out:
            check_output_directory(Path(settings.out), overwrite, dataset.inputs)
        result = _search_and_evaluate(dataset, settings)
        log.info("%r", result)
        if settings.out:
            result.save(settings.out, overwrite)
    return result


def _build_fitter(problem: Problem, settings: Settings) -> EnsembleFitter:
    fitter_class = EnsembleFitter
    if settings.head:
        # Imported late to keep the start-up of a blend fast.
        from ensembler.search.probe_fitter import ProbeFitter, attach_probe

        fitter_class, problem = ProbeFitter, attach_probe(problem, settings.head, settings.search)
    validate_metric_output(problem.metric, problem.y_true, problem.pool.values, problem.w)
    overrides = {key: value for key in ("calibrate", "thresholds") if (value := getattr(settings, key)) is not None}
    plan = replace(settings.search.make_plan(problem), **overrides)
    return fitter_class(problem, plan, settings.space)


def _search_and_evaluate(dataset: Dataset, settings: Settings) -> Result:
    start_time, problem = time.perf_counter(), _build_problem(dataset, settings)
    splits = make_cv_splits(problem.labels, problem.w, settings.holdout, settings.seed) if settings.holdout else None
    validate_metric_defined(problem, splits)
    problem.budget.validate_candidates(problem.pool.names)

    time_budget = _TimeBudget(1 + len(splits or ()), settings.budget.seconds)
    fitter = _build_fitter(problem, settings)
    fit, cv_result = fit_and_cross_validate(fitter, splits, time_budget.make_control)
    control = fit.problem.control
    if cv_result and cv_result.delivered != "ensemble":
        fit = _fit_baseline(fitter, fit, cv_result.delivered)
    return ResultBuilder(dataset, settings, fitter, fit, cv_result, control, start_time).build_result()


def _fit_baseline(fitter: EnsembleFitter, fit: FittedEnsemble, delivered: DeliveredModel) -> FittedEnsemble:
    """Fit the baseline that replaces `fit` on all rows, exactly as it was fitted in each outer fold."""
    if delivered == "mean_of_all":
        baseline = fitter.fit_uniform_baseline(fit)
    else:
        baseline = fitter.fit_heads(fitter.fit_best_single(fit.problem))
    reason = "the ensemble scored worse than the best single candidate on held-out rows, so a baseline replaces it"
    return replace(baseline, ensemble=replace(baseline.ensemble, stop_reason=reason, steps=()))
