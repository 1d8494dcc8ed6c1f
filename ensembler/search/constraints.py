"""What every strategy's result must satisfy: the contract, the budget, and the required members."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensembler.errors import PluginError, RecipeError
from ensembler.search.ensemble import WEIGHT_SUM_TOLERANCE, Ensemble
from ensembler.search.problem import Problem
from ensembler.search.strategy import Strategy

REQUIRED_MEMBER_WEIGHT = 0.01
"""The weight of a member that the search did not select, but that must be included."""


def find_contract_violation(ensemble: object, problem: Problem) -> str | None:
    """Describe why `ensemble` is not a valid result of `Strategy.search`. A run and `check_component` both ask this."""
    if not isinstance(ensemble, Ensemble):
        return f"must return an `Ensemble`; it returned {type(ensemble).__name__}"
    weights = ensemble.weights
    if not (
        set(weights) <= set(problem.pool.names) and np.isfinite([*weights.values()]).all() and any(weights.values())
    ):
        return f"must return candidates' names with finite weights, not all 0; it returned {weights}"
    intercept, column_count = ensemble.total_intercept, problem.pool.values[0][0].size
    if intercept.shape not in ((1,), (column_count,)) or not np.isfinite(intercept).all():
        return f"must return a finite intercept: one value, or {column_count} for the columns; it returned {intercept}"
    is_mean = abs(sum(weights.values()) - 1) < WEIGHT_SUM_TOLERANCE and min(weights.values()) >= 0
    if problem.probe and (intercept.any() or not is_mean):
        return f"must return positive weights that sum to 1 and no intercept for embeddings; it returned {weights}"
    return None


def search_within_budget(strategy: Strategy, problems: Sequence[Problem]) -> list[Ensemble]:
    """Search, then drop the lowest-weight terms of each ensemble that exceeds the budget."""

    def search_batch(batch: Sequence[Problem]) -> list[Ensemble]:
        ensembles = strategy.search_batch(batch)
        for ensemble, problem in zip(ensembles, batch, strict=True):
            if violation := find_contract_violation(ensemble, problem):
                raise PluginError(f"The strategy {strategy.name!r} {violation}.")
        return ensembles

    def enforce_budget(ensemble: Ensemble, problem: Problem) -> Ensemble:
        budget = problem.budget
        if budget.is_within_budget({*ensemble.weights, *budget.required}):
            return ensemble
        kept_terms: dict[tuple[str, ...], float] = {}
        for names, weight in ensemble.terms.items():
            if weight and budget.is_within_budget(set(names).union(budget.required, *kept_terms)):
                kept_terms[names] = abs(weight)
        pruned = Ensemble.from_terms(kept_terms or {(name,): 1.0 for name in budget.required}, "")
        if not (problem.probe or problem.control.poll_stop_reason()):
            # Search again, because these weights were optimized together with the dropped terms.
            with problem.control.handle_interrupt():
                values = {name: problem.values(name) for name in sorted({*pruned.weights, *budget.required})}
                (pruned,) = search_batch([problem.with_candidates(values)])
        reason = f"{ensemble.stop_reason}, and the lowest-weight members were dropped to meet the budget"
        return replace(pruned, stop_reason=reason)

    return list(map(enforce_budget, search_batch(problems), problems))


def add_required_members(ensemble: Ensemble, problem: Problem) -> Ensemble:
    """Add the candidates of `budget.required`, and enough others that every row has a member that predicts it."""
    added = [name for name in problem.budget.required if not ensemble.weights.get(name)]
    if problem.pool.coverage:
        masks = {name: problem.get_coverage(name) for name in problem.pool.names}
        is_missing = {name: np.zeros(len(problem.w), bool) if mask is None else ~mask for name, mask in masks.items()}
        while (is_uncovered := np.all([is_missing[name] for name in (*ensemble.weights, *added)], axis=0)).any():
            added.append(min(is_missing, key=lambda name: np.count_nonzero(is_missing[name] & is_uncovered)))
    if not added:
        return ensemble
    if not problem.budget.is_within_budget({*ensemble.weights, *added}):
        raise RecipeError(
            f"The members selected within the budget do not predict every row; {added[-1]!r} is needed too. Increase "
            "budget.members (--max-members) or budget.cost, or add a complete candidate with --require."
        )
    weight = min(REQUIRED_MEMBER_WEIGHT, 1 / (1 + len(added)))
    return Ensemble(((ensemble, 1 - weight * len(added)), *((name, weight) for name in added)), ensemble.stop_reason)
