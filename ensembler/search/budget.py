"""Limits on an ensemble and on the search for it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, field_validator

from ensembler.data.options import Options, format_option
from ensembler.data.pool import Array
from ensembler.errors import RecipeError, suggest_name

COST_RELATIVE_TOLERANCE = 1e-12


class Budget(Options):
    """Limits on an ensemble and on the search for it."""

    members: int | None = Field(None, ge=1)
    """The maximum number of members."""
    seconds: float | None = Field(None, gt=0)
    """The time limit, divided equally between the final search and those of the held-out folds."""
    cost: float | None = Field(None, gt=0)
    """The maximum total cost of the members, in the unit of `costs`."""
    costs: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """The cost of each candidate, in any unit. By default, its measured milliseconds for one row if the source
    computes it, as from images or text, and otherwise 1."""
    prune: float = Field(0, ge=0)
    """If positive, deliver the fewest first members whose score is within this many standard errors of all."""
    required: tuple[str, ...] = ()
    """The candidates that must be members. They count toward `members` and `cost`."""

    @field_validator("required", mode="before")
    @classmethod
    def _normalize_required(cls, value: Any) -> Any:
        """Accept one name, repeated names, and the indices that name the candidates of an array."""
        names = [value] if isinstance(value, str | int) else value
        return tuple(dict.fromkeys(map(str, names))) if isinstance(names, list | tuple) else value

    def validate_candidates(self, names: Sequence[str]) -> None:
        """Raise `RecipeError` unless an ensemble of the candidates `names` can meet the budget."""
        for name in self.required:
            if name not in names:
                raise RecipeError(
                    f"{format_option('require')} names {name!r}, which is not a candidate, or was excluded, skipped "
                    f"or dropped as a duplicate. {suggest_name(name, names)}"
                )
        if missing := [name for name in names if self.costs and name not in self.costs]:
            unused = set(self.costs) - set(names)
            raise RecipeError(
                f"budget.costs has no cost for {missing[0]!r} ({len(missing)} of {len(names)} candidates "
                f"lack one). {suggest_name(missing[0], unused) if unused else 'Add a cost for every candidate.'}"
            )
        if self.members is not None and len(self.required) > self.members:
            raise RecipeError(
                f"budget.required (--require) has {len(self.required)} candidates, but budget.members (--max-members) "
                f"is {self.members}. Increase it, or require fewer."
            )
        if not self.is_within_budget(self.required):
            raise RecipeError(
                f"The candidates in budget.required (--require) cost {self.compute_cost(self.required):g}, but "
                f"budget.cost is {self.cost:g}. Increase it, or require fewer."
            )
        if not self.get_allowed_mask(names, ()).any():
            cheapest = min(names, key=lambda name: self.compute_cost([name]))
            raise RecipeError(
                f"budget.cost (--max-cost) is {self.cost:g}, but every candidate costs more: the cheapest, "
                f"{cheapest!r}, costs {self.compute_cost([cheapest]):.3g}. Increase it."
            )

    def compute_cost(self, members: Collection[str]) -> float:
        return sum(self.costs.get(name, 1.0) for name in members)

    def is_within_budget(self, members: Collection[str]) -> bool:
        is_within_size = self.members is None or len(members) <= self.members
        return is_within_size and (
            self.cost is None or self.compute_cost(members) <= self.cost * (1 + COST_RELATIVE_TOLERANCE)
        )

    def get_allowed_mask(self, names: Sequence[str], members: Collection[str]) -> Array:
        """Return the mask of `names` that can be added to `members` within the budget. A member always can."""
        if self.members is None and self.cost is None:
            return np.ones(len(names), bool)
        return np.array([self.is_within_budget({*self.required, *members, name}) for name in names])
