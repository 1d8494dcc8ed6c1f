"""Meta-strategies, which run another strategy several times and combine the ensembles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from ensembler import Ensemble, Strategy
from ensembler.extend import Budget
from ensembler_plugins.strategies.greedy_blend import BatchStrategy, GreedyBlend

if TYPE_CHECKING:
    from ensembler import Problem

MAX_BATCH_VALUES = 2**25
"""Bounds the memory of one inner batch, in which each search holds its own blended predictions."""


def _search_in_rounds(
    inner: Strategy, generators: Sequence[Iterator["Problem"]], round_size: int, ensembles: list[list[Ensemble]]
) -> None:
    """Search `round_size` problems of every generator in one batch, and repeat until they are exhausted.

    Each result is appended to its generator's list in `ensembles` before the next round is generated. A timeout or
    an interrupt skips the later rounds.
    """

    def generate_round() -> list[tuple[int, "Problem"]]:
        return [(index, problem) for index, source in enumerate(generators) for problem in islice(source, round_size)]

    def search_round(batch: list[tuple[int, "Problem"]]) -> None:
        for (index, _), ensemble in zip(batch, inner.search_batch([problem for _, problem in batch]), strict=True):
            ensembles[index].append(ensemble)

    search_round(batch := generate_round())
    control = batch[0][1].control
    with control.handle_interrupt():
        while (batch := generate_round()) and not control.poll_stop_reason():
            search_round(batch)


class Bagged(BatchStrategy):
    """Bagging: run `inner` on bootstrap samples of the rows, and average the weights."""

    name = "bagged"

    bags: int = Field(10, ge=1, le=1000)
    """The number of bootstrap samples."""
    inner: Strategy = GreedyBlend()

    def search_batch(self, problems: Sequence["Problem"]) -> list[Ensemble]:
        round_size = max(1, MAX_BATCH_VALUES // (len(problems) * problems[0].pool.values[0].size))
        if type(self.inner).search_batch is Strategy.search_batch:
            round_size = 1  # A plain `search` need not check the time limit, so it is checked after each bag.
        ensembles: list[list[Ensemble]] = [[] for _ in problems]
        generators = [problem.generate_bootstraps(self.bags) for problem in problems]
        _search_in_rounds(self.inner, generators, round_size, ensembles)
        stop_reason = problems[0].control.stop_reason or f"all {self.bags} bagging runs finished"
        return [Ensemble.from_average(bags, stop_reason) for bags in ensembles]


class Nested(BatchStrategy):
    """Multi-start search: run `inner` from different first members, then blend or average the ensembles."""

    name = "nested"

    starts: int = Field(5, ge=1, le=1000)
    """The number of runs of `inner`."""
    inner: Strategy = GreedyBlend()
    combine: Literal["blend", "average"] = "blend"
    outer: Strategy = GreedyBlend()
    """The strategy that blends the ensembles."""

    def search_batch(self, problems: Sequence["Problem"]) -> list[Ensemble]:
        # Each start depends on the earlier ensembles of its problem, so a batch has one start of every problem.
        ensembles: list[list[Ensemble]] = [[] for _ in problems]
        generators = [islice(starts, self.starts) for starts in map(self._generate_starts, problems, ensembles)]
        _search_in_rounds(self.inner, generators, 1, ensembles)
        return list(map(self._combine_ensembles, problems, ensembles))

    def _combine_ensembles(self, problem: "Problem", ensembles: list[Ensemble]) -> Ensemble:
        control = problem.control
        method = "blended" if self.combine == "blend" else "averaged"
        reason = f"all {len(ensembles)} multi-start runs finished, and their ensembles were {method}"
        if self.combine == "blend" and not control.poll_stop_reason():
            with control.handle_interrupt():
                return replace(self._blend_ensembles(problem, ensembles), stop_reason=control.stop_reason or reason)
        return Ensemble.from_average(ensembles, control.stop_reason or reason)

    def _generate_starts(self, problem: "Problem", ensembles: list[Ensemble]) -> Iterator["Problem"]:
        """Start each run from the best candidate that is in no earlier ensemble, or else was no earlier start."""
        from ensembler.extend import find_best_candidate

        names = np.array(problem.pool.names)
        can_start = problem.budget.get_allowed_mask(problem.pool.names, ())
        is_unused, first_candidate = can_start.copy(), problem.first_candidate or find_best_candidate(problem)
        while True:
            yield replace(problem, first_candidate=first_candidate)
            can_start &= names != first_candidate
            is_unused &= can_start & ~np.isin(names, list(ensembles[-1].weights))
            if not can_start.any():
                return
            first_candidate = find_best_candidate(problem, is_unused if is_unused.any() else can_start)

    def _blend_ensembles(self, problem: "Problem", ensembles: list[Ensemble]) -> Ensemble:
        candidates = {str(index): problem.predict_out_of_fold(ensemble) for index, ensemble in enumerate(ensembles)}
        blend = self.outer.search(replace(problem.with_candidates(candidates), first_candidate=None, budget=Budget()))
        return Ensemble(tuple((ensembles[int(name)], weight) for name, weight in blend.weights.items()), "")
