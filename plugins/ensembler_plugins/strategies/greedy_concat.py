"""Greedy forward selection of embeddings to concatenate."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from ensembler import Ensemble, Head, Strategy
from ensembler.errors import RecipeError
from ensembler.extend import run_greedy_selection
from ensembler_plugins.metrics.probabilistic import LogLoss
from ensembler_plugins.metrics.regression import Mse
from ensembler_plugins.strategies.greedy_blend import DEFAULT_MIN_GAIN

if TYPE_CHECKING:
    from ensembler import Problem


def make_loss_problem(problem: "Problem") -> "Problem":
    """Return `problem` with log loss or squared error as its metric."""
    return replace(problem, metric=LogLoss() if problem.is_classification else Mse())


class GreedyConcat(Strategy):
    """Greedy concatenation (Markeev): each step adds the embedding that improves the head's score most."""

    name = "greedy_concat"
    needs_embeddings = True

    head: Head | None = None
    """The head fitted on the embeddings. By default, the recipe's `head`."""
    min_gain: float = Field(DEFAULT_MIN_GAIN, ge=0)
    """The minimum gain of a step, relative for a metric with units. Closer scores tie; the least correlated wins."""
    screen: bool = True
    """Whether to fit only the five candidates whose predictions blend best with the current ones."""
    by: Literal["metric", "loss"] = "metric"
    """The selection criterion: the metric, or the less noisy log loss or squared error."""

    def search(self, problem: "Problem") -> Ensemble:
        from ensembler_plugins.strategies.concat_step import ConcatStep

        if (probe := problem.probe) is None:
            raise RecipeError("greedy_concat needs embeddings, but received predictions. Use greedy_blend instead.")
        loss_problem = make_loss_problem(problem)
        search_problem = loss_problem if self.by == "loss" else problem
        search_step = ConcatStep(search_problem, probe, loss_problem.score if self.screen else None)
        state, steps, stop_reason = run_greedy_selection(search_problem, search_step, self.min_gain)
        padded_steps = (steps[0],) * (
            len(state.names) - len(steps)
        ) + steps  # The first step adds all required members.
        rescored_steps = (
            replace(
                step,
                name=state.names[count - 1],
                weight=1 / count,
                score=problem.score(probe.selector.get_oof_predictions(state.names[:count])),
            )
            for count, step in enumerate(padded_steps, 1)
        )
        return Ensemble(tuple(state.members.items()), stop_reason, tuple(rescored_steps), is_concatenation=True)
