"""The default's loss on test rows against its peers, as Markdown tables.

DATA_DIRECTORY holds the pools that train_pools.py and public_pools.py write. A setting is a pool and a metric. Every
method's test predictions are cached in DATA_DIRECTORY/predictions; only the default's are recomputed in each run.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from pool_files import EVALUATION_DIRECTORY, TUNING_DIRECTORY, infer_task, load_splits
from processes import get_checkout_environment
from quality_losses import LOSS_NAMES, TASK_METRICS, compute_loss, compute_row_influences
from quality_methods import METHODS
from tables import print_header, print_row

MAX_GAIN = 0.1
"""A setting's gain is capped at this, so that a few large gains cannot decide a mean. Losses are not capped."""
MAX_REGRESSION = 0.005
SUBSET_DIRECTORIES = {"tuning": TUNING_DIRECTORY, "held-apart": EVALUATION_DIRECTORY}
PEER_TITLES = {
    "mean_of_all": "Mean of all",
    "autogluon": "AutoGluon",
    "hill_climbing": "Hill climbing",
    "tabarena_stacker": "TabArena stacker",
    "linear_stacker": "Linear stacker",
}
METHOD_TITLES = {"default": "Default", "previous": "Previous default", "best_single": "Best single"} | PEER_TITLES


def update_predictions(method: str, pool_paths: list[Path], arguments: argparse.Namespace) -> None:
    """Runs `method` on the pools whose cached predictions are missing or outdated."""
    output_directory = arguments.data_directory / "predictions" / method
    outdated_paths = [
        path
        for path in pool_paths
        if (method == "default" and not arguments.reuse)
        or not (cached := output_directory / path.name).exists()
        or cached.stat().st_mtime < path.stat().st_mtime
    ]
    if not outdated_paths:
        return
    if method == "previous" and not arguments.previous:
        raise SystemExit(f"No cached predictions of the previous default on {outdated_paths[0]}; pass --previous.")
    python = arguments.peer_python if method in PEER_TITLES else sys.executable
    subprocess.run(
        [python, Path(__file__).with_name("quality_methods.py"), method, output_directory, *outdated_paths],
        env=get_checkout_environment(arguments.previous) if method == "previous" else None,
        check=True,
    )


def score_pool(pool_path: Path, methods: list[str], prediction_directory: Path) -> list[dict[str, str | float]]:
    """A record per metric: each method's mean loss over the splits, and the default's gain over the previous one."""
    splits, records = load_splits(pool_path), []
    labels = [split.test_y for split in splits]
    boundaries = np.cumsum([len(y) for y in labels[:-1]], dtype=int)
    for metric in TASK_METRICS[infer_task(splits[0].pool, splits[0].y)]:
        predictions = {
            method: np.split(np.load(prediction_directory / method / pool_path.name)[metric], boundaries)
            for method in methods
        }
        losses = {
            method: np.mean([compute_loss(metric, *pair) for pair in zip(labels, predictions[method], strict=True)])
            for method in methods
        }
        differences = np.concatenate(
            [
                compute_row_influences(metric, y, default) - compute_row_influences(metric, y, previous)
                for y, default, previous in zip(labels, predictions["default"], predictions["previous"], strict=True)
            ]
        )
        gain = 1 - losses["default"] / losses["previous"]
        standard_error = differences.std(ddof=1) / len(differences) ** 0.5 / losses["previous"]
        records.append({"pool": pool_path.stem, "metric": metric, "gain": gain, "error": standard_error} | losses)
    return records


def format_gain(setting: pd.Series) -> str:
    return f"{100 * setting['gain']:+.2f}% ± {100 * setting['error']:.2f}"


def compare_with_peers(settings: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By metric: the default's mean capped gain over each peer, and the mean ranks of the default and the peers."""
    losses = settings.set_index("metric").filter(["default", *PEER_TITLES])
    gains = (1 - losses.rdiv(losses["default"], axis=0)).clip(upper=MAX_GAIN).drop(columns="default")
    return gains.groupby("metric").mean(), losses.rank(axis=1).groupby("metric").mean()


def summarize_settings(settings: pd.DataFrame) -> dict[str, str]:
    worst = settings.loc[settings["gain"].idxmin()]
    is_regression = settings["gain"] < -np.maximum(MAX_REGRESSION, settings["error"])
    gains, ranks = compare_with_peers(settings)
    is_first = (gains > 0).all(axis=1) & (ranks["default"] < ranks.drop(columns="default").min(axis=1))
    default_gain, autogluon_gain = (1 - settings[name] / settings["best_single"] for name in ("default", "autogluon"))

    def format_gains_over_best_single(cap: float) -> str:
        default_mean, autogluon_mean = default_gain.clip(upper=cap).mean(), autogluon_gain.clip(upper=cap).mean()
        return f"{default_mean:.2%} / {autogluon_mean:.2%} = {default_mean / autogluon_mean:.2f}"

    return {
        "Pools, settings": f"{settings['pool'].nunique()}, {len(settings)}",
        "Mean capped gain over the previous default": f"{settings['gain'].clip(upper=MAX_GAIN).mean():+.2%}",
        "Median gain": f"{settings['gain'].median():+.2%}",
        "Worst setting": f"{format_gain(worst)} ({worst['pool']}, {LOSS_NAMES[worst['metric']]})",
        f"Settings worse by over {MAX_REGRESSION:.1%} and a standard error": str(is_regression.sum()),
        "Metrics with a gain over every peer and the best mean rank": f"{is_first.sum()} of {len(is_first)}",
        "Mean gain over the best single: default / AutoGluon": format_gains_over_best_single(np.inf),
        "The same, capped": format_gains_over_best_single(MAX_GAIN),
    }


def print_summary_table(subsets: dict[str, pd.DataFrame]) -> None:
    summary = pd.DataFrame({name: summarize_settings(settings) for name, settings in subsets.items()})
    print_header("On test rows", *(f"{name.capitalize()} pools" for name in subsets))
    for row in summary.itertuples():
        print_row(*row)


def print_peer_table(subsets: dict[str, pd.DataFrame], peer_names: list[str]) -> None:
    print("\nThe default's mean capped gain over each peer, with each method's mean rank in parentheses:")
    print_header("Pools", "Loss", "Default", *(PEER_TITLES[name] for name in peer_names))
    for subset, settings in subsets.items():
        gains, ranks = compare_with_peers(settings)
        for metric in filter(gains.index.__contains__, LOSS_NAMES):
            cells = (f"{gains.at[metric, name]:+.2%} ({ranks.at[metric, name]:.1f})" for name in peer_names)
            print_row(subset, LOSS_NAMES[metric], f"({ranks.at[metric, 'default']:.1f})", *cells)


def print_setting_table(subset: str, settings: pd.DataFrame, methods: list[str]) -> None:
    other_methods = [method for method in methods if method not in ("default", "previous")]
    print(f"\n{subset.capitalize()} pools: the default's loss, and its gain over each method:")
    print_header("Pool", "Loss", *(METHOD_TITLES[method] for method in methods))
    for _, setting in settings.iterrows():
        gains = (f"{1 - setting['default'] / setting[method]:+.2%}" for method in other_methods)
        loss_name = LOSS_NAMES[setting["metric"]]
        print_row(setting["pool"], loss_name, f"{setting['default']:.5g}", format_gain(setting), *gains)


def print_held_out_log_loss(pool_path: Path) -> None:
    import ensembler

    arrays = np.load(pool_path)
    score = ensembler.blend(arrays["pool"], arrays["y"], metric="log_loss").held_out.ensemble
    print(f"\nHeld-out log loss of the default on {pool_path.stem}: {score:.4f}")


def main(arguments: argparse.Namespace) -> None:
    methods, subsets = [method for method in METHODS if method not in arguments.skip], {}
    for subset in arguments.subsets:
        directory = arguments.data_directory / SUBSET_DIRECTORIES[subset]
        paths = [path for path in sorted(directory.glob("*.npz")) if path.stem in (arguments.pools or [path.stem])]
        for method in methods:
            update_predictions(method, paths, arguments)
        records = [row for path in paths for row in score_pool(path, methods, arguments.data_directory / "predictions")]
        if records:
            subsets[subset] = pd.DataFrame(records)
    for subset, settings in subsets.items():
        print_setting_table(subset, settings, methods)
    all_settings = pd.concat(subsets.values(), ignore_index=True)
    if len(subsets) > 1:
        subsets["all"] = all_settings
    print_peer_table(subsets, [method for method in methods if method in PEER_TITLES])
    print_summary_table(subsets)
    if "plasticc" in all_settings["pool"].array and not arguments.reuse:
        print_held_out_log_loss(arguments.data_directory / TUNING_DIRECTORY / "plasticc.npz")


if __name__ == "__main__":
    optional_peers = [name for name in PEER_TITLES if name != "autogluon"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--subsets", nargs="+", choices=SUBSET_DIRECTORIES, default=list(SUBSET_DIRECTORIES))
    parser.add_argument("--pools", nargs="+", metavar="NAME", help="only these pools")
    parser.add_argument("--skip", nargs="+", choices=optional_peers, default=[], help="peers to leave out")
    parser.add_argument("--previous", type=Path, metavar="CHECKOUT", help="a checkout of the previous version")
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has the peers")
    parser.add_argument("--reuse", action="store_true", help="use the default's cached predictions too")
    main(parser.parse_args())
