"""Greedy forward selection. A `SearchStep` defines what adding a candidate means: blending or concatenation."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from ensembler.runtime.progress import raise_if_cancelled
from ensembler.search.ensemble import SelectionStep, TiedCandidate
from ensembler.search.problem import Problem

MAX_SEARCH_STEPS = 1000
SCORE_RELATIVE_TOLERANCE = 1e-12
"""Scores within this relative difference are tied: they differ only by summation order."""


class SearchState(Protocol):
    """The members selected so far and their score. The last step added `name` with `weight`."""

    @property
    def name(self) -> str: ...
    @property
    def weight(self) -> float: ...
    @property
    def score(self) -> float: ...
    @property
    def members(self) -> dict[str, float]: ...
    @property
    def ties(self) -> tuple[TiedCandidate, ...]: ...


S = TypeVar("S", bound=SearchState)


class SearchStep(Protocol[S]):
    """The part of greedy selection that a strategy supplies."""

    def create_initial_state(self) -> S:
        """Return the state with only the first member."""

    def find_next_state(self, state: S, score_threshold: float) -> S | None:
        """Return the best state with one more candidate, or None if its score does not beat `score_threshold`."""


class BatchSearchStep(Protocol[S]):
    """A `SearchStep` for several searches at once, so that they can share a pass over the pool."""

    def create_initial_states(self) -> list[S]:
        """Return the first state of each search."""

    def find_next_states(self, requests: Mapping[int, tuple[S, float]]) -> Iterator[S | None]:
        """Yield each next state, in order. `requests` maps a search's index to its state and score threshold."""


class GreedyResult(NamedTuple, Generic[S]):
    """A state, the steps that led to it, and the stop reason."""

    state: S
    steps: tuple[SelectionStep, ...]
    stop_reason: str


def run_greedy_batch(
    problems: Sequence[Problem],
    batch_step: BatchSearchStep[S],
    min_gain: float | None,
    max_steps: int = MAX_SEARCH_STEPS,
) -> list[GreedyResult[S]]:
    """Run greedy forward selection on several problems in lockstep. Blending and concatenation share this loop.

    Args:
        problems: The problems, which share their metric, budget and control; see `Strategy.search_batch`.
        batch_step: Creates the first states and finds the next ones.
        min_gain: The gain that a step must exceed: a fraction of the score if `metric.has_units`, else absolute.
            If None, the best step is always taken, even if it worsens the score.
        max_steps: The maximum number of steps, including the first.

    Returns:
        The best-scoring state of each search. After a timeout or Ctrl-C, the best so far.
    """
    problem, control, start_time = problems[0], problems[0].control, time.perf_counter()
    # 1. Start with the best single candidate.
    results = [
        GreedyResult(state, (record_step(state, start_time),), "") for state in batch_step.create_initial_states()
    ]
    active = dict(enumerate(results))
    with control.handle_interrupt():
        for _ in range(max_steps - 1):
            if not active or control.poll_stop_reason():
                break
            control.on_step()
            start_time = time.perf_counter()
            # 2. Try every candidate with the current members, and take the best.
            requests = {
                index: (state, _compute_score_threshold(problem, state.score, min_gain))
                for index, (state, _, _) in active.items()
            }
            for index, state in zip(requests, batch_step.find_next_states(requests), strict=True):
                if state is None:
                    # 3. Stop if it does not improve the score by more than `min_gain`.
                    reason = _describe_convergence(problem, active.pop(index).state, min_gain or 0)
                    results[index] = results[index]._replace(stop_reason=reason)
                else:
                    # 4. Otherwise add it, and repeat.
                    active[index] = GreedyResult(state, (*active[index].steps, record_step(state, start_time)), "")
                    if min_gain is not None or _is_improvement(problem, state.score, results[index].state.score):
                        results[index] = active[index]
                raise_if_cancelled()
                if active and control.poll_stop_reason():
                    break
                start_time = time.perf_counter()
    reason = control.stop_reason or f"the limit of {max_steps} steps was reached"
    return [result._replace(stop_reason=result.stop_reason or reason) for result in results]


@dataclass(frozen=True)
class _SingleSearchBatch(Generic[S]):
    search_step: SearchStep[S]

    def create_initial_states(self) -> list[S]:
        return [self.search_step.create_initial_state()]

    def find_next_states(self, requests: Mapping[int, tuple[S, float]]) -> Iterator[S | None]:
        yield self.search_step.find_next_state(*requests[0])


def run_greedy_selection(problem: Problem, search_step: SearchStep[S], min_gain: float) -> GreedyResult[S]:
    """Run greedy forward selection on one problem; see `run_greedy_batch`.

    Args:
        problem: The metric, the budget and the stop conditions.
        search_step: Creates the first state and finds each next one, such as `BlendStep`.
        min_gain: The gain that a step must exceed: a fraction of the score if `metric.has_units`, else absolute.

    Returns:
        The final state, the steps that led to it, and the stop reason. After a timeout or Ctrl-C, the best so far.
    """
    return run_greedy_batch([problem], _SingleSearchBatch(search_step), min_gain)[0]


def _compute_score_threshold(problem: Problem, score: float, min_gain: float | None) -> float:
    if min_gain is None:
        return -problem.sign * math.inf
    required_gain = min_gain * (abs(score) if problem.metric.has_units else 1)
    return score + problem.sign * (required_gain + SCORE_RELATIVE_TOLERANCE * abs(score))


def _is_improvement(problem: Problem, score: float, best_score: float) -> bool:
    return problem.sign * (score - best_score) > SCORE_RELATIVE_TOLERANCE * abs(score)


def _describe_convergence(problem: Problem, state: SearchState, min_gain: float) -> str:
    is_constrained = not problem.budget.get_allowed_mask(problem.pool.names, state.members).all()
    subject = "no candidate within the budget" if is_constrained else "no candidate"
    return f"{subject} gains more than {min_gain:g}{' times the score' if problem.metric.has_units else ''}"


def record_step(state: SearchState, start_time: float) -> SelectionStep:
    """Record the step that produced `state` and started at `start_time`, a value of `time.perf_counter`."""
    return SelectionStep(state.name, state.weight, state.score, time.perf_counter() - start_time, state.ties)
