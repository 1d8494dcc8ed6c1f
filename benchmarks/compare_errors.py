"""How often `compare` claims a gain after one model is added. Usage: compare_errors.py [TRIALS]

A useless model is a member with extra noise, or with shuffled rows. A useful one has an error of its own.
Odd trials give the second run another seed, and so other folds. The metric rotates from trial to trial.
"""

import sys
from collections import defaultdict

import numpy as np

import ensembler

ROW_COUNT, CANDIDATE_COUNT = 1000, 5
METRICS = ("rmse", "log_loss", "roc_auc")


def simulate_trial(metric: str, seed: int) -> dict[str, ensembler.Comparison]:
    rng = np.random.default_rng(seed)
    signal, common_error, noise, own_error, *errors = rng.normal(size=(4 + CANDIDATE_COUNT, ROW_COUNT))
    y = 1.5 * signal + rng.logistic(size=ROW_COUNT)
    pool = [signal + 0.7 * common_error + 0.4 * error for error in errors]
    additions = {
        "useless: noisy copy": pool[0] + 0.4 * noise,
        "useless: shuffled": rng.permutation(pool[0]),
        "useful": signal + 0.8 * own_error,
    }

    def run_blend(scores: list[np.ndarray], run_seed: int) -> ensembler.Result:
        values = 0.9 * np.array(scores)  # This scale makes the predictions nearly calibrated.
        job = (values, y) if metric == "rmse" else (1 / (1 + np.exp(-values)), y > 0)
        return ensembler.blend(*job, metric=metric, seed=run_seed, confirm_alignment=True)

    before = run_blend(pool, 0)
    return {kind: ensembler.compare(before, run_blend([*pool, added], seed % 2)) for kind, added in additions.items()}


if __name__ == "__main__":
    comparisons = defaultdict(list)
    for trial in range(int(sys.argv[1]) if sys.argv[1:] else 150):
        for kind, comparison in simulate_trial(METRICS[trial % len(METRICS)], trial).items():
            comparisons[kind, comparison.metric].append(comparison)
    for (kind, metric), trials in sorted(comparisons.items()):
        claim_count = sum(comparison.verdict == "gain" for comparison in trials)
        mean_gain = np.mean([comparison.gain / abs(comparison.before) for comparison in trials])
        print(f"{kind:20} {metric:9} a gain in {claim_count:3} of {len(trials)} trials; mean gain {mean_gain:+.2%}")
