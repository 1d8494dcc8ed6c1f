"""A greedy strategy variant that uses only the public API."""

import numpy as np
import pytest

import ensembler
from ensembler.extend import BlendState, BlendStep, SearchStep, run_greedy_selection
from ensembler.testing import check_component
from samples import compute_expected_blend, make_predictions


class UniformAverageStep(SearchStep[BlendState]):
    def __init__(self, problem):
        self.problem = problem

    def create_initial_state(self):
        return BlendStep(self.problem, np.ones(1)).create_initial_state()

    def find_next_state(self, state, score_threshold):
        problem, names = self.problem, np.array(self.problem.pool.names)
        allowed_names = names[problem.budget.get_allowed_mask(problem.pool.names, state.members)].tolist()
        blend_step, weight = BlendStep(problem, np.ones(1)), 1 / (len(state.members) + 1)
        trials = [
            blend_step.add_candidates(state, {name: weight}) for name in allowed_names if name not in state.members
        ]
        improved = [trial for trial in trials if problem.sign * trial.score > problem.sign * score_threshold]
        return max(improved, key=lambda trial: problem.sign * trial.score, default=None)


class GreedySoup(ensembler.Strategy):
    """Greedy selection of a uniform average, without replacement."""

    name = "greedy_soup"

    def search(self, problem):
        state, steps, stop_reason = run_greedy_selection(problem, UniformAverageStep(problem), min_gain=0)
        return ensembler.Ensemble(tuple(state.members.items()), stop_reason, steps)


def test_greedy_variant_satisfies_contract():
    check_component(GreedySoup)


def test_greedy_variant_selects_uniform_average():
    pool, y = make_predictions("regression")
    result = ensembler.blend(pool, y, metric="rmse", search=GreedySoup(), max_members=3, holdout=0)
    assert list(result.weights.values()) == pytest.approx([1 / 3] * 3)
    assert [step.gain > 0 for step in result.steps[1:]] == [True, True]
    assert result.search_score == pytest.approx(
        np.sqrt(((compute_expected_blend(result.weights, pool) - y) ** 2).mean())
    )
