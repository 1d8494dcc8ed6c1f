"""Every component and interface, on inputs of three sizes. Usage: everything.py DIR [SECTION ...] [--only NAME ...]

It prints the manual's tables. DIR caches the inputs. It runs in the peers' environment.
"""

import argparse
import shutil
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import peers
import pools
import shapes
from processes import get_peak_rss, preload_function, run_in_new_process, time_call, time_command
from tables import print_header, print_row

COMMAND = [sys.executable, "-m", "ensembler"]
METRICS = {
    "100 classes": ("accuracy", "log_loss", "f1_macro", "top_k_accuracy"),
    "rare class": ("roc_auc", "average_precision", "f1", "fbeta", "mcc"),
    "many ties": ("accuracy", "balanced_accuracy", "f1_micro", "quadratic_kappa", "brier", "map_at_k"),
    "tall binary": ("accuracy", "log_loss", "roc_auc"),
    "tall values": ("rmse", "mse", "mae", "r2", "rmsle", "smape", "pinball", "pearson", "spearman"),
}
PEER_METRICS = {
    "top_k_accuracy": "accuracy",
    "map_at_k": "accuracy",
    "fbeta": "f1",
    "brier": "log_loss",
    "rmsle": "rmse",
}
"""AutoGluon lacks these, so it is timed on a metric that costs no more."""
HEADS = ("linear", "ridge", "paper", "mlp", "knn", "sklearn", "keras")


def print_size_row(titles, measurements):
    """From our seconds, our peak bytes and the peer's seconds at each size."""
    cells = [f"{our_seconds:.2f} s, {peer_seconds / our_seconds:.3g}x" for our_seconds, _, peer_seconds in measurements]
    print_row(*titles, *cells, f"{measurements[2][0] / measurements[1][0]:.1f}x", f"{measurements[2][1] / 1e9:.2f}")


def is_selected(arguments, *names):
    return not arguments.only or set(names) & set(arguments.only)


def time_search(job, directory, shape, size, **options):
    if "sklearn" in str(options):
        import_module("sklearn.utils").all_estimators()  # which imports them
    if "keras" in str(options):
        import_module("ensembler.vision.networks.keras_backend")
    search, (pool, y) = preload_function(job), shapes.load_input(directory, shape, size)
    seconds, result = time_call(search, pool, y, **{"holdout": 0, **options})
    return seconds, get_peak_rss(), len(result.weights)


def compare_with_peers(directory, shape, metric, **options):
    for size in range(3):
        pool, y = shapes.load_input(directory, shape, size)
        peer_seconds = peers.time_fastest_blend(PEER_METRICS.get(metric, metric), pool, y)
        yield (
            *run_in_new_process(time_search, "blend", directory, shape, size, metric=metric, **options)[:2],
            peer_seconds,
        )


def benchmark_metrics(arguments):
    print_header("Input", "Metric", *shapes.SIZES, "Growth", "GB")
    for shape, metric in [
        (shape_name, name)
        for shape_name in METRICS
        for name in METRICS[shape_name]
        if is_selected(arguments, shape_name, name)
    ]:
        print_size_row((shape, f"`{metric}`"), list(compare_with_peers(arguments.directory, shape, metric)))


def benchmark_strategies(arguments):
    print_header("Strategy", *shapes.SIZES, "Growth", "GB")
    for search in filter(lambda name: is_selected(arguments, name), ("greedy_blend", "caruana", "nested", "bagged")):
        print_size_row(
            (f"`{search}`",), list(compare_with_peers(arguments.directory, "many ties", "accuracy", search=search))
        )


def benchmark_heads(arguments):
    print_header("Head", *shapes.SIZES, "Growth", "GB")
    for name in filter(lambda name: is_selected(arguments, name), HEADS):
        options = {"sklearn": {"estimator": "LogisticRegression"}, "keras": {"model": peers.build_linear_model}}
        search, timings = {"metric": "accuracy", "max_members": 3, "head": {"use": name, **options.get(name, {})}}, []
        for size in range(3):
            seconds, peak, members = run_in_new_process(
                time_search, "concat", arguments.directory, "embeddings", size, **search
            )
            steps = min(members + 1, 3)  # The step that finds no gain is counted too.
            peer_seconds = run_in_new_process(
                peers.time_concat, name, *shapes.load_input(arguments.directory, "embeddings", size), steps
            )
            timings.append((seconds, peak, peer_seconds))
        print_size_row((f"`{name}`",), timings)


def build_commands(directory, job, metric):
    """A command per interface, with the default search, cross-validation and report."""
    source, out = "predictions" if job == "blend" else "embeddings", directory / "run"
    recipe = directory / "recipe.yaml"
    recipe.write_text(f"labels: {{path: labels.csv}}\ncandidates: {{use: {source}, files: oof}}\nmetric: {metric}")
    inputs = f"'{directory}/oof', '{directory}/labels.csv'"
    script = f"import ensembler; ensembler.{job}({inputs}, metric='{metric}', out='{out}')"
    return {
        "command": [
            *COMMAND,
            job,
            directory / "oof",
            "--labels",
            directory / "labels.csv",
            "--metric",
            metric,
            "--out",
            out,
        ],
        "recipe": [*COMMAND, "run", recipe, "--out", out],
        "Python": [sys.executable, "-c", script],
    }


def time_with_cache(cache, command, directory):
    shutil.rmtree(directory / "run", ignore_errors=True)
    return time_command(command, XDG_CACHE_HOME=cache)[:2]


def benchmark_small_jobs(arguments):
    times = {
        command_line: min(
            time_command([sys.executable, *command_line.split(" ", 1 if "-c" in command_line else -1)])[0]
            for _ in range(7)
        )
        for command_line in ("-c import jax", "-m ensembler --help", "-m ensembler ls", "-m ensembler validate cassava")
    }
    print_header("Command", "Seconds", "Against importing JAX")
    for command_line, seconds in times.items():
        print_row(f"`{command_line[3:]}`", f"{seconds:.2f}", f"{seconds / times['-c import jax']:.2f}")
    print_header("30 files", "Script", "Command", "Recipe", "Python", "Command again", "Peak MB")
    jobs = {
        "accuracy": pools.make_paper_pool(30, 5000, seed=12),
        "log_loss": pools.make_paper_pool(30, 5000, seed=12),
        "roc_auc": pools.make_binary_pool(30, 5000, seed=12),
        "rmse": pools.make_regression_pool(30, 5000, seed=12),
    }
    for metric in filter(lambda name: is_selected(arguments, name), jobs):
        with TemporaryDirectory(dir=arguments.directory) as name:
            shapes.write_input_files(directory := Path(name), *jobs[metric], "csv")
            peer_seconds = min(
                time_command([sys.executable, Path(__file__).with_name("small_peer.py"), name, metric])[0] for _ in "ab"
            )
            commands = build_commands(directory, "blend", metric)
            timings = [
                min(
                    time_with_cache(directory / f"{interface}{repeat}", commands[interface], directory)
                    for repeat in "ab"
                )
                for interface in commands
            ]
            timings.append(min(time_with_cache(directory / "commanda", commands["command"], directory) for _ in "ab"))
        cells = (f"{our_seconds:.2f} s, {peer_seconds / our_seconds:.1f}x" for our_seconds, _ in timings)
        print_row(f"`{metric}`", f"{peer_seconds:.2f} s", *cells, f"{timings[0][1]:.0f}")


def benchmark_sources(arguments):
    print_header("Files", "Through", *shapes.SIZES, "Growth", "GB")
    for shape, suffix, interface in (
        ("many ties", "csv", "command"),
        ("rare class", "parquet", "recipe"),
        ("tall values", "npy", "Python"),
        ("embeddings", "npy", "command"),
    ):
        job = "concat" if shape == "embeddings" else "blend"
        metric, timings = "accuracy" if job == "concat" else METRICS[shape][0], []
        for size in range(3 * bool(is_selected(arguments, shape))):
            with TemporaryDirectory(dir=arguments.directory) as name:
                pool, y = shapes.load_input(arguments.directory, shape, size)
                shapes.write_input_files(directory := Path(name), pool, y, suffix)
                seconds, peak = run_in_new_process(
                    time_with_cache, directory / "cache", build_commands(directory, job, metric)[interface], directory
                )
                search_seconds = (
                    peers.time_concat("linear", pool, y, 4)
                    if job == "concat"
                    else peers.time_fastest_blend(metric, pool, y)
                )
                timings.append(
                    (seconds, peak * 2**20, 5 * search_seconds)
                )  # one search, and five on four fifths of the rows
        if timings:
            print_size_row((f"{shape}, `.{suffix}`, `{metric}`", interface), timings)


def time_result_operations(job, directory, shape, size, metric):
    import ensembler

    search, (pool, y) = preload_function(job), shapes.load_input(directory, shape, size)
    run_seconds, result = time_call(search, pool, y, metric=metric)

    def render_page():
        from ensembler.results.report.page import render_report

        return render_report(result.record, result.report_data)

    with TemporaryDirectory(dir=directory) as out:
        render_seconds, page = time_call(render_page)
        save_seconds, load_timing = time_call(result.save, out)[0], time_call(ensembler.load, out)
    return (
        run_seconds,
        render_seconds,
        len(page),
        save_seconds,
        load_timing[0],
        time_call(load_timing[1].predict, pool)[0],
    )


def benchmark_results(arguments):
    print_header("Input", "Size", "Run", "Report", "Its kB", "Save, with the report", "Load", "Predict all rows")
    for job, shape in (("blend", "many ties"), ("blend", "tall binary"), ("concat", "embeddings")):
        for size, title in enumerate(shapes.SIZES if is_selected(arguments, shape) else ()):
            run_seconds, render_seconds, length, *other_seconds = run_in_new_process(
                time_result_operations, job, arguments.directory, shape, size, "accuracy"
            )
            render_cell = f"{render_seconds:.2f} s, {render_seconds / run_seconds:.0%}"
            print_row(
                shape,
                title,
                f"{run_seconds:.1f} s",
                render_cell,
                f"{length / 1e3:.0f}",
                *(f"{seconds:.3f} s" for seconds in other_seconds),
            )


if __name__ == "__main__":
    sections = {
        "small": benchmark_small_jobs,
        "metrics": benchmark_metrics,
        "strategies": benchmark_strategies,
        "heads": benchmark_heads,
        "sources": benchmark_sources,
        "results": benchmark_results,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="inputs, metrics, strategies or heads")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    with np.errstate(all="ignore"):
        for section in arguments.sections:
            sections[section](arguments)
