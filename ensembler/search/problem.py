"""The input of a strategy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.pool import ROW_SUM_TOLERANCE, Array, Labels, Pool, is_regression_task
from ensembler.data.relations import compute_sampling_units, take_rows
from ensembler.scoring.backend import get_device_pool
from ensembler.scoring.metric import Metric, compute_score
from ensembler.scoring.screening import PythonLoopSweep
from ensembler.scoring.sweep import Estimates, Sweep
from ensembler.scoring.transforms import compute_weighted_sum
from ensembler.search.budget import Budget
from ensembler.search.control import SearchControl
from ensembler.search.ensemble import Ensemble

if TYPE_CHECKING:
    from ensembler.probing.probe import Probe


def _has_unnormalized_rows(y_pred: Array) -> bool:
    return bool(abs(np.einsum("ij->i", y_pred) - 1).max() > ROW_SUM_TOLERANCE)


@dataclass(frozen=True)
class Problem:
    """A pool, its labels and a metric, as `Strategy.search` receives them.

    Folds and bootstrap resamples are expressed as sample weights, so shapes never change and preprocessing is
    shared. Derive variants with `dataclasses.replace`, but use `with_candidates` to change the pool.

    Attributes:
        pool: The candidates' out-of-fold predictions.
        labels: The labels of all rows, including held-out ones.
        metric: The metric to optimize.
        w: Sample weights `(rows,)`. Rows with zero weight must not influence the search.
        seed: The seed for any randomness.
        first_candidate: The name of the first member. If None, the best candidate.
        budget: The limits on the members.
        control: The deadline, interrupt state and progress callback.
        has_threshold_tuning: Whether decision thresholds will be fitted after the search.
        probe: For embeddings, the probe that produced the predictions in `pool`.
    """

    pool: Pool
    labels: Labels
    metric: Metric
    w: Array
    seed: int = 0
    first_candidate: str | None = None
    budget: Budget = field(default_factory=Budget)
    control: SearchControl = field(default_factory=SearchControl)
    has_threshold_tuning: bool = False
    probe: Probe | None = None
    sweeps: dict[Metric, Sweep] = field(default_factory=dict, repr=False)

    @property
    def sign(self) -> int:
        """1 if higher scores are better, else -1."""
        return 1 if self.metric.higher_is_better else -1

    @property
    def is_classification(self) -> bool:
        return not is_regression_task(self.labels.task)

    @cached_property
    def y_true(self) -> Array:
        """The labels in the form that the metric scores; see `Metric.encode_targets`."""
        return self.metric.encode_targets(self.labels)

    @cached_property
    def candidate_estimates(self) -> Estimates:
        """The estimated score of each candidate, `(candidates,)`."""
        if self.probe:  # Exact scores are cheap compared with fitting a head, and avoid compiling a sweep.
            return Estimates(np.array([self.score(y_pred) for y_pred in self.pool.values]), 0.0)
        return estimate_candidates([self])[0]

    @property
    def sweep(self) -> Sweep:
        """The cached `Sweep` for this pool and metric."""
        if self.metric not in self.sweeps:
            custom_sweep = self.metric.sweep(self.pool.values, self.labels)
            self.sweeps[self.metric] = custom_sweep or self._create_default_sweep()
        return self.sweeps[self.metric]

    def _create_default_sweep(self) -> Sweep:
        if not self.metric.compiled:
            return PythonLoopSweep(self.metric, self.pool.values, self.labels)
        from ensembler.scoring.jit_sweep import JitSweep  # Imported late: a small job may not need JAX.

        return JitSweep(self.metric, self.pool.values, self.labels)

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.pool.names)}

    def values(self, name: str) -> Array:
        """Return the predictions of the candidate `name`, shaped as in `Pool`."""
        return self.pool.values[self._index_by_name[name]]

    def get_coverage(self, name: str) -> Array | None:
        """Return the mask of the rows that the candidate `name` predicts, or None if it predicts all."""
        return self.pool.coverage[self._index_by_name[name]] if self.pool.coverage else None

    @property
    def is_complete(self) -> Array:
        """The mask `(candidates,)` of the candidates that predict every row."""
        return np.array([mask is None for mask in self.pool.coverage or [None] * len(self.pool)])

    def get_masked_values(self, names: Sequence[str], rows: Array | slice) -> list[Array]:
        """Return `rows` of the candidates `names`, with NaN where one has no prediction but another of them has."""
        values = [take_rows(self.values(name), rows) for name in names]
        masks = [self.get_coverage(name) for name in names]
        if all(mask is None for mask in masks):
            return values
        is_covered = np.array([np.ones(len(values[0]), bool) if mask is None else mask[rows] for mask in masks])
        is_covered |= ~is_covered.any(axis=0)
        return [np.where(mask, y_pred.T, np.nan).T for mask, y_pred in zip(is_covered, values, strict=True)]

    def has_probabilities(self) -> bool:
        """Whether the candidates are probabilities. A metric that reads "scores" also accepts other scales."""
        if not self.is_classification or self.metric.reads != "scores":
            return self.is_classification
        is_multiclass = self.labels.task == "multiclass"
        return all(
            y_pred.min() >= 0 and y_pred.max() <= 1 and not (is_multiclass and _has_unnormalized_rows(y_pred))
            for y_pred in self.pool.values
        )

    def blend_candidates(self, weights: Mapping[str, float]) -> Array:
        """Return the weighted sum of the predictions of the candidates in `weights`."""
        return compute_weighted_sum([(self.values(name), weight) for name, weight in weights.items()])

    def predict_out_of_fold(self, ensemble: Ensemble) -> Array:
        """Return the out-of-fold predictions of `ensemble`, shaped as in `Pool`."""
        if self.probe is None:
            return self.blend_candidates(ensemble.weights) + ensemble.total_intercept
        return compute_weighted_sum(
            [(self.probe.get_oof_predictions(names), weight) for names, weight in ensemble.terms.items()]
        )

    def score(self, y_pred: Array) -> float:
        """Return the exact score of `y_pred`, shaped as in `Pool`, with the sample weights `w`."""
        return compute_score(self.metric, self.y_true, y_pred, self.w)

    def with_candidates(self, candidates: Mapping[str, Array]) -> Problem:
        """Return a copy with other `candidates`: predictions by name, in tie-breaking order."""
        pool = Pool(tuple(candidates), tuple(candidates.values()))
        return replace(
            self,
            pool=pool,
            first_candidate=self.first_candidate if self.first_candidate in candidates else None,
            probe=None,
            sweeps={},
        )

    def with_probe(self, probe: Probe) -> Problem:
        """Return a copy with the out-of-fold predictions and validation weights of `probe`."""
        return replace(self, pool=probe.predict_candidates(), w=probe.validation_weights, probe=probe, sweeps={})

    @cached_property
    def weighted_rows(self) -> Array:
        """The indices of the rows with weight."""
        return np.flatnonzero(self.w > 0)

    @cached_property
    def sampling_units(self) -> Array:
        """For each row with weight, the index of its independent unit: a time block, a group or the row itself."""
        return compute_sampling_units(self.labels, self.weighted_rows)

    def assign_resampling_blocks(self, max_count: int, rng: np.random.Generator) -> Array:
        """Assign the sampling units to at most `max_count` random blocks. Return the block indices `(rows,)`."""
        blocks = np.zeros(len(self.w), int)
        blocks[self.weighted_rows] = (rng.permutation(self.sampling_units.max() + 1) % max_count)[self.sampling_units]
        return blocks

    def generate_bootstraps(self, count: int) -> Iterator[Problem]:
        """Yield `count` copies whose sample weights are a bootstrap resample of the sampling units.

        The bootstrap is balanced: each unit is drawn exactly `count` times over all resamples.
        """
        rng, rows = np.random.default_rng(self.seed), self.w > 0
        remaining_draws = np.full(self.sampling_units.max() + 1, count)
        for remaining_count in range(count, 0, -1):
            draw_counts = rng.binomial(remaining_draws, 1 / remaining_count)
            remaining_draws -= draw_counts
            sample_weight = np.zeros_like(self.w)
            sample_weight[rows] = self.w[rows] * draw_counts[self.sampling_units]
            # A resample without a rare class may have no score. It falls back to the original weights.
            is_scorable = sample_weight.any() and self.metric.undefined(self.labels, sample_weight) is None
            yield replace(self, w=sample_weight if is_scorable else self.w, seed=int(rng.integers(2**63)))


def estimate_candidates(problems: Sequence[Problem]) -> list[Estimates]:
    """Return and cache the `candidate_estimates` of a batch of problems, with one pass over the pool for all."""
    if pending := [problem for problem in problems if "candidate_estimates" not in vars(problem) and not problem.probe]:
        scorer = get_device_pool(pending[0].sweep) or pending[0].sweep
        for problem, estimates in zip(pending, scorer.score_candidate_batch([p.w for p in pending]), strict=True):
            vars(problem)["candidate_estimates"] = estimates
    return [problem.candidate_estimates for problem in problems]
