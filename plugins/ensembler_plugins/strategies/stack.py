"""Stacking as a strategy that wraps any other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from ensembler import Ensemble, Head, Plan, Strategy
from ensembler.errors import RecipeError
from ensembler.extend import StackingOptions
from ensembler_plugins.strategies.auto import Auto, can_calibrate
from ensembler_plugins.strategies.greedy_blend import BatchStrategy

if TYPE_CHECKING:
    from ensembler import Problem


class Stack(BatchStrategy):
    """Stacking: fit a meta-model on top of the blend of `inner`, and keep it if it gains in inner folds."""

    name = "stack"

    inner: Strategy = Auto()
    model: Head | None = None
    """A head to use as the meta-model. By default, a penalized correction to the blend."""
    folds: int = Field(StackingOptions.folds, ge=2, le=20)
    """The number of inner folds, which select the penalty and decide whether to keep the meta-model."""
    hidden_units: int = Field(StackingOptions.hidden_units, ge=0, le=512)
    """The number of nonlinear features of the correction. With 0 it is linear."""

    def get_stacking(self) -> StackingOptions:
        return StackingOptions(self.model, self.folds, self.hidden_units)

    def make_plan(self, problem: "Problem") -> Plan:
        if self.model and problem.labels.task not in self.model.tasks:
            tasks = ", ".join(sorted(self.model.tasks))
            raise RecipeError(f"The head {self.model.name!r} supports {tasks} tasks; got {problem.labels.task}.")
        plan = self.inner.make_plan(problem)
        return replace(plan, calibrate=can_calibrate(problem), fall_back=False, stacking=self.get_stacking())

    def search_batch(self, problems: Sequence["Problem"]) -> list[Ensemble]:
        return self.inner.search_batch(problems)
