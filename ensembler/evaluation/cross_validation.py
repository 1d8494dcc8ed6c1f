"""The outer loop of nested cross-validation, and the comparison with the baselines."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.splits import CvSplits
from ensembler.errors import InputError
from ensembler.evaluation.confidence_interval import apply_nadeau_bengio_correction, compute_gain_interval
from ensembler.evaluation.constant_baseline import fit_constant, score_synthetic
from ensembler.evaluation.held_out import DeliveredModel, FoldScore, HeldOutSummary
from ensembler.runtime.executor import map_concurrently
from ensembler.runtime.progress import raise_if_cancelled
from ensembler.runtime.threads import bind_pool_context
from ensembler.scoring.metric import compute_score, make_block_scorer
from ensembler.search.best_single import can_deliver_single
from ensembler.search.bootstrap import MAX_RESAMPLING_BLOCKS
from ensembler.search.control import SearchControl
from ensembler.search.fitter import EnsembleFitter, FittedEnsemble, replace_post_processor
from ensembler.search.greedy import SCORE_RELATIVE_TOLERANCE
from ensembler.search.predictor import PostProcessor
from ensembler.search.problem import Problem, estimate_candidates

BOOTSTRAP_SAMPLES = 100
"""The interval needs only a standard error, and its t quantile allows for the number of samples."""
CONSTANT_BOOTSTRAP_SAMPLES = 25
"""The interval of the gain over the constant is only compared with zero, so it needs few samples."""


@dataclass(frozen=True)
class CrossValidationResult:
    """The scores and the held-out predictions of the delivered model, which are NaN for rows in no fold."""

    summary: HeldOutSummary
    folds: CvSplits
    predictions: Array
    fits: list[FittedEnsemble]
    """Each fold's ensemble. Empty if a baseline is delivered."""
    delivered: DeliveredModel


def validate_metric_defined(problem: Problem, splits: CvSplits | None) -> None:
    """Raise `InputError` if the metric is undefined on all rows, or on a training or validation split."""
    metric, labels = problem.metric, problem.labels
    if reason := metric.undefined(labels, problem.w):
        raise InputError(f"{metric.name} is undefined on these rows: {reason}.")
    for fold in range(len(splits or ())):
        assert splits is not None
        for rows, split_name in zip(splits.get_masks(fold), ("training", "validation"), strict=True):
            if reason := metric.undefined(labels, problem.w * rows):
                raise InputError(
                    f"{metric.name} is undefined on the {split_name} rows of fold {fold + 1} of {len(splits)}: "
                    f"{reason}. Use fewer or different folds, or set holdout=0 to skip the held-out evaluation."
                )


@dataclass(frozen=True)
class _FoldResult:
    fit: FittedEnsemble
    score: FoldScore
    predictions: dict[str, Array | None]
    """Each model's predictions for the held-out rows."""


def _fit_and_evaluate_fold(
    fitter: EnsembleFitter, splits: CvSplits, make_control: Callable[[int], SearchControl], fold: int
) -> _FoldResult:
    fit = fitter.fit_ensemble(fitter.sample_weights * splits.get_masks(fold)[0], make_control(1 + fold))
    return _evaluate_fold(fitter, splits, fold, fit)


def _evaluate_fold(fitter: EnsembleFitter, splits: CvSplits, fold: int, fit: FittedEnsemble) -> _FoldResult:
    if fit.problem.control.is_interrupted:
        raise KeyboardInterrupt
    problem, held_out_rows = fitter.problem, np.flatnonzero(splits.row_folds == fold)
    single = fitter.fit_heads(fitter.fit_best_single(fit.problem, fit))
    ensemble, unstacked = fitter.predict_rows(fit, held_out_rows), fitter.fit_unstacked(fit)
    raw_single = fitter.predict_rows(replace_post_processor(single, PostProcessor()), held_out_rows)
    best_single = single.predictor.apply_post_processor(raw_single)
    y, sample_weight = problem.y_true[held_out_rows], fitter.sample_weights[held_out_rows]
    scores = [compute_score(problem.metric, y, y_pred, sample_weight) for y_pred in (ensemble, best_single)]
    if not np.isfinite(scores).all():
        raise InputError(f"{problem.metric.name} is not a finite number on held-out fold {fold + 1}.")
    (best_name,) = single.predictor.weights
    fold_score = FoldScore(ensemble=scores[0], best_single=scores[1], best=best_name, members=fit.predictor.weights)
    predictions = {
        "ensemble": ensemble,
        "unstacked": ensemble if unstacked is fit else fitter.predict_rows(unstacked, held_out_rows),
        "unpruned": fitter.predict_rows(fit.unpruned, held_out_rows) if fit.unpruned else ensemble,
        "best_single": best_single,
        "raw_single": raw_single,
        "mean_of_all": fitter.predict_uniform_baseline(fit, held_out_rows),
    }
    # The size curve needs neither the problem nor the heads, and they can be large.
    return _FoldResult(replace(fit, problem=problem, heads=None, unpruned=None), fold_score, predictions)


def fit_and_cross_validate(
    fitter: EnsembleFitter, splits: CvSplits | None, make_control: Callable[[int], SearchControl]
) -> tuple[FittedEnsemble, CrossValidationResult | None]:
    """Fit on all rows, and once per fold with that fold's rows at weight zero. Ctrl-C loses only the evaluation.

    `make_control` takes the number of searches that came before.
    """
    control = make_control(0)
    if splits is None:
        return fitter.fit_ensemble(fitter.sample_weights, control), None
    fold_indices = range(len(splits))
    pending: Iterator[_FoldResult]
    with ExitStack() as stack:
        if _can_search_in_lockstep(fitter):
            fold_weights = [fitter.sample_weights * splits.get_masks(fold)[0] for fold in fold_indices]
            fit, *fold_fits = fitter.fit_ensembles([fitter.sample_weights, *fold_weights], control)
            pending = _report_folds(_evaluate_folds(fitter, splits, fit, fold_fits), make_control)
        elif thread_count := fitter.count_fold_threads():

            def make_silent_control(completed_count: int) -> SearchControl:
                return replace(make_control(completed_count), on_step=raise_if_cancelled)

            # The folds start now, and run concurrently with the search on all rows.
            run_fold = partial(_fit_and_evaluate_fold, fitter, splits, make_silent_control)
            results = stack.enter_context(map_concurrently(run_fold, fold_indices, thread_count))
            pending = _report_folds(results, make_control)
            fit = bind_pool_context(partial(fitter.fit_ensemble, fitter.sample_weights))(control)
        else:
            pending = map(partial(_fit_and_evaluate_fold, fitter, splits, make_control), fold_indices)
            fit = fitter.fit_ensemble(fitter.sample_weights, control)
        if not control.is_interrupted:
            with control.handle_interrupt():
                return fit, _collect_results(fitter, splits, pending)
    return fit, None


def _evaluate_folds(
    fitter: EnsembleFitter, splits: CvSplits, fit: FittedEnsemble, fits: list[FittedEnsemble]
) -> Iterator[_FoldResult]:
    """Evaluate fits that were searched in one batch with `fit`."""
    estimate_candidates([fit.problem, *(fold_fit.problem for fold_fit in fits)])
    yield from fitter.map_searches(lambda fold: _evaluate_fold(fitter, splits, fold, fits[fold]), range(len(fits)))


def _report_folds(
    results: Iterable[_FoldResult], make_control: Callable[[int], SearchControl]
) -> Iterator[_FoldResult]:
    """Report the progress of each result, in the calling thread."""
    for fold, result in enumerate(results):
        make_control(1 + fold).on_step()
        yield result


def _can_search_in_lockstep(fitter: EnsembleFitter) -> bool:
    """A time limit is divided between the searches, and each probe is fitted on its own rows."""
    return fitter.plan.strategy.is_batched and not (fitter.problem.probe or fitter.problem.budget.seconds)


def _collect_results(
    fitter: EnsembleFitter, splits: CvSplits, fold_results: Iterable[_FoldResult]
) -> CrossValidationResult:
    problem = replace(fitter.problem, w=fitter.sample_weights)
    predictions: dict[str, Array] = defaultdict(lambda: np.full(problem.pool.values[0].shape, np.nan))
    fits, scores = [], []
    for fold, fold_result in enumerate(fold_results):
        is_training, is_predicted = splits.get_masks(fold)
        constant, rows = fit_constant(replace(problem, w=problem.w * is_training)), np.flatnonzero(is_predicted)
        for model, values in (fold_result.predictions | {"constant": constant}).items():
            predictions[model][rows] = values
        fits.append(fold_result.fit)
        scores.append(fold_result.score)
    summary, delivered = _summarize_folds(fitter, problem, splits, predictions, scores)
    return CrossValidationResult(
        summary, splits, predictions[delivered], fits if delivered == "ensemble" else [], delivered
    )


def _summarize_folds(
    fitter: EnsembleFitter, problem: Problem, splits: CvSplits, predictions: dict[str, Array], scores: list[FoldScore]
) -> tuple[HeldOutSummary, DeliveredModel]:
    """Compare the ensemble with the baselines, and choose the model to deliver."""
    metric, rows, rng = problem.metric, splits.row_folds >= 0, np.random.default_rng(problem.seed)
    blocks = replace(problem, w=problem.w * rows).assign_resampling_blocks(MAX_RESAMPLING_BLOCKS, rng)[rows]
    y, sample_weight, unit_counts = problem.y_true[rows], problem.w[rows], np.ones(blocks.max() + 1)

    @cache
    def get_scorer(model: str) -> Callable[[Array], float]:
        return make_block_scorer(metric, y, predictions[model][rows], sample_weight, blocks)

    def compute_gain(model: str, baseline: str, counts: Array) -> float:
        return problem.sign * (get_scorer(model)(counts) - get_scorer(baseline)(counts))

    def compute_interval(model: str, baseline: str, sample_count: int) -> tuple[float, float] | None:
        interval = compute_gain_interval(
            partial(compute_gain, model, baseline), len(unit_counts), sample_count, rng, metric.compiled
        )
        return interval and apply_nadeau_bengio_correction(interval, len(splits))

    gain, single_score = compute_gain("ensemble", "best_single", unit_counts), get_scorer("best_single")(unit_counts)
    interval = compute_interval("ensemble", "best_single", BOOTSTRAP_SAMPLES)
    low, high = interval or (0, 0)
    tolerance = SCORE_RELATIVE_TOLERANCE * abs(single_score)
    mean = predictions["mean_of_all"][rows]
    mean_score = None if np.isnan(mean).any() else compute_score(metric, y, mean, sample_weight)

    delivered: DeliveredModel = "ensemble"
    if high < -tolerance and fitter.plan.fall_back:
        is_mean_better = mean_score is not None and problem.sign * mean_score > problem.sign * single_score
        if is_mean_better and problem.budget.is_within_budget(problem.pool.names):
            delivered = "mean_of_all"
        elif can_deliver_single(problem):
            delivered = "best_single"
    if delivered != "ensemble":
        scores = _describe_baseline_folds(problem, splits, delivered, predictions[delivered], scores)

    constant_score, beats_constant = score_synthetic(metric, y, predictions["constant"][rows], sample_weight), None
    if np.isfinite(constant_score):
        with warnings.catch_warnings(action="ignore"):  # A user's metric may warn that a class is never predicted.
            margin = compute_gain(delivered, "constant", unit_counts)
            if margin > tolerance:
                margin, _ = compute_interval(delivered, "constant", CONSTANT_BOOTSTRAP_SAMPLES) or (margin, margin)
        beats_constant = bool(margin > tolerance)
    post_processing_gain = compute_gain("best_single", "raw_single", unit_counts) if fitter.has_post_processing else 0.0
    is_gain = low > tolerance and beats_constant is not False
    summary = HeldOutSummary(
        ensemble=get_scorer(delivered)(unit_counts),
        best_single=single_score,
        mean_of_all=mean_score,
        gain=gain,
        gain_interval=interval,
        verdict="gain" if is_gain else "worse" if high < -tolerance else "no clear gain",
        suspect=None,
        constant=None if beats_constant is None else constant_score,
        beats_constant=beats_constant,
        post_processing_gain=post_processing_gain,
        stacking_gain=compute_gain("ensemble", "unstacked", unit_counts) if fitter.has_stacking else None,
        discarded_ensemble=None if delivered == "ensemble" else get_scorer("ensemble")(unit_counts),
        unpruned=get_scorer("unpruned")(unit_counts) if problem.budget.prune else None,
        split=splits.kind,
        rows=len(y),
        folds=tuple(scores),
    )
    return summary, delivered


def _describe_baseline_folds(
    problem: Problem, splits: CvSplits, delivered: DeliveredModel, predictions: Array, scores: list[FoldScore]
) -> list[FoldScore]:
    """Return `scores` with the delivered baseline's score and members instead of the discarded ensemble's."""
    baseline_scores = []
    for fold, fold_score in enumerate(scores):
        rows = splits.row_folds == fold
        names = problem.pool.names if delivered == "mean_of_all" else (fold_score.best,)
        score = compute_score(problem.metric, problem.y_true[rows], predictions[rows], problem.w[rows])
        members = dict.fromkeys(names, 1 / len(names))
        baseline_scores.append(fold_score.model_copy(update={"ensemble": score, "members": members}))
    return baseline_scores
