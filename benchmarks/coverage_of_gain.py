"""The coverage of the gain's 95% confidence interval, and the rate of "gain" verdicts, on simulated pools.

The true gain is that of the final ensemble over the best single candidate, both post-processed, on many test rows.
In a noise scenario the labels are shuffled, so no candidate carries any information.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ensembler
import pools
from quality_losses import compute_loss
from tables import print_header, print_row

ROW_COUNT, TEST_ROW_COUNT, CANDIDATE_COUNT = 1000, 50_000, 12


class Scenario(NamedTuple):
    make_pool: Callable[..., tuple[np.ndarray, np.ndarray]]
    metric: str
    is_noise: bool = False


SCENARIOS = {
    "accuracy": Scenario(pools.make_paper_pool, "accuracy"),
    "log_loss": Scenario(pools.make_binary_pool, "log_loss"),
    "rmse": Scenario(pools.make_regression_pool, "rmse"),
    "stacking_rmse": Scenario(pools.make_shrunken_pool, "rmse"),
    "noise_auc": Scenario(pools.make_binary_pool, "roc_auc", is_noise=True),
    "noise_log_loss": Scenario(pools.make_binary_pool, "log_loss", is_noise=True),
    "noise_rmse": Scenario(pools.make_regression_pool, "rmse", is_noise=True),
}


def run_trial(scenario: Scenario, seed: int) -> tuple[float, bool, bool, bool]:
    """Returns the true gain, whether the interval covers it, whether the verdict is "gain", and `beats_constant`."""
    pool, y = scenario.make_pool(CANDIDATE_COUNT, ROW_COUNT + TEST_ROW_COUNT, seed=seed)
    if scenario.is_noise:
        y = np.random.default_rng([seed, 1]).permutation(y)
    post_processing = {"calibrate": scenario.metric == "log_loss", "thresholds": scenario.metric == "accuracy"}
    result, best_single = (
        ensembler.blend(pool[:, :ROW_COUNT], y[:ROW_COUNT], metric=scenario.metric, seed=seed, **options)
        for options in ({}, {"holdout": 0, "max_members": 1, "search": "greedy_blend", **post_processing})
    )
    ensemble_loss, single_loss = (
        compute_loss(scenario.metric, y[ROW_COUNT:], fitted.predict(pool[:, ROW_COUNT:]))
        for fitted in (result, best_single)
    )
    gain, (low, high) = single_loss - ensemble_loss, result.held_out.gain_interval
    return gain, low <= gain <= high, result.held_out.verdict == "gain", bool(result.held_out.beats_constant)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    arguments = parser.parse_args()
    print_header(f"{arguments.trials} trials", "Mean true gain", "Coverage", 'Verdict "gain"', "Beats a constant")
    for name in arguments.scenarios:
        mean_gain, *rates = np.mean([run_trial(SCENARIOS[name], seed) for seed in range(arguments.trials)], axis=0)
        print_row(name, f"{mean_gain:.4f}", *(f"{rate:.0%}" for rate in rates))
