"""The search that `auto` runs on embeddings."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ensembler import Ensemble
from ensembler_plugins.strategies.greedy_concat import GreedyConcat, make_loss_problem

if TYPE_CHECKING:
    from ensembler import Problem

MIN_MEMBER_LIMIT = 4
"""The default member limit is a third of the pool, but at least this."""
MIN_COMPLETE_POOL_GAIN = 0.01
"""A pool of at most `MIN_MEMBER_LIMIT` is concatenated whole if that lowers the head's loss by this fraction."""


def search_default_concat(problem: "Problem") -> Ensemble:
    """Select the embeddings to concatenate. `problem.probe` must be set."""
    budget = problem.budget.model_copy(update={"members": _get_member_limit(problem)})
    ensemble = GreedyConcat(by="loss").search(replace(problem, budget=budget))
    if budget.required or problem.control.stop_reason:
        return ensemble
    with problem.control.handle_interrupt():
        return _confirm_with_head(replace(problem, budget=budget), ensemble)
    return ensemble


def _confirm_with_head(problem: "Problem", ensemble: Ensemble) -> Ensemble:
    """Ridge regression on principal components can use features that the head cannot, and can miss others."""
    loss_problem, names = make_loss_problem(problem), problem.pool.names

    def compute_loss(choice: Ensemble) -> float:
        return loss_problem.score(problem.predict_out_of_fold(choice))

    best, first_step = ensemble, ensemble.steps[0]
    if len(ensemble.steps) > 1:
        reason = "the concatenation does not lower the head's out-of-fold loss below that of its first member"
        single = Ensemble(((first_step.name, 1.0),), reason, (first_step,), is_concatenation=True)
        best = min(single, ensemble, key=compute_loss)
    if len(ensemble.steps) < len(names) <= MIN_MEMBER_LIMIT and problem.budget.is_within_budget(names):
        complete = _append_other_candidates(problem, ensemble)
        if compute_loss(complete) < (1 - MIN_COMPLETE_POOL_GAIN) * compute_loss(best):
            return complete
    return best


def _append_other_candidates(problem: "Problem", ensemble: Ensemble) -> Ensemble:
    """Concatenate all the candidates: the members of `ensemble`, then the others from best to worst."""
    assert problem.probe
    others = [name for name in problem.pool.names if name not in ensemble.weights]
    others.sort(key=lambda name: -problem.sign * problem.score(problem.values(name)))
    names, steps = [*ensemble.weights, *others], list(ensemble.steps)
    for count in range(len(steps) + 1, len(names) + 1):
        score = problem.score(problem.probe.selector.get_oof_predictions(names[:count]))
        steps.append(replace(steps[0], name=names[count - 1], weight=1 / count, score=score, seconds=0.0, ties=()))
    reason = "the head's out-of-fold loss is lower on all the candidates than on those that ridge regression selected"
    return Ensemble(tuple((name, 1 / len(names)) for name in names), reason, tuple(steps), is_concatenation=True)


def describe_default_concat(problem: "Problem") -> str:
    """Return the `Plan.reason` of `search_default_concat`."""
    loss = "log loss" if problem.is_classification else "squared error"
    limit = _get_member_limit(problem)
    return f"greedy concatenation of up to {limit} embeddings, selected by the out-of-fold {loss} of ridge regression"


def _get_member_limit(problem: "Problem") -> int:
    return problem.budget.members or max(MIN_MEMBER_LIMIT, len(problem.pool) // 3)
