"""Times one run from arrays in memory, and prints JSON. Usage: timed_runs.py RUN POOL_FILE OPTIONS_JSON

`default_speed.py` starts this in each side's own environment. Ensembler's time is that of a first call, with
compilation and without imports. A peer is warmed up first.
"""

import json
import sys
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import peers
from pool_files import infer_task
from processes import get_peak_rss, preload_function, time_call

FOLD_COUNT, REPEAT_COUNT = 5, 3
WARM_UP_ROW_COUNT = 1000


def time_ensembler(pool: np.ndarray, y: np.ndarray, **options: Any) -> dict[str, float]:
    seconds, result = time_call(preload_function("blend"), pool, y, **options)
    return {
        "seconds": seconds,
        "memory_ratio": get_peak_rss() / pool.nbytes,
        "step_count": len(result.steps),
        "score": result.search_score,
    }


def time_cross_validated_fits(fit: Callable[..., Any], pool: np.ndarray, y: np.ndarray) -> list[float]:
    """Seconds for a fit on all rows, then for one on each outer fold's training rows. Row selection is not timed."""
    fit(pool[:2, :WARM_UP_ROW_COUNT].copy(), y[:WARM_UP_ROW_COUNT])
    folds = np.random.default_rng(0).permutation(len(y)) % FOLD_COUNT
    masks = [np.ones(len(y), bool), *(folds != fold for fold in range(FOLD_COUNT))]
    return [time_call(fit, pool.compress(mask, axis=1), y[mask])[0] for mask in masks]


def time_peer_searches(pool: np.ndarray, y: np.ndarray, metric: str) -> dict[str, float]:
    make_search = peers.make_autogluon_search if metric == "accuracy" else peers.make_tabarena_search
    search = make_search(metric, infer_task(pool, y))
    return {"seconds": median(sum(time_cross_validated_fits(search, pool, y)) for _ in range(REPEAT_COUNT))}


def time_peer_stacker(pool: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """With one BLAS thread, which is several times faster here than the default."""
    peers.fit_linear_stacker(pool[:2, :WARM_UP_ROW_COUNT].copy(), y[:WARM_UP_ROW_COUNT])
    with threadpool_limits(1, "blas"):
        return {"seconds": time_call(peers.fit_linear_stacker, pool, y)[0]}


def time_peer_rmse_search(pool: np.ndarray, y: np.ndarray, round_count: int) -> dict[str, float]:
    search = peers.make_tabarena_search("rmse", "regression", round_count)
    search(pool[:2, :WARM_UP_ROW_COUNT].copy(), y[:WARM_UP_ROW_COUNT])
    seconds, weights = time_call(search, pool, y)
    return {"seconds": seconds, "score": float(np.sqrt(np.mean((weights.astype(pool.dtype) @ pool - y) ** 2)))}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run = {
        "ensembler": time_ensembler,
        "peer_searches": time_peer_searches,
        "peer_stacker": time_peer_stacker,
        "peer_rmse": time_peer_rmse_search,
    }
    arrays = np.load(sys.argv[2])
    print(json.dumps(run[sys.argv[1]](arrays["pool"], arrays["y"], **json.loads(sys.argv[3]))))
