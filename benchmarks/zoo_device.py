"""On a GPU: throughput with and without JPEG decoding, and the features' difference from the CPU's.

    python benchmarks/zoo_device.py [--count 4096] [--side 256] [--backbones NAME ...]

It needs no network: the weights are random and the JPEGs generated. The exit status is 1 if features disagree.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

import ensembler
from ensembler.runtime.threads import count_cpus
from ensembler.vision.image_source import ImageOptions
from ensembler.vision.networks import batch_sizes, compilation
from zoo_data import compute_relative_error, write_jpegs

VIEWS = {"size": 224, "flip": [False, True], "rotate": [0, 10]}


def measure_device_throughput(backbone: dict, directory: Path) -> float:
    """Images per second through the compiled network, from a batch that is on the device already."""
    options = {"path": str(directory), "backbones": [backbone]}
    source = ImageOptions.model_validate(options, context={"registry": ensembler.Registry.installed()})
    batch_size = batch_sizes.choose_batch_size(224 * 224)
    predict_batch = compilation.CompiledNetwork(source.list_candidates()[0]).make_predict_function(batch_size)
    images = jax.device_put(np.zeros((batch_size, 224, 224, 3), np.float32))
    predict_batch(images).block_until_ready()
    start_time, image_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < 2:
        image_count += batch_size * len(jax.block_until_ready([predict_batch(images) for _ in range(4)]))
    return image_count / (time.perf_counter() - start_time)


def measure_file_throughput(backbone: dict, directory: Path, views: dict) -> float:
    """Images per second through the network, from JPEG files to the cache."""
    times = []

    def record_timestamp(progress) -> None:
        if progress.stage == "embedding":
            times.append(time.perf_counter())

    embeddings = ensembler.embed(directory, backbones=backbone, views=views, progress=record_timestamp)
    return len(embeddings) * len(embeddings.ids) / (times[-1] - times[0])


def compute_cpu_difference(backbone: dict, directory: Path) -> float:
    on_device = ensembler.embed(directory, backbones=backbone, views=VIEWS)
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = ensembler.embed(directory, backbones=backbone, views=VIEWS)
    return max(compute_relative_error(on_device[name], on_cpu[name]) for name in on_cpu)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=4096)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--backbones", nargs="+", default=["EfficientNetB0", "ResNet50"])
    arguments = parser.parse_args()
    os.environ["ENSEMBLER_CACHE_GB"] = "0"
    print(f"{jax.devices()[0].device_kind}, {count_cpus()} cores, {arguments.count:,} JPEGs of side {arguments.side}")
    errors = []
    with TemporaryDirectory() as scratch:
        large_directory = write_jpegs(Path(scratch, "many"), arguments.count, arguments.side)
        small_directory = write_jpegs(Path(scratch, "few"), 16)
        for name in arguments.backbones:
            backbone = {"use": name, "weights": "random"}
            device_rate = measure_device_throughput(backbone, large_directory)
            one_view_rate, four_view_rate = (
                measure_file_throughput(backbone, large_directory, views) for views in ({"size": 224}, VIEWS)
            )
            errors.append(compute_cpu_difference(backbone, small_directory))
            print(
                f"{name}: the device alone {device_rate:,.0f} images/s; from files {one_view_rate:,.0f} "
                f"({one_view_rate / device_rate:.0%}), and at "
                f"four views {four_view_rate:,.0f} ({four_view_rate / device_rate:.0%}); "
                f"relative error against the CPU {errors[-1]:.1e}",
                flush=True,
            )
    return max(errors) > 1e-4


if __name__ == "__main__":
    sys.exit(main())
