"""The default strategy. `benchmarks/quality.py` evaluates its heuristics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ensembler import Ensemble, Plan
from ensembler.extend import StackingOptions
from ensembler_plugins.strategies.default_concat import describe_default_concat, search_default_concat
from ensembler_plugins.strategies.greedy_blend import DEFAULT_MIN_GAIN, BatchStrategy, GreedyBlend
from ensembler_plugins.strategies.greedy_concat import make_loss_problem
from ensembler_plugins.strategies.meta import Bagged

if TYPE_CHECKING:
    from ensembler import Problem

DEFAULT_BAG_COUNT = 10
MAX_BAGGED_ROWS = {"smooth": 10_000, "nonsmooth": 100_000}
"""With more rows, a single greedy search overfits too little to justify the time of bagging."""
DEFAULT_SHORTLIST_SIZE = 96
LARGE_POOL_THRESHOLD = 5_000_000
"""With more values in the pool, greedy steps are slow, so bagging uses a shortlist."""
NONSMOOTH_RELATIVE_GAIN, SMOOTH_RELATIVE_GAIN = 1e-3, 1e-4
"""The minimum gain of a greedy step, as a fraction of the best candidate's error."""


def can_calibrate(problem: "Problem") -> bool:
    return problem.metric.compiled and problem.metric.reads == "probabilities" and problem.is_classification


class Auto(BatchStrategy):
    """The default: a bagged blend, with stacking, calibration and thresholds wherever they gain."""

    name = "auto"
    selects_by_ridge = True

    bags: int | None = Field(None, ge=1, le=1000)
    """The number of bootstrap samples; 1 disables bagging. By default 10, or 1 for a slow greedy search."""
    shortlist: int | None = Field(None, ge=2)
    """The approximate number of candidates that are bagged, in a pool of more. By default 96."""
    stack: bool = True
    """Whether to try stacking. If false, the ensemble is a weighted mean."""

    def make_plan(self, problem: "Problem") -> Plan:
        thresholds = problem.metric.compiled and problem.metric.reads == "decisions"
        return Plan(
            self,
            can_calibrate(problem),
            thresholds,
            fall_back=True,
            reason=self._describe_plan(replace(problem, has_threshold_tuning=thresholds)),
            stacking=StackingOptions() if self.stack and not problem.probe else None,
            selection_metric=make_loss_problem(problem).metric if problem.probe else None,
        )

    def _describe_plan(self, problem: "Problem") -> str:
        from ensembler.extend import can_fit_convex_blend

        if problem.probe:
            return describe_default_concat(problem)
        if can_fit_convex_blend(problem):
            method, bag_count = "a weighted mean fitted by convex optimization", self.bags or DEFAULT_BAG_COUNT
        else:
            method, bag_count = "greedy forward selection", self._choose_greedy_bag_count(problem)
        return method + (f", with its weights averaged over {bag_count} bootstrap samples" if bag_count > 1 else "")

    def search_batch(self, problems: Sequence["Problem"]) -> list[Ensemble]:
        from ensembler.extend import can_fit_convex_blend, fit_convex_blends

        if problems[0].probe:
            return list(map(search_default_concat, problems))
        if can_fit_convex_blend(problems[0]):
            return fit_convex_blends(problems, self.bags or DEFAULT_BAG_COUNT, self.shortlist or DEFAULT_SHORTLIST_SIZE)
        # Each search has its own minimum gain and shortlist, so only its bags advance in lockstep.
        return list(map(self._search_greedily, problems))

    def _search_greedily(self, problem: "Problem") -> Ensemble:
        greedy, control = GreedyBlend(screen=True, min_gain=_choose_min_gain(problem)), problem.control
        if (bag_count := self._choose_greedy_bag_count(problem)) == 1:
            return greedy.search(problem)
        bagged, is_large = Bagged(bags=bag_count, inner=greedy), problem.pool.value_count > LARGE_POOL_THRESHOLD
        shortlist_size = self.shortlist or (DEFAULT_SHORTLIST_SIZE if is_large else len(problem.pool))
        if shortlist_size >= len(problem.pool):
            return bagged.search(problem)
        ensemble = greedy.search(problem)
        with control.handle_interrupt():
            if not control.poll_stop_reason():
                ensemble = bagged.search(_select_shortlist(problem, ensemble, shortlist_size))
        return replace(ensemble, stop_reason=control.stop_reason or ensemble.stop_reason)

    def _choose_greedy_bag_count(self, problem: "Problem") -> int:
        is_small = len(problem.labels) <= MAX_BAGGED_ROWS["smooth" if problem.metric.smooth else "nonsmooth"]
        return self.bags or (DEFAULT_BAG_COUNT if is_small and problem.metric.compiled else 1)


def _choose_min_gain(problem: "Problem") -> float:
    """Scale `min_gain` by the remaining error, so that the search continues on a nearly perfect pool."""
    metric = problem.metric
    if not metric.compiled:
        return DEFAULT_MIN_GAIN
    best_score = problem.sign * np.nanmax(problem.sign * problem.candidate_estimates.scores)
    remaining_error = 1.0 if metric.has_units else abs(1 - best_score if metric.higher_is_better else best_score)
    relative_gain = SMOOTH_RELATIVE_GAIN if metric.smooth else NONSMOOTH_RELATIVE_GAIN
    return min(DEFAULT_MIN_GAIN, float(f"{remaining_error * relative_gain:.2g}"))


def _select_shortlist(problem: "Problem", ensemble: Ensemble, size: int) -> "Problem":
    """Keep the members of `ensemble`, the top-scoring candidates, and candidates at evenly spaced ranks."""
    names = problem.pool.names
    order = np.argsort(-problem.sign * problem.candidate_estimates.scores, kind="stable")
    order = order[problem.budget.get_allowed_mask(names, ())[order]]
    ranks = np.r_[: size // 3, np.linspace(0, len(order) - 1, size - size // 3).astype(int)]
    shortlist = {names[index] for index in order[ranks[ranks < len(order)]]} | set(ensemble.weights)
    return problem.with_candidates({name: problem.values(name) for name in names if name in shortlist})
