from itertools import permutations

import numpy as np
import pytest

from ensembler.io.validation.assignment import solve_assignment


@pytest.mark.parametrize("seed", range(10))
def test_solve_assignment_matches_exhaustive_search(seed):
    scores = np.random.default_rng(seed).normal(size=(5, 5))
    expected = max(permutations(range(5)), key=lambda columns: scores[range(5), columns].sum())
    assert tuple(solve_assignment(scores)) == expected
