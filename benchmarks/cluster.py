"""Two one-core Dask workers against one. Usage: cluster.py BEANS [JOB ...]

Each figure times a complete command with an empty cache and new workers, each pinned to a core. The scheduler and
the command are pinned to the workers' cores, so that a single worker cannot use an idle core.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pools
import shapes
from processes import time_call, time_command

COMMAND, CORES = [sys.executable, "-m", "ensembler"], sorted(os.sched_getaffinity(0))[:2]


def make_taskset_prefix(cores):
    return ["taskset", "-c", ",".join(map(str, cores))]


@contextmanager
def start_cluster(worker_count, directory):
    from distributed import Client

    def start_process(cores, *arguments):
        local_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [
            *make_taskset_prefix(cores),
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--scheduler-file",
            file,
            *local_options,
        ]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    file = directory / f"scheduler{worker_count}.json"
    processes = [start_process(CORES[:worker_count], "scheduler", "--port", "0")]
    processes += [start_process([core], "worker", "--nthreads", "1", "--no-nanny") for core in CORES[:worker_count]]
    try:
        with Client(scheduler_file=file) as client:
            client.wait_for_workers(worker_count)
        yield json.loads(file.read_text())["address"]
    finally:
        for process in processes:
            process.kill()


def build_jobs(beans, directory):
    stream, y = pools.generate_embeddings(20, 6000, 512, seed=13)
    shapes.write_input_files(directory, stream, y, "npy")
    images, sizes = f"candidates.path={beans / 'train'}", "size: [96, 112, 128, 144], flip: [false, true]"

    def build_embed_arguments(rotations):
        return ["embed", "cats_and_dogs", images, f"candidates.views={{{sizes}, rotate: {rotations}}}"]

    def build_train_arguments(epochs):
        train = f"candidates.train={{folds: 4, size: 64, epochs: {epochs}, layers: all}}"
        return ["run", "beans_blend", images, "candidates.backbones=[ResNet18]", train, "candidates.views={}"]

    return {
        "embedding": build_embed_arguments([0]),
        "more-views": build_embed_arguments([0, 10]),
        "training": build_train_arguments(1),
        "more-epochs": build_train_arguments(3),
        "probing": ["concat", directory / "oof", "--labels", directory / "labels.csv", "--metric", "accuracy"],
    }


class NoOpTask:
    def return_item(self, item):
        return item


def measure_task_overhead(address, task_count=200):
    from ensembler.runtime.dask_cluster import use_cluster
    from ensembler.runtime.executor import map_on_executor

    with use_cluster(address):
        task = NoOpTask()
        list(map_on_executor(task.return_item, range(4)))
        return time_call(list, map_on_executor(task.return_item, range(task_count)))[0] / task_count


if __name__ == "__main__":
    hub_cache = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    with TemporaryDirectory() as name:
        print("| Job | One worker | Two | Ratio | Not shared | The most that any number gives |\n" + "|---" * 6 + "|")
        for job, arguments in build_jobs(Path(sys.argv[1]), directory := Path(name)).items():
            if job not in (sys.argv[2:] or [job]):
                continue
            seconds = []
            for worker_count in (1, 2):
                (job_directory := directory / f"{job}{worker_count}").mkdir()
                with start_cluster(worker_count, job_directory) as address:
                    command = [
                        *make_taskset_prefix(CORES[:worker_count]),
                        *COMMAND,
                        *arguments,
                        "--cluster",
                        address,
                        "--out",
                        job_directory / "out",
                    ]
                    seconds.append(time_command(command, XDG_CACHE_HOME=job_directory, HF_HOME=hub_cache)[0])
            (one_worker, two_workers), serial_seconds = (
                seconds,
                max(2 * seconds[1] - seconds[0], 1e-9),
            )  # by Amdahl's law
            print(
                f"| {job} | {one_worker:.0f} s | {two_workers:.0f} s | {one_worker / two_workers:.2f}x "
                f"| {serial_seconds:.0f} s | {one_worker / serial_seconds:.0f}x |",
                flush=True,
            )
        with start_cluster(2, directory) as address:
            time.sleep(1)
            print(f"\nAn empty task: {1000 * measure_task_overhead(address):.1f} ms")
