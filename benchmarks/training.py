"""The beans_blend recipe against a plain Keras script, and its memory. Usage: training.py BEANS [SECTION ...]

Both sides are timed as complete processes with the weights already downloaded, and Ensembler's cache is empty.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from processes import time_command
from zoo_data import write_jpegs

PEER, FOLD_COUNT = Path(__file__).with_name("training_peer.py"), 5


def run_recipe(directory, *overrides):
    hub_cache = os.environ.get("HF_HOME") or str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    command = [sys.executable, "-m", "ensembler", "run", "beans_blend", *overrides, "--out", directory / "run"]
    return time_command(command, XDG_CACHE_HOME=str(directory / "cache"), HF_HOME=hub_cache)


def save_backbones(directory):
    from ensembler import Registry
    from ensembler.recipe.validation import read_recipe
    from ensembler.vision.networks.builder import build_network

    for candidate in read_recipe("beans_blend", (), Registry.installed()).candidates.list_candidates():
        if not candidate.changes:
            build_network(candidate.backbone, *candidate.size).save(directory / "{}x{}.keras".format(*candidate.size))


def compute_accuracies(run_directory, beans):
    y_true = {path.name: path.parent.name for path in (beans / "test").rglob("*.jpg")}

    def compute_accuracy(table):
        y_pred = np.array([name[5:] for name in table.columns[1:]])[table[:, 1:].to_numpy().argmax(1)]
        return float(np.mean(y_pred == [y_true[name] for name in table[:, 0]]))

    record, submission = (
        json.loads((run_directory / "result.json").read_text()),
        pl.read_csv(run_directory / "submission.csv"),
    )
    names = {"the training size": "EfficientNetB0_160x160", "the best view": record["steps"][0]["name"]}
    accuracy_by_name = {
        title: compute_accuracy(pl.read_csv(run_directory / f"predictions/test/{name}.csv"))
        for title, name in names.items()
    }
    accuracy_by_name["the blend"] = float(np.mean([y_true[name] == label for name, label in submission.rows()]))
    return record["search_score"], accuracy_by_name


def benchmark_speed(arguments, directory):
    save_backbones(directory)
    overrides = [
        f"candidates.{key}" for key in (f"train.layers={arguments.layers}", f"train.epochs={arguments.epochs}")
    ]
    paths = f"candidates.path={arguments.beans / 'train'}", f"candidates.test={arguments.beans / 'test'}"
    seconds, peak, output = run_recipe(directory, *paths, *overrides)
    score, test_accuracies = compute_accuracies(directory / "run", arguments.beans)
    print(
        f"{output}\nEnsembler: {seconds:.0f} s, {peak:.0f} MB; out of fold {score:.4f}; on test/ {test_accuracies}",
        flush=True,
    )
    np.save(directory / "folds.npy", pl.read_csv(next((directory / "run/predictions/oof").iterdir()))["fold"] - 1)
    for backend, python, fold_limit in (
        ("tensorflow", arguments.tensorflow, arguments.folds[0]),
        ("jax", sys.executable, arguments.folds[1]),
    ):
        if python and fold_limit:
            command = [
                python,
                PEER,
                directory,
                arguments.beans,
                directory / "folds.npy",
                arguments.layers,
                arguments.epochs,
                fold_limit,
            ]
            peer_seconds, peak, output = time_command(command, KERAS_BACKEND=backend)
            peer_report = json.loads(output)
            peer_seconds += (FOLD_COUNT - fold_limit) * sum(peer_report["folds"][-1])
            print(
                f"Keras on {backend}, {fold_limit} folds: {peer_seconds:.0f} s, "
                f"{peer_seconds / seconds:.1f}x, {peak:.0f} MB; {peer_report}"
            )


def benchmark_memory(arguments, directory):
    """A small network's last stage, on generated images, so that any growth in memory is visible."""
    for images, folds, sizes in ((100, 4, 1), (1000, 4, 1), (100, 16, 1), (100, 4, 4), (100, 4, 20), (100, 4, 40)):
        (job_directory := directory / f"{images}-{folds}-{sizes}").mkdir()
        for name in "ab":
            write_jpegs(job_directory / "images" / name, images // 2, 256 + 8 * (name == "b"))
        overrides = (
            f"path={job_directory / 'images'}",
            "backbones=[ResNet18]",
            f"train={{folds: {folds}, size: 32, epochs: 1, layers: 10}}",
            f"views={{size: {{from: 33, to: {32 + sizes}, step: 1}}, flip: [false, true]}}",
        )
        peak = run_recipe(job_directory, *(f"candidates.{override}" for override in overrides))[1]
        print(f"{images} images, {folds} folds, {2 * sizes} views: peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    sections = {"speed": benchmark_speed, "memory": benchmark_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("beans", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--tensorflow", metavar="PYTHON", help="one that has TensorFlow and Pillow")
    parser.add_argument("--folds", nargs=2, type=int, default=(5, 5), help="for TensorFlow and JAX; the last is scaled")
    parser.add_argument("--layers", default="10")
    parser.add_argument("--epochs", default="4")
    arguments = parser.parse_args()
    for section in arguments.sections:
        with TemporaryDirectory() as scratch_directory:
            sections[section](arguments, Path(scratch_directory))
