"""Greedy forward selection of a weighted average of predictions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ensembler import Ensemble, Strategy
from ensembler.extend import Array

if TYPE_CHECKING:
    from ensembler import Problem

DEFAULT_MIN_GAIN = 1e-4
MIN_NEGATIVE_WEIGHT = -0.5


class BatchStrategy(Strategy):
    """A strategy that implements `search_batch`, and runs a single search as a batch of one."""

    def search(self, problem: "Problem") -> Ensemble:
        return self.search_batch([problem])[0]


class GreedyBlend(BatchStrategy):
    """Greedy forward selection (Markeev): each step adds the candidate and weight that improve the score most."""

    name = "greedy_blend"

    step: float = Field(0.01, ge=0.001, le=1)
    """The spacing of the weight grid."""
    min_gain: float = Field(DEFAULT_MIN_GAIN, ge=0)
    """Stop when no step improves the score by more than this. For a metric with units, a fraction of the score."""
    screen: bool | None = None
    """Whether to skip unpromising candidates and weights. By default, only where exhaustive search is slow."""
    negative: bool = False
    """Whether a step may also add a candidate with a negative weight, down to -0.5. The weights still sum to 1."""

    def search_batch(self, problems: Sequence["Problem"]) -> list[Ensemble]:
        from ensembler.extend import make_blend_batch_step, run_greedy_batch

        batch_step = make_blend_batch_step(problems, self._make_weight_grid()[None], self.screen)
        return [
            Ensemble(tuple(state.members.items()), stop_reason, steps)
            for state, steps, stop_reason in run_greedy_batch(problems, batch_step, self.min_gain)
        ]

    def _make_weight_grid(self) -> Array:
        """Return the weights in tie-breaking order: by magnitude, and the positive one first."""
        weights = np.round(np.arange(1, int(1 / self.step + 1e-9) + 1) * self.step, 12)
        signed_weights = np.stack([weights, -weights], axis=1).ravel()
        return signed_weights[signed_weights >= MIN_NEGATIVE_WEIGHT] if self.negative else weights


class Caruana(BatchStrategy):
    """Ensemble selection with replacement (Caruana): each round adds a candidate to a uniform average."""

    name = "caruana"

    rounds: int = Field(25, ge=1, le=1000)
    """The number of rounds. The ensemble from the best-scoring round is returned."""

    def search_batch(self, problems: Sequence["Problem"]) -> list[Ensemble]:
        from ensembler.extend import make_blend_batch_step, run_greedy_batch

        weight_grids = 1 / np.arange(2, max(self.rounds, 2) + 1)[:, None]
        results = run_greedy_batch(problems, make_blend_batch_step(problems, weight_grids), None, self.rounds)
        return [
            Ensemble(
                tuple(state.members.items()),
                problems[0].control.stop_reason
                or f"all {self.rounds} rounds finished, and round {len(steps)} had the best score",
                steps,
            )
            for state, steps, _ in results
        ]
