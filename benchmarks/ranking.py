"""A search by NDCG against hill climbers on a vectorized NumPy NDCG.

Usage: python benchmarks/ranking.py [--candidates 50] [--queries 5000] [--query-size 20] [--k 10] [--grid 20 100]

Both sides start from arrays in memory, and are scored on the searched queries and on as many unseen ones. Each step
of a hill climber tries every candidate at every weight of its grid, until no trial gains more than `MIN_GAIN`.
Caruana's variant tries one weight for each candidate in each of 25 rounds. The peers run in full.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import ensembler
from ensembler.extend import Array

MIN_GAIN = 1e-4
CARUANA_ROUND_COUNT = 25
FAMILY_COUNT = 5
GRADE_THRESHOLDS = (0.0, 0.8, 1.5, 2.2)

Scorer = Callable[[Array], float]


def make_ranking_pool(candidate_count: int, query_count: int, query_size: int) -> tuple[Array, Array]:
    """Return scores `(candidates, queries, rows)` from families with correlated errors, and grades from 0 to 4."""
    rng, shape = np.random.default_rng(0), (query_count, query_size)
    utility, family_errors = rng.normal(size=shape), rng.normal(size=(FAMILY_COUNT, *shape))
    grades = np.searchsorted(GRADE_THRESHOLDS, utility + 0.5 * rng.normal(size=shape)).astype(float)
    pool = [
        utility
        + rng.uniform(0.6, 1.0) * family_errors[index % FAMILY_COUNT]
        + rng.uniform(0.3, 0.8) * rng.normal(size=shape)
        + rng.uniform(0, 1) * rng.normal(size=(query_count, 1))
        for index in range(candidate_count)
    ]
    return np.array(pool), grades


def make_numpy_ndcg(grades: Array, k: int) -> Scorer:
    """One `argsort` of the matrix of queries for each call. The ideal gains are precomputed, and ties are ignored."""
    discounts = 1 / np.log2(np.arange(min(k, grades.shape[1])) + 2)
    ideal_gains = -np.sort(-grades, axis=1)[:, :k] @ discounts
    gains = grades / np.where(ideal_gains > 0, ideal_gains, 1)[:, None]
    return lambda scores: (np.take_along_axis(gains, np.argsort(-scores, axis=1)[:, :k], axis=1) @ discounts).mean()


def add_best_trial(pool: Array, score: Scorer, weights: Array, grid: Array) -> tuple[float, Array]:
    blend = np.tensordot(weights, pool, 1)
    scores = np.array([[score((1 - weight) * blend + weight * candidate) for weight in grid] for candidate in pool])
    index, column = np.unravel_index(scores.argmax(), scores.shape)
    return scores.max(), (1 - grid[column]) * weights + grid[column] * np.eye(len(pool))[index]


def run_hill_climber(pool: Array, score: Scorer, grid_size: int) -> Array:
    best_score, weights = add_best_trial(pool, score, np.zeros(len(pool)), np.ones(1))
    grid = np.arange(1, grid_size + 1) / grid_size
    while (trial := add_best_trial(pool, score, weights, grid))[0] > best_score + MIN_GAIN:
        best_score, weights = trial
    return weights


def run_caruana(pool: Array, score: Scorer) -> Array:
    rounds = [(-np.inf, np.zeros(len(pool)))]
    for member_count in range(1, CARUANA_ROUND_COUNT + 1):
        rounds.append(add_best_trial(pool, score, rounds[-1][1], np.array([1 / member_count])))
    return max(rounds, key=lambda trial: trial[0])[1]


def run_ensembler(pool: Array, grades: Array, k: int, **options: object) -> Array:
    candidates = {f"m{index:03}": scores.ravel() for index, scores in enumerate(pool)}
    queries = np.repeat(np.arange(len(grades)), grades.shape[1])
    result = ensembler.blend(candidates, grades.ravel(), metric={"use": "ndcg", "k": k}, groups=queries, **options)
    return np.array([result.weights.get(name, 0.0) for name in candidates])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--candidates", 50), ("--queries", 5000), ("--query-size", 20), ("--k", 10)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--grid", type=int, nargs="*", default=[20, 100], help="the hill climbers' counts of weights")
    arguments = parser.parse_args()
    all_scores, all_grades = make_ranking_pool(arguments.candidates, 2 * arguments.queries, arguments.query_size)
    pool, unseen_pool = map(np.ascontiguousarray, np.split(all_scores, 2, axis=1))
    grades, unseen_grades = np.split(all_grades, 2)
    score, score_unseen = make_numpy_ndcg(grades, arguments.k), make_numpy_ndcg(unseen_grades, arguments.k)
    run_ensembler(pool[:3, :50], grades[:50], arguments.k)  # Excludes the imports from the timings.
    searches = {
        "best single candidate": lambda: add_best_trial(pool, score, np.zeros(len(pool)), np.ones(1))[1],
        "ensembler, one search": partial(run_ensembler, pool, grades, arguments.k, holdout=0),
        "ensembler, with five outer folds": partial(run_ensembler, pool, grades, arguments.k),
        "Caruana, 25 rounds": partial(run_caruana, pool, score),
        **{f"hill climber, {size} weights": partial(run_hill_climber, pool, score, size) for size in arguments.grid},
    }
    print("| Search | Seconds | CPU seconds | Searched NDCG | Unseen NDCG | Members |\n|---|---|---|---|---|---|")
    for name, search in searches.items():
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        weights = search()
        print(
            f"| {name} | {time.perf_counter() - start_time:.2f} | {time.process_time() - start_cpu_time:.2f} "
            f"| {score(np.tensordot(weights, pool, 1)):.5f} "
            f"| {score_unseen(np.tensordot(weights, unseen_pool, 1)):.5f} | {np.count_nonzero(weights)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
