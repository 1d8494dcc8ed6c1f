"""The scores of an ensemble that is truncated to its first members."""

import numpy as np

from ensembler.evaluation.cross_validation import CrossValidationResult
from ensembler.scoring.metric import compute_score
from ensembler.search.fitter import CURVE_SIZES, EnsembleFitter, FittedEnsemble, truncate_blend
from ensembler.search.predictor import PostProcessor
from ensembler.search.probe_fitter import ProbeFit, ProbeFitter


def list_truncated_sizes(fit: FittedEnsemble) -> list[int]:
    """Return the member counts of the curve, which lie between two and all but one."""
    return [size for size in _get_step_scores(fit) or CURVE_SIZES if 1 < size < len(fit.ensemble.weights)]


def compute_in_sample_score(fitter: EnsembleFitter, fit: FittedEnsemble, size: int) -> float:
    """Return the in-sample score of the first `size` members."""
    if step_scores := _get_step_scores(fit):
        return step_scores[size]
    truncate_fit = fitter.truncate_fit if isinstance(fitter, ProbeFitter) else truncate_blend
    return fitter.problem.score(fitter.predict_out_of_fold(truncate_fit(fit, size)))


def _get_step_scores(fit: FittedEnsemble) -> dict[int, float]:
    """Return the search's last score at each member count, unless post-processing has changed the scores."""
    seen, scores = set(), {}
    for step in fit.ensemble.steps if fit.predictor.finish == PostProcessor() else ():
        seen.add(step.name)
        scores[len(seen)] = step.score
    return scores


def compute_held_out_score(fitter: EnsembleFitter, cv_result: CrossValidationResult, size: int) -> float | None:
    """Return the held-out score of each fold's first `size` members, or None if it was not evaluated."""
    problem, y_pred, rows = fitter.problem, cv_result.predictions.copy(), cv_result.folds.row_folds >= 0
    if size not in CURVE_SIZES or not cv_result.fits:
        return None
    for fold, fit in enumerate(cv_result.fits):
        held_out_rows = np.flatnonzero(cv_result.folds.row_folds == fold)
        if size >= len(fit.ensemble.weights) and not fit.predictor.finish.stacker:
            continue
        if not isinstance(fit, ProbeFit):
            y_pred[held_out_rows] = fitter.predict_rows(truncate_blend(fit, size), held_out_rows)
        elif size in fit.truncated_predictions:
            y_pred[held_out_rows] = fit.truncated_predictions[size][np.searchsorted(fit.held_out_rows, held_out_rows)]
        else:  # The fold skipped this size, or ran out of time.
            return None
    return compute_score(problem.metric, problem.y_true[rows], y_pred[rows], fitter.sample_weights[rows])
