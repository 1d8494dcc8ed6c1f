"""Greedy blend steps for searches in lockstep. Subclasses differ only in how they find each step's finalists."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ensembler.data.pool import Array, Task
from ensembler.scoring.backend import load_device_pool
from ensembler.scoring.sweep import RowSummary
from ensembler.scoring.transformed_metric import TransformedMetric, make_transformed_metric
from ensembler.scoring.transforms import clip_probabilities
from ensembler.search.blend_step import BlendState, BlendStep, create_initial_states
from ensembler.search.finalists import Finalists, count_finalists
from ensembler.search.greedy import SCORE_RELATIVE_TOLERANCE
from ensembler.search.problem import Problem

if TYPE_CHECKING:
    from ensembler.scoring.device_pool import DevicePool, PlannedSteps

StepRequests: TypeAlias = Mapping[int, tuple[BlendState, float]]

MAX_PLANNED_STEPS = 64
"""The steps in one compiled call. The time limit and Ctrl-C take effect between calls."""


def make_blend_batch_step(
    problems: Sequence[Problem], weight_grids: Array, screen: bool | None = None
) -> BlendBatchStep:
    """Return the fastest `BatchSearchStep` of a blend that the metric and the device support.

    Args:
        problems: A batch of problems; see `Strategy.search_batch`.
        weight_grids: The `Trials.weights` of each step after the first, `(steps, weights)`. The last row repeats.
            If any weight is negative, probabilities are scored after `clip_probabilities`.
        screen: See `Trials`.
    """
    if weight_grids.min() < 0:
        problems = _allow_negative_weights(problems)
    first = problems[0]
    if summaries := first.sweep.summarize_rows([problem.w for problem in problems]):
        return _SummaryBatchStep(problems, weight_grids, screen, summaries)
    if device_pool := load_device_pool(first.sweep, first.metric, first.pool.values, first.y_true):
        return _DeviceBatchStep(problems, weight_grids, screen, device_pool)
    return BlendBatchStep(problems, weight_grids, screen)


def _allow_negative_weights(problems: Sequence[Problem]) -> Sequence[Problem]:
    """Return the problems with a metric whose score and sweep accept blends outside the candidates' range."""
    first = problems[0]
    is_transformed = isinstance(first.metric, TransformedMetric)
    should_clip = first.is_classification and first.metric.reads != "scores" and not is_transformed
    if not should_clip and first.sweep.supports_negative_weights:
        return problems
    transform = clip_probabilities if should_clip else _apply_identity
    metric = make_transformed_metric(first.metric, transform, first.labels.task)
    return [replace(problem, metric=metric) for problem in problems]


def _apply_identity(values: Array, task: Task) -> Array:
    """The identity transform, which selects the default sweep."""
    return values


@dataclass(frozen=True)
class BlendBatchStep:
    """Estimates each step of all searches with one call of `Sweep.score_trial_batch`."""

    problems: Sequence[Problem]
    weight_grids: Array
    screen: bool | None

    def create_initial_states(self) -> list[BlendState]:
        return create_initial_states(self.problems)

    def find_next_states(self, requests: StepRequests) -> Iterator[BlendState | None]:
        for (index, (state, threshold)), finalists in zip(
            requests.items(), self._find_finalists(requests), strict=True
        ):
            yield self._make_step(index, state).choose_next_state(state, finalists, threshold)

    def _find_finalists(self, requests: StepRequests) -> Iterator[Finalists]:
        steps = {index: self._make_step(index, state) for index, (state, _) in requests.items()}
        batch = [steps[index].make_trials(state) for index, (state, _) in requests.items()]
        for index, trials, estimates in zip(steps, batch, self.problems[0].sweep.score_trial_batch(batch), strict=True):
            yield steps[index].select_finalists(estimates, trials.is_allowed, requests[index][1])

    def _make_step(self, index: int, state: BlendState) -> BlendStep:
        weights = self.weight_grids[min(state.step_count, len(self.weight_grids)) - 1]
        return BlendStep(self.problems[index], weights, self.screen)

    def _get_coefficients(self, state: BlendState) -> Array:
        return np.array([state.members.get(name, 0.0) for name in self.problems[0].pool.names])


@dataclass(frozen=True)
class _SummaryBatchStep(BlendBatchStep):
    """Scores trials from sufficient statistics. It reads the pool only if cancellation makes them inexact."""

    summaries: Sequence[RowSummary]

    def _find_finalists(self, requests: StepRequests) -> Iterator[Finalists]:
        for index, (state, threshold) in requests.items():
            step = self._make_step(index, state)
            estimates = self.summaries[index](self._get_coefficients(state), step.weights)
            finalists = step.select_finalists(estimates, step.get_allowed_mask(state), threshold)
            exact_scores = {
                trial_index: score
                for trial_index, score in zip(finalists.indices.tolist(), finalists.estimates.tolist(), strict=True)
                if finalists.error <= SCORE_RELATIVE_TOLERANCE * abs(score)
            }
            yield replace(finalists, exact_scores=exact_scores)


@dataclass(frozen=True)
class _PlannedStep:
    """The finalists that the device found, assuming the mask `is_allowed` and that the last step was `previous`."""

    previous: tuple[str, float]
    is_allowed: Array
    finalists: Finalists


@dataclass(frozen=True)
class _DeviceBatchStep(BlendBatchStep):
    """Takes finalists from a compiled loop that runs ahead on the device.

    The host still chooses among them, exactly as it does on a CPU. If it chooses another trial than the device did,
    or the budget excludes more candidates, the device runs again from that state.
    """

    device_pool: DevicePool
    plans: dict[int, deque[_PlannedStep]] = field(default_factory=dict)

    def _find_finalists(self, requests: StepRequests) -> Iterator[Finalists]:
        masks = {index: self._make_step(index, state).get_allowed_mask(state) for index, (state, _) in requests.items()}

        def is_plan_valid(index: int, state: BlendState) -> bool:
            if not (plan := self.plans.get(index)):
                return False
            return plan[0].previous == (state.name, state.weight) and np.array_equal(plan[0].is_allowed, masks[index])

        if unplanned := {index: request for index, request in requests.items() if not is_plan_valid(index, request[0])}:
            self._plan_steps(unplanned, masks)
        return (self.plans[index].popleft().finalists for index in requests)

    def _plan_steps(self, requests: StepRequests, masks: Mapping[int, Array]) -> None:
        """Searches that are not in `requests` get no allowed candidate, so that shapes do not change."""
        first, shape = self.problems[0], (len(self.problems), len(self.problems[0].pool))
        coefficients, is_allowed, thresholds = np.zeros(shape), np.zeros(shape, bool), np.zeros((shape[0], 2))
        for index, (state, threshold) in requests.items():
            coefficients[index], is_allowed[index] = self._get_coefficients(state), masks[index]
            thresholds[index] = first.sign * threshold, first.sign * (threshold - state.score)
        step_indices = next(iter(requests.values()))[0].step_count - 1 + np.arange(MAX_PLANNED_STEPS)
        weight_grids = self.weight_grids.take(step_indices, axis=0, mode="clip")
        # One grid serves any number of steps, and a longer schedule ends the search.
        max_steps = MAX_PLANNED_STEPS if len(self.weight_grids) == 1 else len(self.weight_grids) - step_indices[0]
        planned = self.device_pool.plan_steps(
            [problem.w for problem in self.problems],
            coefficients,
            is_allowed,
            thresholds,
            weight_grids,
            max_steps=int(np.clip(max_steps, 1, MAX_PLANNED_STEPS)),
            finalist_count=count_finalists(first, bool(self.screen)),
            is_approximate=bool(self.screen),
        )
        for index, (state, _) in requests.items():
            self.plans[index] = deque(self._decode_plan(planned, index, state, masks[index], weight_grids))

    def _decode_plan(
        self, planned: PlannedSteps, index: int, state: BlendState, is_allowed: Array, weight_grids: Array
    ) -> Iterator[_PlannedStep]:
        names, previous = self.problems[0].pool.names, (state.name, state.weight)
        for step in np.flatnonzero(planned.chosen_index[index] >= 0):
            indices, estimates, error, scores, chosen_index = (array[index, step] for array in planned)
            is_exact = ~np.isnan(scores)
            exact_scores = dict(zip(indices[is_exact].tolist(), scores[is_exact].tolist(), strict=True))
            finalists = Finalists(indices, estimates, float(error), bool(self.screen), exact_scores)
            yield _PlannedStep(previous, is_allowed, finalists)
            weight_index, candidate_index = divmod(int(chosen_index), len(names))
            previous = names[candidate_index], float(weight_grids[step, weight_index])
