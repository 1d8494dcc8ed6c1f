"""One complete fit on embeddings. Each training split gets its own probe, so that held-out labels cannot leak."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import RecipeError
from ensembler.probing.probe import Head, Probe
from ensembler.probing.projection import MAX_GRAM_ROWS
from ensembler.runtime.threads import count_cpus
from ensembler.search.control import SearchControl
from ensembler.search.ensemble import Ensemble
from ensembler.search.fitter import CURVE_SIZES, EnsembleFitter, FittedEnsemble, replace_post_processor
from ensembler.search.predictor import PostProcessor
from ensembler.search.problem import Problem
from ensembler.search.strategy import Strategy

T = TypeVar("T")
R = TypeVar("R")

SPARSE_CURVE_SIZES = (2, 4, 10, 20, 50, 100)
"""The sizes that each fold refits above `MAX_GRAM_ROWS` rows. Together they cost about two fits of all the members."""
MAX_CONCATENATED_BYTES = 2**31
"""The largest pool that is concatenated for the baseline, if the head cannot stream."""
MAX_CROSS_FITTED_BYTES = 2**28
"""In a larger pool, the baseline reuses the ensemble's post-processing, to avoid cross-fitting its head."""
MAX_FOLD_THREADS = 8
MAX_THREADED_VALUES = 2**18
"""With more values in a prediction, a fold needs much memory, and its products are large enough for BLAS threads."""


def attach_probe(problem: Problem, head: Head, strategy: Strategy) -> Problem:
    """Convert `problem`, whose pool holds embeddings, to the problem that `strategy` searches with `head`."""
    if (task := problem.labels.task) not in head.tasks:
        raise RecipeError(f"The head {head.name!r} supports {', '.join(sorted(head.tasks))} tasks; got {task}.")
    by_ridge = any(isinstance(part, Strategy) and part.selects_by_ridge for part in strategy.iter_components())
    return problem.with_probe(Probe.from_pool(problem.pool, problem.labels, head, problem.w, problem.seed, by_ridge))


@dataclass(frozen=True, kw_only=True)
class ProbeFit(FittedEnsemble):
    """A fit with the predictions of its first members for the rows that it held out, by member count."""

    held_out_rows: Array
    truncated_predictions: dict[int, Array]


class ProbeFitter(EnsembleFitter):
    """The fitter for a problem with a probe."""

    def fit_ensemble(self, sample_weight: Array, control: SearchControl) -> FittedEnsemble:
        """Search and fit the heads. Then predict for the size curve, while the probe's caches still exist."""
        fit = super().fit_ensemble(sample_weight, control)
        held_out_rows, curve = np.flatnonzero((sample_weight == 0) & (self.sample_weights > 0)), {}
        if control.is_interrupted:
            return fit
        with control.handle_interrupt():
            if not len(held_out_rows) and len(fit.ensemble.terms) == 1 and _get_probe(fit.problem).projections:
                fit = _rescore_steps(fit)
            sizes = CURVE_SIZES if len(sample_weight) <= MAX_GRAM_ROWS else SPARSE_CURVE_SIZES
            for size in sizes if len(held_out_rows) else ():
                if size < len(fit.predictor.weights) and time.perf_counter() < control.deadline:
                    curve[size] = self.predict_rows(self.fit_heads(self.truncate_fit(fit, size)), held_out_rows)
        return ProbeFit(**vars(fit), held_out_rows=held_out_rows, truncated_predictions=curve)

    def count_fold_threads(self) -> int:
        """Each fold has its own probe. With workers, a fold's thread mostly waits for them."""
        problem, probe = self.problem, _get_probe(self.problem)
        if probe.remote:
            return MAX_FOLD_THREADS
        is_thread_safe = probe.projections and probe.head.is_thread_safe and problem.metric.compiled
        # With few rows, a fold's operations are too short for threads.
        is_faster = len(problem.labels) > MAX_GRAM_ROWS and problem.pool.values[0].size <= MAX_THREADED_VALUES
        if problem.budget.seconds or not (is_thread_safe and is_faster):
            return 0
        # With one more thread than cores, the last fold does not run alone.
        return min(count_cpus() + 1, MAX_FOLD_THREADS) if count_cpus() > 1 else 0

    def map_searches(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """A probe's caches are not thread-safe."""
        return list(map(function, items))

    def truncate_fit(self, fit: FittedEnsemble, size: int) -> FittedEnsemble:
        """Keep the first `size` members of `fit`, and its post-processing. The result has no heads."""
        truncated = self.wrap_ensemble(self.truncate_ensemble(fit.ensemble, size), fit.problem)
        return replace_post_processor(truncated, fit.predictor.finish)

    def truncate_ensemble(self, ensemble: Ensemble, size: int) -> Ensemble:
        kept_names, terms = ensemble.truncate_weights(size), defaultdict[tuple[str, ...], float](float)
        if ensemble.is_concatenation:
            return replace(ensemble, parts=tuple(kept_names.items()), steps=ensemble.steps[:size])
        for names, weight in ensemble.terms.items():
            if kept := tuple(name for name in names if name in kept_names):
                terms[kept] += weight
        return Ensemble.from_terms(terms, "")

    def fit_heads(self, fit: FittedEnsemble) -> FittedEnsemble:
        return fit if fit.heads else replace(fit, heads=_get_probe(fit.problem).refit_heads(fit.ensemble.terms))

    def predict_out_of_fold(self, fit: FittedEnsemble) -> Array:
        return fit.predictor.apply_post_processor(fit.problem.predict_out_of_fold(fit.ensemble))

    def predict_rows(self, fit: FittedEnsemble, rows: Array | slice) -> Array:
        assert fit.heads
        row_indices = np.arange(len(self.problem.labels))[rows]
        return fit.predictor.apply_post_processor(
            fit.heads.predict_rows(_get_probe(fit.problem).embeddings.__getitem__, row_indices)
        )

    def predict_uniform_baseline(self, fit: FittedEnsemble, rows: Array) -> Array | None:
        if not _get_probe(fit.problem).head.supports_streaming and self._pool_bytes > MAX_CONCATENATED_BYTES:
            return None
        return self.predict_rows(self.fit_uniform_baseline(fit), rows)

    def _fit_baseline_post_processor(self, fit: FittedEnsemble) -> PostProcessor:
        if not self.has_post_processing or self._pool_bytes > MAX_CROSS_FITTED_BYTES:
            return fit.predictor.finish
        return self._fit_post_processor(
            fit.problem, _get_probe(fit.problem).get_oof_predictions(self.problem.pool.names)
        )

    @property
    def _pool_bytes(self) -> int:
        return sum(embedding.nbytes for embedding in _get_probe(self.problem).embeddings.pool.values)

    def get_baseline_terms(self) -> dict[tuple[str, ...], float]:
        return {self.problem.pool.names: 1.0}

    def _reweight_problem(self, sample_weight: Array) -> Problem:
        return (
            self.problem
            if sample_weight is self.sample_weights
            else self.problem.with_probe(replace(_get_probe(self.problem), sample_weight=sample_weight))
        )


def _rescore_steps(fit: FittedEnsemble) -> FittedEnsemble:
    """Replace the ridge selector's score of each step with the head's, which the rest of the result reports."""
    problem, names = fit.problem, [step.name for step in fit.ensemble.steps]
    steps = tuple(
        replace(step, score=problem.score(_get_probe(problem).get_oof_predictions(names[:count])))
        for count, step in enumerate(fit.ensemble.steps, 1)
    )
    return replace(fit, ensemble=replace(fit.ensemble, steps=steps))


def _get_probe(problem: Problem) -> Probe:
    assert problem.probe
    return problem.probe
