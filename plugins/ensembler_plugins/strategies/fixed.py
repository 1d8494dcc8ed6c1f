"""Weights that the user gives, which are evaluated without a search."""

import math
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from ensembler import Ensemble, Plan, Strategy
from ensembler.errors import RecipeError, suggest_name

if TYPE_CHECKING:
    from ensembler import Problem

WEIGHT_SUM_TOLERANCE = 1e-7


class Fixed(Strategy):
    """No search: evaluate the given weights, without calibration, threshold tuning or a fallback."""

    name = "fixed"

    weights: dict[str, float] = Field(default_factory=dict)
    """The weight of each member, by name. They must sum to 1. By default, all candidates get equal weights."""

    @field_validator("weights", mode="before")
    @classmethod
    def _parse_assignments(cls, value: Any) -> Any:
        """Accept the command line's `NAME=WEIGHT` strings, and candidate indices as keys."""
        if isinstance(value, dict):
            return {str(name): weight for name, weight in value.items()}
        assignments = [value] if isinstance(value, str) else value
        if not isinstance(assignments, list) or not all(isinstance(text, str) and "=" in text for text in assignments):
            raise ValueError(f"expected a mapping from name to weight, or NAME=WEIGHT; found {value!r:.80}")
        weights = dict(text.rsplit("=", 1) for text in assignments)
        if len(weights) < len(assignments):
            raise ValueError(f"expected one weight for each name; found {assignments}")
        return weights

    @field_validator("weights")
    @classmethod
    def _validate_sum(cls, weights: dict[str, float]) -> dict[str, float]:
        if weights and abs((total := math.fsum(weights.values())) - 1) > WEIGHT_SUM_TOLERANCE:
            raise ValueError(f"the weights sum to {total:.10g}, expected 1; they are never rescaled")
        return weights

    def make_plan(self, problem: "Problem") -> Plan:
        budget = problem.budget
        if budget.members or budget.cost or budget.required or budget.prune:
            raise RecipeError(
                "Fixed weights are never altered, so they cannot be combined with budget.members (--max-members), "
                "budget.cost, budget.prune or budget.required (--require). Remove the budget, or the weights."
            )
        return Plan(self)

    def search(self, problem: "Problem") -> Ensemble:
        names = problem.pool.names
        for name in self.weights:
            if name not in names:
                raise RecipeError(
                    f"search.weights (--fixed-weights) names {name!r}, which is not a candidate. "
                    f"{suggest_name(name, names)}"
                )
        weights = self.weights or dict.fromkeys(names, 1 / len(names))
        return Ensemble(tuple((name, weight) for name, weight in weights.items() if weight), "the weights are fixed")
