"""Bare searches on large pools against their peers. Usage: speed.py DIR [SECTION ...] [--whole] [--only METRIC ...]

DIR caches the generated pools. Each figure comes from a new process, so that it is a first call with compilation
included and imports excluded.
"""

import argparse
import resource
from pathlib import Path

import numpy as np

import peers
import pools
from pool_files import infer_task
from processes import get_peak_rss, preload_function, run_in_new_process, time_call

POOL_FACTORIES = {
    "paper": pools.make_paper_pool,
    "binary": pools.make_binary_pool,
    "regression": pools.make_regression_pool,
}
PEER_SEARCHES = {"autogluon": peers.make_autogluon_search, "tabarena": peers.make_tabarena_search}
SEARCHES = [
    # The pool, the metric, the peer, and n if a slow peer is timed on one candidate in n and scaled.
    ("paper", "accuracy", "autogluon", 1),
    ("paper", "log_loss", "tabarena", 1),
    ("binary", "roc_auc", "tabarena", 1),
    ("regression", "rmse", "tabarena", 1),
    *(("paper", name, "autogluon", 34) for name in ("balanced_accuracy", "f1_macro", "f1_micro", "mcc")),
    *(("paper", name, "autogluon", 68) for name in ("quadratic_kappa", "roc_auc")),
    *(("binary", name, "autogluon", 20) for name in ("accuracy", "f1", "average_precision")),
    *(("regression", name, "autogluon", 1) for name in ("mse", "mae", "r2", "smape")),
    *(("regression", name, "autogluon", 5) for name in ("pearson", "pinball")),
    ("regression", "spearman", "autogluon", 50),
]


def load_pool(directory, kind, stride=1):
    if not (labels := directory / f"{kind}_y.npy").exists():
        pool, y = POOL_FACTORIES[kind]()
        np.save(directory / f"{kind}.npy", pool)
        np.save(labels, y)
    path = directory / f"{kind}.npy"
    return np.load(path) if stride == 1 else np.load(path, "r")[::stride].copy(), np.load(labels)


def time_ensembler(directory, kind, metric, search):
    pool, y = load_pool(directory, kind)
    seconds, result = time_call(preload_function("blend"), pool, y, metric=metric, search=search, holdout=0)
    return seconds, result.search_score


def time_peer(directory, kind, metric, peer, stride):
    from ensembler import blend

    pool, y = load_pool(directory, kind, stride)
    seconds, weights = time_call(PEER_SEARCHES[peer](metric, infer_task(pool, y)), pool, y)
    y_pred = sum(weight * pool[index].astype(float) for index, weight in enumerate(weights) if weight)
    return seconds * stride, blend([y_pred], y, metric=metric, search="greedy_blend", holdout=0).search_score


def benchmark_searches(arguments):
    print("| Pool | Metric | Peer | Peer's s | `greedy_blend` | `auto` | Peer's score | `greedy_blend` | `auto` |")
    print("|---" * 9 + "|")
    for kind, metric, peer, stride in SEARCHES:
        if arguments.only and metric not in arguments.only:
            continue
        job, stride = (arguments.directory, kind, metric), 1 if arguments.whole else stride
        seconds, score = run_in_new_process(time_peer, *job, peer, stride)
        timings = [run_in_new_process(time_ensembler, *job, search) for search in ("greedy_blend", "auto")]
        times = " | ".join(f"{value[0]:.2f} s, {seconds / value[0]:.1f}x" for value in timings)
        scores = " | ".join(f"{value:.5f}" for value in (score, *(value[1] for value in timings)))
        stride_note = f", on 1/{stride}" if stride > 1 else ""
        print(f"| {kind} | {metric} | {peer}{stride_note} | {seconds:.1f} | {times} | {scores} |", flush=True)


def time_blend_step(pool, y):
    """The first step after the best single candidate: the blend, our median seconds, and our winner."""
    from ensembler import Problem
    from ensembler.data.pool import Labels, Pool
    from ensembler.search.blend_step import BlendStep
    from ensembler_plugins.metrics.classification import Accuracy

    labels = Labels("multiclass", y.astype(np.int32), tuple("abcde"))
    problem = Problem(Pool(tuple(map(str, range(len(pool)))), list(pool)), labels, Accuracy(), np.ones(len(y)))
    blend_step = BlendStep(problem, np.arange(1, 101) / 100)
    start = blend_step.create_initial_state()
    runs = [time_call(blend_step.find_next_state, start, start.score) for _ in range(10)]
    return (
        start.y_pred.astype(np.float32),
        np.median([run[0] for run in runs]),
        (int(runs[0][1].name), runs[0][1].weight),
    )


def find_best_trial(counts):
    weight, candidate = np.argwhere(counts.max() == counts.T)[0]
    return int(candidate), int(weight) / 100


def benchmark_step(arguments):
    pool, y = load_pool(arguments.directory, "paper")
    blend, seconds, our_winner = time_blend_step(pool, y)
    scan_seconds = min(time_call(pool.max)[0] for _ in range(5))
    peer_seconds, counts = time_call(peers.run_paper_step, pool, y, blend)
    print(
        f"One accuracy step: {seconds:.3f} s, {peer_seconds / seconds:.0f}x the paper's loop ({peer_seconds:.0f} s), ",
        end="",
    )
    print(
        f"{seconds / scan_seconds:.1f}x one pass ({scan_seconds:.3f} s); "
        f"winners {our_winner} and {find_best_trial(counts)}"
    )


def benchmark_reading(arguments):
    from reading import measure_reading

    for name, value in run_in_new_process(measure_reading, arguments.directory).items():
        print(f"{name:24} {value:.4g}")


def time_with_memory_limit(files, labels):
    """The default command on files. The limit is on the process's heap, so the system may still cache files."""
    from ensembler import blend

    resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
    return time_call(blend, files, labels, metric="accuracy")[0], get_peak_rss()


def benchmark_scale(arguments):
    from tempfile import TemporaryDirectory
    from unittest.mock import patch

    first = None
    for candidates, rows in ((1700, 21_418), (17_000, 21_418), (1700, 214_180)):
        with TemporaryDirectory(dir=arguments.directory) as name, patch.dict("os.environ", XDG_CACHE_HOME=name):
            (files := Path(name, "oof")).mkdir()
            stream, y = pools.generate_paper_candidates(candidates, rows)
            for index, y_pred in enumerate(stream):
                np.save(files / f"{index}.npy", y_pred)
            np.save(Path(name, "y.npy"), y)
            seconds, peak = run_in_new_process(time_with_memory_limit, files, Path(name, "y.npy"))
        first = first or seconds
        print(
            f"{candidates:,} x {rows:,}: {seconds:.1f} s, {seconds / first:.1f}x, peak {peak / 1e9:.2f} GB", flush=True
        )


if __name__ == "__main__":
    sections = {
        "step": benchmark_step,
        "searches": benchmark_searches,
        "reading": benchmark_reading,
        "scale": benchmark_scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--whole", action="store_true", help="give the slow peers every candidate")
    parser.add_argument("--only", nargs="+", metavar="METRIC")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for section in arguments.sections:
        sections[section](arguments)
