"""Blends, concats, embedding and training on a GPU, beside PyTorch. Usage: gpu.py [PART ...]

It needs torch, torchvision and timm, and no network: weights are random, and pools and JPEGs are generated. Each part
runs in its own process with a timeout, and the timeouts sum to less than eight minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import pools
from processes import preload_function, run_in_new_process, time_call
from zoo_data import write_jpegs

BACKBONE = {"use": "ResNet50", "weights": "random"}
TIMM_MODEL = "resnet50"
EMBEDDED_IMAGE_COUNT, TRAINED_IMAGE_COUNT, TRAINING_BATCH_SIZE = 24_576, 8192, 64


def call_peer(name, *arguments):
    import gpu_peers

    return getattr(gpu_peers, name)(*arguments)


def compare_devices(title, run_search):
    """Time a first and a warm call on the GPU and a call on the CPU, and compare their members."""
    print(f"{title}:", end=" ")
    members = []
    for name, device in (("first", "gpu"), ("warm", "gpu"), ("CPU", "cpu")):
        seconds, result = time_call(run_search, device=device)
        members.append(set(result.weights))
        print(f"{name} {seconds:.2f} s", end="; ")
    print(f"{len(members[1])} members, the CPU's: {members[1] == members[2]}")


def benchmark_default_blend(_):
    pool, y = pools.make_paper_pool()
    compare_devices("default blend with its check", partial(preload_function("blend"), pool, y, metric="accuracy"))


def benchmark_greedy_blend(_):
    import torch

    import peers
    from ensembler import Labels, Pool, Problem
    from ensembler_plugins.metrics.classification import Accuracy
    from ensembler_plugins.strategies.greedy_blend import GreedyBlend
    from ensembler_plugins.strategies.meta import Bagged

    pool, y = pools.make_paper_pool()
    for metric in ("accuracy", "log_loss"):
        run_search = partial(preload_function("blend"), pool, y, metric=metric, search="greedy_blend")
        compare_devices(f"greedy_blend by {metric} with its check", run_search)

    labels = Labels("multiclass", y.astype(np.int32), tuple("abcde"))
    problem = Problem(Pool(tuple(map(str, range(len(pool)))), list(pool)), labels, Accuracy(), np.ones(len(y)))
    seconds, ensemble = [time_call(GreedyBlend().search, problem) for _ in range(3)][-1]
    first_step, second_step = ensemble.steps[:2]
    tensors = [torch.from_numpy(array).cuda() for array in (pool, y, pool[int(first_step.name)])]
    peer_seconds, counts = [time_call(peers.run_torch_step, *tensors) for _ in range(3)][-1]
    step_seconds = seconds / len(ensemble.steps)  # The last step finds no gain, and the first is not a sweep.
    print(
        f"accuracy step: {1e3 * step_seconds:.2f} ms, PyTorch {1e3 * peer_seconds:.0f} ms, "
        f"{peer_seconds / step_seconds:.0f}x; correct rows {second_step.score * len(y):.0f} and {counts.max()}"
    )
    print(f"60 bags in one batch, warm: {[time_call(Bagged(bags=60).search, problem) for _ in range(2)][-1][0]:.2f} s")


def benchmark_concat(_):
    stream, y = pools.generate_embeddings()
    pool = {f"e{index:02}": x for index, x in enumerate(stream)}
    compare_devices("default concat with its check", partial(preload_function("concat"), pool, y, metric="accuracy"))
    x = np.hstack([pool["e00"], pool["e01"]])
    print(f"PyTorch: one trial of the paper's probe {min(call_peer('time_probe', x, y) for _ in range(2)):.2f} s")


def record_progress(function, *arguments, **options):
    """Return the total seconds, and each stage's progress events as `(time, done)`."""
    events = defaultdict(list)

    def record_event(progress):
        events[progress.stage].append((time.perf_counter(), progress.done))

    seconds, _ = time_call(function, *arguments, progress=record_event, **options)
    starts = [stage_events[0][0] for stage_events in events.values()]
    durations = zip(events, np.diff([*starts, time.perf_counter()]), strict=True)
    print("  " + ", ".join(f"{stage} {duration:.1f} s" for stage, duration in durations))
    return seconds, events


def compute_late_rate(events):
    """Return the progress per second in the second half of a stage, which excludes compilation."""
    (start_time, start), (end_time, end) = events[len(events) // 2], events[-1]
    return (end - start) / (end_time - start_time)


def benchmark_embedding(directory):
    write_jpegs(directory / "images" / "a", EMBEDDED_IMAGE_COUNT)
    peer_seconds, peer_pass_seconds = run_in_new_process(call_peer, "time_embedding", TIMM_MODEL, directory / "images")
    peer_rate = EMBEDDED_IMAGE_COUNT / peer_pass_seconds
    print(f"timm in float16, {EMBEDDED_IMAGE_COUNT:,} JPEGs: {peer_rate:,.0f} images/s; {peer_seconds:.1f} s in all")
    embed = partial(preload_function("embed"), directory / "images" / "a", views={"size": 224}, device="gpu")
    for precision in ("float32", "bfloat16"):
        os.environ["XDG_CACHE_HOME"] = str(directory / precision)
        seconds, events = record_progress(embed, backbones=BACKBONE | {"mixed_precision": precision == "bfloat16"})
        rate = EMBEDDED_IMAGE_COUNT * compute_late_rate(events["embedding"]) / events["embedding"][-1][1]
        print(f"embedding in {precision}: {rate:,.0f} images/s, {rate / peer_rate:.2f}x; {seconds:.1f} s in all")


def benchmark_training(directory):
    for index, name in enumerate("ab"):
        write_jpegs(directory / "images" / name, TRAINED_IMAGE_COUNT // 2, 256 + 8 * index)
    peer_rate = run_in_new_process(call_peer, "time_training", TIMM_MODEL, directory / "images", TRAINING_BATCH_SIZE)
    train = {"folds": 2, "epochs": 2, "size": 224, "batch_size": TRAINING_BATCH_SIZE}
    candidates = {"use": "images", "path": str(directory / "images"), "backbones": [BACKBONE], "train": train}
    recipe = {"candidates": candidates, "metric": "accuracy", "holdout": 0, "device": "gpu"}
    seconds, events = record_progress(preload_function("run"), recipe)
    rate = TRAINING_BATCH_SIZE * compute_late_rate(events["training"])
    print(
        f"training, a whole fold with its checkpoints: {rate:,.0f} images/s, PyTorch {peer_rate:,.0f}, "
        f"{rate / peer_rate:.2f}x; the whole run {seconds:.0f} s"
    )


PARTS = {
    # The function and its timeout in seconds.
    "blend": (benchmark_default_blend, 30),
    "greedy": (benchmark_greedy_blend, 55),
    "concat": (benchmark_concat, 135),
    "embedding": (benchmark_embedding, 115),
    "training": (benchmark_training, 140),
}


def run_part(name):
    """Return whether the part succeeded. It gets an empty cache."""
    with TemporaryDirectory() as directory:
        variables = {"XDG_CACHE_HOME": directory, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = ["timeout", "-s", "KILL", str(PARTS[name][1]), sys.executable, "-u", __file__, name]
        seconds, process = time_call(subprocess.run, [*command, "--directory", directory], env=os.environ | variables)
    print(f"[{name}: exit status {process.returncode} after {seconds:.0f} s]", flush=True)
    return process.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--directory", type=Path, help="run one part in this process, with this scratch directory")
    arguments = parser.parse_args()
    if arguments.directory:
        PARTS[arguments.parts[0]][0](arguments.directory)
    else:
        sys.exit(False in [run_part(name) for name in arguments.parts])
