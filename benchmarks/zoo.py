"""Backbone throughput against plain Keras, each in a separate process and with the same weights.

python benchmarks/zoo.py speed IMAGES --tensorflow PYTHON [--backbones NAME ...] [--count N]
python benchmarks/zoo.py sizes IMAGES [--backbones NAME ...]

IMAGES is a directory with one subdirectory of JPEGs per class. PYTHON's environment has TensorFlow and Pillow.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ensembler
from zoo_data import PEERS, compute_relative_error, randomize_vector_weights

BACKBONES = ("EfficientNetB0", "ConvNeXtTiny", "MobileNetV3Large", "EfficientNetV2B0", "ResNet50")
IMAGE_SIDES = (160, 192, 224, 256, 288)


def run_in_new_process(function, *arguments):
    with get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def save_weights(name: str, file: Path) -> None:
    from ensembler_plugins.backbones.keras_applications import build_untrained_model

    model = build_untrained_model(name, 224, 224, "avg", seed=0)
    randomize_vector_weights(model)
    model.save_weights(file)


def time_stages(images: Path, backbone: dict, views: dict) -> tuple[Counter, Counter, int]:
    """Seconds and CPU seconds in each stage of `ensembler.embed`, and the peak memory in MB."""
    timestamps = []

    def record_timestamp(progress) -> None:
        timestamps.append((progress.stage, time.perf_counter(), time.process_time()))

    ensembler.embed(images, backbones=backbone, views=views, progress=record_timestamp)
    seconds, cpu = Counter(), Counter()
    for (stage, *start), (_, *end) in pairwise(timestamps):
        seconds[stage] += end[0] - start[0]
        cpu[stage] += end[1] - start[1]
    return seconds, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def time_command(command: list, **variables: str) -> tuple[float, subprocess.CompletedProcess]:
    start_time = time.perf_counter()
    process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    return time.perf_counter() - start_time, process


def time_embed_command(images: Path, backbone: dict, scratch: Path) -> tuple[float, np.ndarray]:
    recipe = {"candidates": {"use": "images", "path": str(images), "backbones": backbone, "views": {"size": 224}}}
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    command = ["-m", "ensembler", "embed", scratch / "recipe.yaml", "--out", scratch / "out", "--overwrite"]
    cold, _ = time_command([sys.executable, *command])
    warm, process = time_command([sys.executable, "-X", "importtime", *command])
    print(f"  the whole command: {cold:.1f} s; again: {warm:.1f} s, Keras imported: {'| keras' in process.stderr}")
    return cold, np.load(next((scratch / "out").glob("*.npy")))


def benchmark_speed(name: str, images: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    weights, row_count = scratch / "model.weights.h5", len(list(images.rglob("*.jpg")))
    run_in_new_process(save_weights, name, weights)
    backbone = {"use": name, "weights": str(weights)}
    cold, features = time_embed_command(images, backbone, scratch)
    shutil.rmtree(scratch / "cache")
    seconds, cpu, _ = run_in_new_process(time_stages, images, backbone, {"size": 224})
    rate = row_count / seconds["embedding"]
    print(f"  Ensembler: {rate:.1f} images/s with decoding, {1e3 * cpu['embedding'] / row_count:.1f} CPU ms each")
    peers = [("jax", sys.executable, 48), ("tensorflow", arguments.tensorflow, row_count // 16 * 16)]
    for backend, python, image_count in (peer for peer in peers if peer[1]):
        out = scratch / "peer.npy"
        wall, process = time_command(
            [python, PEERS, "keras", name, weights, images, str(image_count), out], KERAS_BACKEND=backend
        )
        peer = json.loads(process.stdout.splitlines()[-1])
        # Its first 16 images were predicted twice, to keep compilation out of its rate.
        total_seconds = (
            wall
            + ((row_count - image_count) * peer["decoding"] + (row_count - image_count - 16) * peer["seconds"])
            / image_count
        )
        print(
            f"  Keras on {backend}, timed on {image_count} images: {image_count / peer['seconds']:.1f} "
            f"images/s without decoding "
            f"({rate * peer['seconds'] / image_count:.2f}x), {1e3 * peer['cpu'] / image_count:.1f} "
            f"CPU ms each; scaled to a whole "
            f"script, {total_seconds:.1f} s ({total_seconds / cold:.2f}x); "
            f"relative error {compute_relative_error(features[:image_count], np.load(out)):.0e}"
        )


def benchmark_sizes(name: str, images: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    seconds, cpu, memory = run_in_new_process(
        time_stages, images, {"use": name, "weights": "random"}, {"height": IMAGE_SIDES, "width": IMAGE_SIDES}
    )
    print(
        f"  25 sizes: {seconds.total():.0f} s, of which building and compiling {seconds['building']:.0f} s "
        f"({seconds['building'] / seconds.total():.1%}; of CPU time, {cpu['building'] / cpu.total():.1%}); "
        f"peak memory {memory} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("section", choices=("speed", "sizes"))
    parser.add_argument("images", type=Path)
    parser.add_argument("--tensorflow", metavar="PYTHON")
    parser.add_argument("--backbones", nargs="+", metavar="NAME")
    parser.add_argument("--count", type=int, help="use only the first N images")
    arguments = parser.parse_args()
    for name in arguments.backbones or (BACKBONES if arguments.section == "speed" else BACKBONES[:1]):
        with TemporaryDirectory() as directory:
            scratch, paths = Path(directory), sorted(arguments.images.rglob("*.jpg"))[: arguments.count]
            os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
            (scratch / "images").mkdir()
            for index, path in enumerate(paths):
                shutil.copyfile(path, scratch / "images" / f"{index:07}.jpg")
            print(f"{name}, {len(paths):,} images", flush=True)
            {"speed": benchmark_speed, "sizes": benchmark_sizes}[arguments.section](
                name, scratch / "images", scratch, arguments
            )


if __name__ == "__main__":
    main()
