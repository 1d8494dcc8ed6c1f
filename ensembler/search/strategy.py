"""The `Strategy` base class."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ensembler.data.component import Component
from ensembler.probing.probe import Head

if TYPE_CHECKING:
    from ensembler.scoring.metric import Metric
    from ensembler.search.ensemble import Ensemble
    from ensembler.search.problem import Problem


@dataclass(frozen=True)
class StackingOptions:
    """The meta-model that is fitted on top of the blend, and kept if it gains in inner cross-validation.

    Attributes:
        model: The head to use. If None, the built-in correction.
        folds: The number of inner folds.
        hidden_units: The number of nonlinear features of the built-in correction.
    """

    model: Head | None = None
    folds: int = 5
    hidden_units: int = 48


@dataclass(frozen=True)
class Plan:
    """A strategy's defaults for the settings that the recipe omits.

    Attributes:
        strategy: The strategy that runs the search.
        calibrate: Whether to apply temperature scaling.
        thresholds: Whether to tune decision thresholds.
        fall_back: Whether to deliver the better baseline if the held-out verdict is "worse".
        reason: An explanation of these choices for the user.
        stacking: The meta-model to fit on the selected blend, if any.
        selection_metric: The loss that selects the members, if it is not the run's metric. `budget.prune` then
            removes members only if that loss is within its tolerance too.
    """

    strategy: Strategy
    calibrate: bool = False
    thresholds: bool = False
    fall_back: bool = False
    reason: str | None = None
    stacking: StackingOptions | None = None
    selection_metric: Metric | None = None


class Strategy(Component):
    """Base class of strategies, which select the members of an ensemble and their weights.

    A subclass sets `name`, declares its options as pydantic fields, and implements `search`. A field of type
    `Strategy` takes a nested strategy. `ensembler.testing.check_component` verifies the contract.

    Attributes:
        needs_embeddings: Whether the strategy requires `Problem.probe`.
        selects_by_ridge: On embeddings, whether `Problem.pool` holds the predictions of closed-form ridge regression,
            so that no head is fitted per candidate.
    """

    needs_embeddings: ClassVar[bool] = False
    selects_by_ridge: ClassVar[bool] = False

    @abstractmethod
    def search(self, problem: Problem) -> Ensemble:
        """Select an ensemble.

        Args:
            problem: The candidates, labels and metric. Only the rows where `problem.w > 0` may influence the result.

        Returns:
            An `Ensemble` of names from `problem.pool.names`. Its weights may have any sign and sum, and it may have
            an intercept. For embeddings, they must be positive and sum to 1.
        """

    def search_batch(self, problems: Sequence[Problem]) -> list[Ensemble]:
        """Select an ensemble for each problem. Override it to advance the searches in lockstep.

        The problems, such as folds and bootstrap resamples, share their pool, labels, metric, budget and control.
        Each result must equal `search(problem)`, up to rounding, and must not depend on the other problems' rows.
        """
        return [self.search(problem) for problem in problems]

    @property
    def is_batched(self) -> bool:
        """Whether this strategy and those that it wraps all implement `search_batch`."""
        strategies = [component for component in self.iter_components() if isinstance(component, Strategy)]
        return all(type(strategy).search_batch is not Strategy.search_batch for strategy in strategies)

    def make_plan(self, problem: Problem) -> Plan:
        """Return the defaults for a run. They may depend on the metric and the data size, but not on the labels."""
        strategies = [component for component in self.iter_components() if isinstance(component, Strategy)]
        return Plan(self, stacking=next(filter(None, (strategy.get_stacking() for strategy in strategies)), None))

    def get_stacking(self) -> StackingOptions | None:
        """Return the meta-model that this strategy requests. It is fitted once, on the outermost strategy's blend."""
        return None

    def iter_components(self) -> Iterator[Component]:
        """Yield this strategy and, recursively, the strategies and the heads of embeddings in its options."""
        yield self
        for _, option in self:
            if isinstance(option, Strategy):
                yield from option.iter_components()
            elif isinstance(option, Head) and not self.get_stacking():
                yield option
