"""The members' pairwise correlations, and a leave-one-out ablation."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ensembler.data.pool import Array, Pool
from ensembler.probing.cka import LinearCka
from ensembler.results.fold_model import FoldModel
from ensembler.runtime.threads import map_in_threads
from ensembler.scoring.transforms import compute_weighted_sum
from ensembler.search.fitter import FittedEnsemble
from ensembler.search.problem import Problem

MAX_ANALYZED_MEMBERS = 20
_MAX_CORRELATION_VALUES = 100_000


@dataclass(frozen=True)
class MemberAnalysis:
    """`fit` retains only its members from the pool. `names` are those with the largest weights."""

    fit: FittedEnsemble
    names: tuple[str, ...]

    @classmethod
    def from_fit(cls, fit: FittedEnsemble) -> "MemberAnalysis":
        problem, weights = fit.problem, fit.predictor.weights
        heaviest = sorted(weights, key=lambda name: -weights[name])[:MAX_ANALYZED_MEMBERS]
        names = tuple(name for name in weights if name in heaviest)
        retained = names if problem.probe else tuple(weights)
        coverage = [problem.get_coverage(name) for name in retained]
        copies = map_in_threads(np.array, map(problem.values, retained), problem.pool.value_count)
        pool = Pool(retained, copies, coverage)
        probe = problem.probe.select_embeddings(list(weights)) if problem.probe else None
        member_problem = Problem(pool, problem.labels, problem.metric, problem.w, probe=probe)
        return cls(replace(fit, problem=member_problem, heads=None), names)

    def compute_correlations(self) -> Array:
        """Return the correlation matrix of the members' errors, or the linear CKA of their embeddings."""
        problem = self.fit.problem
        if problem.probe:
            cka = LinearCka(problem.probe, sampled=True)
            return np.array([[cka([first], second) for second in self.names] for first in self.names])
        rows = problem.weighted_rows
        rows = rows[:: problem.pool.values[0].size // _MAX_CORRELATION_VALUES + 1]
        y = problem.labels.y[rows]
        y_true = y[:, None] == np.arange(len(problem.labels.classes)) if problem.labels.task == "multiclass" else y
        errors = [(problem.values(name)[rows] - y_true).ravel() for name in self.names]
        with np.errstate(all="ignore"):
            return np.atleast_2d(np.corrcoef(errors)) if len(rows) > 1 else np.full((len(errors),) * 2, np.nan)

    def compute_ablation_losses(self, ensemble_score: float, timeout_seconds: float) -> Mapping[str, float]:
        """Return how much the in-sample score worsens without each member, for those scored before the timeout."""
        problem, deadline, losses = self.fit.problem, time.perf_counter() + timeout_seconds, {}
        predict_without: Callable[[str], Array] = self._predict_refitted if problem.probe else self._predict_reweighted
        for name in self.names if len(self.fit.predictor.weights) > 1 else ():
            losses[name] = problem.sign * (ensemble_score - problem.score(predict_without(name)))
            if time.perf_counter() > deadline:
                break
        return losses

    def _predict_reweighted(self, name: str) -> Array:
        return self.fit.predictor.apply_post_processor(self._in_sample_model.predict_without(name))

    @cached_property
    def _in_sample_model(self) -> FoldModel:
        problem, predictor = self.fit.problem, self.fit.predictor

        def get_values(name: str) -> Array:
            values = problem.values(name)
            return predictor.to_blend_space(name, values) if predictor.space == "rank" else values

        outputs = predictor.predict(problem.get_masked_values(list(predictor.weights), slice(None)))
        return FoldModel(problem, predictor, np.arange(len(outputs)), outputs, get_values)

    def _predict_refitted(self, name: str) -> Array:
        probe, terms = self.fit.problem.probe, self.fit.ensemble.terms
        assert probe is not None
        remaining_terms = [
            ([member for member in names if member != name], weight)
            for names, weight in terms.items()
            if names != (name,)
        ]
        total = sum(weight for _, weight in remaining_terms)
        return self.fit.predictor.apply_post_processor(
            compute_weighted_sum(
                [(probe.get_oof_predictions(names), weight / total) for names, weight in remaining_terms]
            )
        )
