import numpy as np
import pytest

import ensembler
from ensembler.evaluation.confidence_interval import compute_gain_interval


@pytest.mark.parametrize("group_size", [1, 25])
def test_gain_interval_covers_true_gain(group_size):
    rng, groups, covered = np.random.default_rng(0), np.arange(300) // group_size, []
    for _ in range(200):
        gains = np.bincount(groups, 0.1 + rng.normal(size=300)[groups] + rng.normal(size=300)) / group_size
        low, high = compute_gain_interval(
            lambda counts, gains=gains: gains @ counts / counts.sum(), len(gains), 100, rng
        )
        covered.append(low < 0.1 < high)
    assert 0.9 <= np.mean(covered) < 0.99


@pytest.mark.parametrize("group_size", [1, 20])
def test_gain_interval_with_resampling_blocks_keeps_width(group_size):
    y, *errors = np.random.default_rng(0).normal(size=(3, 60_000 // group_size)).repeat(group_size, axis=1)
    pool = [y + errors[0], y + 1.2 * errors[1]]
    result = ensembler.blend(pool, y, metric="mse", groups=np.arange(len(y)) // group_size)
    gains = (errors[0] ** 2 - (result.predict(pool) - y) ** 2)[::group_size]
    width = 2 * 1.96 * gains.std() / len(gains) ** 0.5 * (1 + 5 / 4) ** 0.5
    assert np.ptp(result.record.held_out.gain_interval) == pytest.approx(width, rel=0.12)


def test_gain_interval_single_block_is_none():
    assert compute_gain_interval(np.sum, 1, 100, np.random.default_rng(0)) is None
