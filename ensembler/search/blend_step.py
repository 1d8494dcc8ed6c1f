"""One greedy step of a blend: the sweep estimates every trial, and the best are rescored exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.scoring.sweep import Estimates, Trials
from ensembler.scoring.transforms import compute_weighted_sum
from ensembler.search.ensemble import TiedCandidate
from ensembler.search.finalists import Finalists
from ensembler.search.problem import Problem, estimate_candidates


@dataclass(frozen=True)
class BlendState:
    """Weighted `members` and their blended predictions. The last of `step_count` steps added `name` with `weight`.

    `y_pred` is None if the exact score was known without it; see `BlendStep.get_predictions`.
    """

    members: dict[str, float]
    y_pred: Array | None
    score: float
    name: str
    weight: float
    ties: tuple[TiedCandidate, ...] = ()
    step_count: int = 1


@dataclass(frozen=True)
class BlendStep:
    """Tries `(1 - weight) * blend + weight * candidate` for each of `weights`; see `Trials`."""

    problem: Problem
    weights: Array
    screen: bool | None = None

    def create_initial_state(self) -> BlendState:
        return create_initial_states([self.problem])[0]

    def find_next_state(self, state: BlendState, score_threshold: float) -> BlendState | None:
        trials = self.make_trials(state)
        finalists = self.select_finalists(self.problem.sweep.score_trials(trials), trials.is_allowed, score_threshold)
        return self.choose_next_state(state, finalists, score_threshold)

    def get_predictions(self, state: BlendState) -> Array:
        return self.problem.blend_candidates(state.members) if state.y_pred is None else state.y_pred

    def get_allowed_mask(self, state: BlendState) -> Array:
        return self.problem.budget.get_allowed_mask(self.problem.pool.names, state.members)

    def make_trials(self, state: BlendState) -> Trials:
        blend, is_allowed = self.get_predictions(state), self.get_allowed_mask(state)
        return Trials(blend, self.problem.w, self.weights, is_allowed, state.score, self.screen)

    def select_finalists(self, estimates: Estimates, is_allowed: Array, score_threshold: float) -> Finalists:
        problem, is_approximate = self.problem, bool(self.screen) or estimates.is_screened
        problem.control.has_screened |= estimates.is_screened
        return Finalists.from_estimates(problem, estimates, is_allowed, problem.sign * score_threshold, is_approximate)

    def choose_next_state(self, state: BlendState, finalists: Finalists, score_threshold: float) -> BlendState | None:
        """Return the state with the best of `finalists`, or None if none beats `score_threshold`."""
        problem, sign = self.problem, self.problem.sign
        get_blend = cache(lambda: self.get_predictions(state))

        def decode_trial(index: int) -> tuple[str, float]:
            weight_index, candidate_index = divmod(index, len(problem.pool))
            return problem.pool.names[candidate_index], float(self.weights[weight_index])

        def score_exactly(index: int) -> float:
            name, weight = decode_trial(index)
            y_pred = compute_weighted_sum([(get_blend(), 1 - weight), (problem.values(name), weight)])
            return sign * problem.score(y_pred)

        for index in finalists.rank_trials(score_exactly, sign * score_threshold):
            known_score = sign * finalists.exact_scores[index] if index in finalists.exact_scores else None
            next_state = self.add_candidates(state, dict([decode_trial(index)]), known_score)
            if sign * next_state.score > sign * score_threshold:
                return next_state
        return None

    def add_candidates(
        self, state: BlendState | None, added: dict[str, float], known_score: float | None = None
    ) -> BlendState:
        """Return the state that has the weights `added`, with the existing members scaled to the remainder."""
        problem, added_weight = self.problem, min(1.0, sum(added.values()))
        members = {name: weight * (1 - added_weight) for name, weight in state.members.items()} if state else {}
        members |= {name: members.get(name, 0.0) + weight for name, weight in added.items()}
        members = {name: weight for name, weight in members.items() if weight}
        name, step_count = next(iter(added)), state.step_count + 1 if state else 1
        if known_score is not None:
            return BlendState(members, None, known_score, name, added_weight, step_count=step_count)
        if state and problem.metric.smooth and (self.screen or problem.metric.reads != "scores"):
            terms = [(problem.values(name), weight) for name, weight in added.items()]
            y_pred = compute_weighted_sum([(self.get_predictions(state), 1 - added_weight), *terms])
        else:  # Another summation order can break a tie differently, and the weights must reproduce the score.
            y_pred = problem.blend_candidates(members)
        return BlendState(members, y_pred, problem.score(y_pred), name, added_weight, step_count=step_count)


def create_initial_states(problems: Sequence[Problem]) -> list[BlendState]:
    """Return for each problem the state with only its `first_candidate`, or else its best candidate."""
    best_names = iter(find_best_candidates([problem for problem in problems if not problem.first_candidate]))
    return [
        BlendStep(problem, np.ones(1)).add_candidates(None, {problem.first_candidate or next(best_names): 1.0})
        for problem in problems
    ]


def find_best_candidate(problem: Problem, among: Array | None = None) -> str:
    """Return the best candidate within the budget, optionally restricted to the mask `among`."""
    return find_best_candidates([problem], among)[0]


def find_best_candidates(problems: Sequence[Problem], among: Array | None = None) -> list[str]:
    """Return `find_best_candidate` for each problem of a batch, with one pass over the pool if the sweep allows."""
    if not problems:
        return []
    first, all_estimates = problems[0], estimate_candidates(problems)
    is_allowed = first.budget.get_allowed_mask(first.pool.names, ()) & (True if among is None else among)
    return [_confirm_best_candidate(*pair, is_allowed) for pair in zip(problems, all_estimates, strict=True)]


def _confirm_best_candidate(problem: Problem, estimates: Estimates, is_allowed: Array) -> str:
    estimates = Estimates(estimates.scores[:, None], estimates.error)
    finalists = Finalists.from_estimates(problem, estimates, is_allowed, -math.inf)
    indices = finalists.rank_trials(lambda index: problem.sign * problem.score(problem.pool.values[index]), -math.inf)
    if not indices:
        raise InputError(f"{problem.metric.name} is not a finite number for any candidate.")
    return problem.pool.names[indices[0]]
