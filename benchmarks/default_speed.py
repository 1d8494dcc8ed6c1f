"""The default's speed, held-out check included, against its peers and earlier versions, as Markdown tables.

DATA_DIRECTORY holds the pools that train_pools.py and public_pools.py write. Generated pools are cached there too.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import pools
from pool_files import EVALUATION_DIRECTORY, TUNING_DIRECTORY, save_arrays
from processes import get_checkout_environment
from tables import print_header, print_row
from timed_runs import REPEAT_COUNT

USUAL_SETTINGS = {
    f"{TUNING_DIRECTORY}/pawpularity": "rmse",
    f"{TUNING_DIRECTORY}/accidents": "rmse",
    f"{TUNING_DIRECTORY}/flights": "rmse",
    f"{EVALUATION_DIRECTORY}/home_depot": "rmse",
    f"{TUNING_DIRECTORY}/diabetes": "roc_auc",
    f"{EVALUATION_DIRECTORY}/crashes": "roc_auc",
    f"{EVALUATION_DIRECTORY}/insurance": "roc_auc",
    f"{TUNING_DIRECTORY}/fertility": "log_loss",
    f"{TUNING_DIRECTORY}/plasticc": "log_loss",
    f"{EVALUATION_DIRECTORY}/storms": "log_loss",
    f"{TUNING_DIRECTORY}/diamonds": "accuracy",
    f"{EVALUATION_DIRECTORY}/marital": "accuracy",
}
CONFIRMED_POOLS = ("accidents",)
"""These need `confirm_alignment`: a model that is constant on half of the rows looks like an unfilled fold."""


def time_run(
    run: str, pool_path: Path, python: str = sys.executable, checkout: Path | None = None, **options: Any
) -> dict[str, Any]:
    command = [python, Path(__file__).with_name("timed_runs.py"), run, pool_path, json.dumps(options)]
    output = subprocess.check_output(command, env=get_checkout_environment(checkout) if checkout else None)
    return json.loads(output.splitlines()[-1])


def ensure_generated_pool(data_directory: Path, make_pool: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Path:
    path = data_directory / "generated" / f"{make_pool.__name__.removeprefix('make_')}.npz"
    if not path.exists():
        pool, y = make_pool()
        save_arrays(path, pool=pool, y=y)
    return path


def benchmark_usual_sizes(arguments: argparse.Namespace) -> None:
    """Six peer searches stand for the final search and five outer folds. The stacker is fitted once, on all rows."""
    print_header("Pool", "Shape", "Metric", "Default", "Six searches", "And a stacker")
    ratios = []
    for name, metric in USUAL_SETTINGS.items():
        path = arguments.data_directory / f"{name}.npz"
        if arguments.pools and path.stem not in arguments.pools:
            continue
        stacker_seconds = time_run("peer_stacker", path, arguments.peer_python)["seconds"]
        search_seconds = time_run("peer_searches", path, arguments.peer_python, metric=metric)["seconds"]
        peer_seconds = search_seconds + np.array([0, stacker_seconds])
        options = {"metric": metric, "confirm_alignment": path.stem in CONFIRMED_POOLS}
        seconds = median(time_run("ensembler", path, **options)["seconds"] for _ in range(REPEAT_COUNT))
        ratios.append(peer_seconds / seconds)
        shape = " x ".join(f"{size:,}" for size in np.load(path)["pool"].shape)
        cells = (f"{value:.2f} s, {value / seconds:.2f}x" for value in peer_seconds)
        print_row(path.stem, shape, metric, f"{seconds:.2f} s", *cells)
    for title, aggregate in (("geometric mean", geometric_mean), ("minimum", min)):
        print_row(f"**{title}**", "", "", "", *(f"{aggregate(column):.2f}x" for column in np.transpose(ratios)))


def benchmark_long_search(arguments: argparse.Namespace) -> None:
    """TabArena runs as many rounds as `greedy_blend` takes steps. Neither side runs a held-out check."""
    path = ensure_generated_pool(arguments.data_directory, pools.make_near_equal_pool)
    runs = {
        f"`{search}`": time_run("ensembler", path, metric="rmse", search=search, holdout=0)
        for search in ("greedy_blend", "auto")
    }
    step_count = runs["`greedy_blend`"]["step_count"]
    peer = runs["TabArena"] = time_run("peer_rmse", path, arguments.peer_python, round_count=step_count)
    print_header(f"200 x 500,000, {step_count} steps", "Time", "Against TabArena", "In-sample RMSE")
    for name, run in runs.items():
        print_row(name, f"{run['seconds']:.2f} s", f"{peer['seconds'] / run['seconds']:.1f}x", f"{run['score']:.5f}")


def benchmark_paper_size(arguments: argparse.Namespace) -> None:
    path = ensure_generated_pool(arguments.data_directory, pools.make_paper_pool)
    print_header("1,700 x 21,418 x 5", "Time", "This version's time / that", "Peak memory / pool", "In-sample accuracy")
    runs = []
    for checkout in (None, *arguments.previous):
        runs.append(run := time_run("ensembler", path, checkout=checkout, metric="accuracy"))
        print_row(
            checkout.name if checkout else "this version",
            f"{run['seconds']:.1f} s",
            f"{runs[0]['seconds'] / run['seconds']:.2f}",
            f"{run['memory_ratio']:.2f}",
            f"{run['score']:.5f}",
        )


if __name__ == "__main__":
    sections = {"usual": benchmark_usual_sizes, "long": benchmark_long_search, "paper": benchmark_paper_size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--pools", nargs="+", metavar="NAME", help="only these pools in the section `usual`")
    parser.add_argument("--previous", nargs="+", type=Path, default=[], metavar="CHECKOUT", help="earlier versions")
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has the peers")
    parsed_arguments = parser.parse_args()
    for section in parsed_arguments.sections:
        sections[section](parsed_arguments)
