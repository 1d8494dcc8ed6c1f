import pytest

from ensembler.runtime.progress import TimeEstimate


@pytest.mark.parametrize("slowdown", [1 / 3, 1, 3])
def test_time_estimate_is_within_factor_of_two_after_a_tenth_despite_wrong_prior(slowdown):
    estimate = TimeEstimate(total_seconds=100, expected_seconds=11, actual_seconds=11 * slowdown)
    assert 0.5 < estimate.seconds_left / (89 * slowdown) < 2
