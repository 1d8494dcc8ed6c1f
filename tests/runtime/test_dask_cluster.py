"""A real scheduler and workers, as separate processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import ensembler
from ensembler.cli import main
from ensembler.errors import ClusterError
from ensembler.runtime import dask_cluster, executor as tasks
from samples import make_embeddings
from zoo_samples import make_training_recipe, run_with_sample_plugin, write_training_images

HEAD_PLUGIN_SOURCE = """
import os
import numpy as np
import ensembler

class Centroids(ensembler.Head):
    name = "centroids"
    pid_directory: str

    def fit(self, x, labels, w, seed):
        open(os.path.join(self.pid_directory, str(os.getpid())), "w").close()
        return {"direction": x[labels.y == 1].mean(axis=0) - x[labels.y == 0].mean(axis=0)}

    def predict(self, parameters, x, task):
        return 1 / (1 + np.exp(-x @ parameters["direction"]))
"""


@contextmanager
def start_dask(*arguments):
    """The tests directory is on the process's path, as a plugin's package would be."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill(), process.wait()


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    with start_dask("scheduler", "--port", "0", "--scheduler-file", str(file)) as process:
        while not (file.exists() and file.read_text().endswith("}")):
            assert process.poll() is None
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"]


@contextmanager
def start_workers(address, count):
    from distributed import Client

    with ExitStack() as stack:
        processes = [
            stack.enter_context(start_dask("worker", address, "--nthreads", "1", "--no-nanny")) for _ in range(count)
        ]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(count, 120)
        yield processes


def test_cluster_matches_local_result_despite_lost_worker(scheduler, tmp_path):
    write_training_images(), Path("head.py").write_text(HEAD_PLUGIN_SOURCE), Path("pid_directory").mkdir()
    recipe = make_training_recipe({"layers": 2}, views={"size": [12, 16]}, test="leaves")
    pool, y = make_embeddings("binary")
    plugin_options = {
        "head": {"use": "centroids", "pid_directory": str(tmp_path / "pid_directory")},
        "registry": ensembler.Registry.installed("head.py"),
    }
    jobs = [
        lambda options=options, **execution_options: ensembler.concat(
            pool, y, metric="accuracy", **options, **execution_options
        )
        for options in ({}, plugin_options)
    ]
    with start_workers(scheduler, 2) as processes:
        probed = [job(cluster=scheduler) for job in jobs]
        assert {int(path.name) for path in Path("pid_directory").iterdir()} == {item.pid for item in processes}

        def stop_first_worker(progress):
            if progress.stage == "training" and progress.done == 1:
                processes[0].kill()

        trained = run_with_sample_plugin({**recipe, "cluster": scheduler}, progress=stop_first_worker)
        assert processes[0].wait(5) == -9
    assert not any((Path(os.environ["XDG_CACHE_HOME"]) / "ensembler/tasks").iterdir())
    main(["cache", "clear"])
    for remote, local in zip(
        [*probed, trained], [*(job() for job in jobs), run_with_sample_plugin(recipe)], strict=True
    ):
        assert remote.weights == local.weights
        if local.record.device == "cpu":
            assert remote.held_out == local.held_out
        np.testing.assert_allclose(remote.oof, local.oof, rtol=0, atol=0 if local.record.device == "cpu" else 1e-5)


def test_cluster_unreachable_or_empty_is_rejected(scheduler, monkeypatch):
    monkeypatch.setattr(dask_cluster, "_CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        unreachable_address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        for address, expected_message in (
            (unreachable_address, "No Dask scheduler answers"),
            (scheduler, "has no workers"),
        ):
            with pytest.raises(ClusterError, match=expected_message):
                ensembler.concat(*make_embeddings("binary"), metric="accuracy", cluster=address)


def test_cluster_worker_without_cache_access_is_rejected(scheduler, monkeypatch):
    pool_class = tasks.WorkerPool
    monkeypatch.setattr(
        tasks, "WorkerPool", lambda executor, directory: pool_class(executor, directory / "not mounted")
    )
    with (
        start_workers(scheduler, 1),
        pytest.raises(ClusterError, match="A worker on .* cannot write to the cache directory"),
    ):
        ensembler.concat(*make_embeddings("binary"), metric="accuracy", cluster=scheduler)


def test_executor_receives_only_paths():
    submitted_arguments = []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            submitted_arguments.extend(arguments)
            return super().submit(function, *arguments)

    write_training_images()
    recipe = make_training_recipe(views={"size": [12, 16], "flip": [False, True]}, search="auto")
    del recipe["candidates"]["train"]
    with RecordingExecutor(2) as executor:
        remote = run_with_sample_plugin(recipe, executor=executor)
    main(["cache", "clear"])
    np.testing.assert_array_equal(remote.oof, run_with_sample_plugin(recipe).oof)
    assert len(submitted_arguments) > 10 and all(isinstance(item, Path) for item in submitted_arguments)
    with ProcessPoolExecutor(1, get_context("fork")) as forked, pytest.raises(ClusterError, match="spawn"):
        run_with_sample_plugin(recipe, executor=forked)


@pytest.fixture
def paused_worker(scheduler):
    from distributed import Client

    deadline = time.monotonic() + 60
    with start_dask("worker", scheduler, "--nthreads", "1", "--no-nanny", "--memory-limit", "10MB"):
        with Client(scheduler, set_as_default=False) as client:
            while [worker["status"] for worker in client.scheduler_info()["workers"].values()] != ["paused"]:
                assert time.monotonic() < deadline
                time.sleep(0.1)
        yield


def test_cluster_with_only_paused_workers_is_rejected(scheduler, paused_worker, monkeypatch):
    monkeypatch.setattr(dask_cluster, "_CONNECT_TIMEOUT_SECONDS", 2)
    with pytest.raises(ClusterError, match="is paused .* 0.01 GB.*--memory-limit 0"):
        ensembler.concat(*make_embeddings("binary"), metric="accuracy", cluster=scheduler)


def test_cluster_warns_once_about_paused_worker(scheduler, paused_worker, caplog):
    class Sleeper:
        def sleep(self, seconds):
            time.sleep(seconds)

    with start_workers(scheduler, 1), dask_cluster.use_cluster(scheduler):
        list(tasks.map_on_executor(Sleeper().sleep, [2.5]))
    assert sum("is paused" in message for message in caplog.messages) == 1
