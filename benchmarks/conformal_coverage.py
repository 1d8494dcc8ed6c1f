"""Coverage of 90% conformal intervals and sets on unseen rows. Usage: conformal_coverage.py POOL.npz ...

Each file holds `pool` and `y`. Every row is predicted once, by a default run on the other two thirds of the rows.
"""

import sys
from pathlib import Path

import numpy as np

import ensembler

FOLD_COUNT, COVERAGE = 3, 0.9


def measure_coverage(pool: np.ndarray, y: np.ndarray, metric: str) -> tuple[float, float]:
    """Return the fraction of covered rows, and the mean interval width or set size."""
    folds = np.random.default_rng(0).permutation(len(y)) % FOLD_COUNT
    is_covered, sizes = np.empty(len(y), bool), np.empty(len(y))
    for fold in range(FOLD_COUNT):
        rows = folds == fold
        result = ensembler.blend(pool[:, ~rows], y[~rows], metric=metric)
        if result.classes:
            is_in_set = result.predict_sets(pool[:, rows], COVERAGE)
            is_covered[rows], sizes[rows] = is_in_set[np.arange(rows.sum()), y[rows]], is_in_set.sum(axis=1)
        else:
            lower, upper = result.predict_intervals(pool[:, rows], COVERAGE)
            is_covered[rows], sizes[rows] = (lower <= y[rows]) & (y[rows] <= upper), upper - lower
    return is_covered.mean(), sizes.mean()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with np.load(path) as archive:
            pool, y = archive["pool"], archive["y"]
        for metric in ("rmse",) if y.dtype.kind == "f" else ("log_loss", "accuracy"):
            coverage, size = measure_coverage(pool, y, metric)
            print(f"{path.stem:14} {metric:9} {len(y):7,} rows  coverage {coverage:.1%}  size {size:.3g}", flush=True)
