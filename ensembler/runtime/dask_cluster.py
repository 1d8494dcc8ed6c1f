"""A Dask cluster as an executor."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ensembler.errors import ClusterError
from ensembler.runtime import executor
from ensembler.runtime.progress import log

_CONNECT_TIMEOUT_SECONDS = 5
"""Seconds to wait for a scheduler, and then for its first worker."""
_STATUS_INTERVAL_SECONDS = 2.0
_WORKER_OPTIONS = "--nthreads 1 --memory-limit 0 --no-nanny"


class _WorkerMonitor:
    """Logs a warning when a worker pauses or the last worker is lost. Dask waits indefinitely in both cases."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._next_check_time = 0.0
        self._reported_messages: set[str] = set()

    def check_status(self) -> None:
        with self._lock:
            if time.monotonic() < self._next_check_time:
                return
            self._next_check_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
            for message in self._list_problems():
                if message not in self._reported_messages:
                    self._reported_messages.add(message)
                    log.warning("%s", message)

    def _list_problems(self) -> list[str]:
        if self._client.status != "running":  # The awaited future reports a lost scheduler.
            return []
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
        except (OSError, KeyError):
            return []
        if not workers:
            return ["The cluster has no workers left. The run waits for a new one."]
        return _describe_paused_workers(workers)


def _describe_paused_workers(workers: dict[str, Any]) -> list[str]:
    return [
        f"Worker {address} is paused near its memory limit of {worker['memory_limit'] / 1e9:.2f} GB and starts "
        "no task. Restart it with `--memory-limit 0` or a higher limit."
        for address, worker in workers.items()
        if worker["status"] == "paused"
    ]


@contextmanager
def use_cluster(address: str) -> Iterator[None]:
    """Submit tasks to the scheduler at `address` within this context, after checking each worker."""
    try:
        from distributed import Client
    except ImportError:
        raise ClusterError("A cluster needs Dask. Install the extra `dask`, as in `pip install '.[dask]'`.") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and give the address that it "
            "prints, such as tcp://HOST:8786."
        ) from error
    with client, executor.use_executor(client.get_executor(pure=False)):
        worker_pool = executor.current_worker_pool.get()
        assert worker_pool is not None
        try:
            client.wait_for_workers(1, _CONNECT_TIMEOUT_SECONDS)
            worker_pool.worker_count = len(client.run(executor.check_task_directory, worker_pool.directory))
        except TimeoutError:
            if messages := _describe_paused_workers(client.scheduler_info(n_workers=-1)["workers"]):
                raise ClusterError(messages[0]) from None
            raise ClusterError(
                f"{address} has no workers. Start some with `dask worker {address} {_WORKER_OPTIONS}`."
            ) from None
        except ImportError as error:
            raise ClusterError(f"A worker of {address} cannot import Ensembler or a dependency: {error}.") from None
        worker_pool.check_status = _WorkerMonitor(client).check_status
        log.info("Submitting tasks to %d workers of %s.", worker_pool.worker_count, address)
        yield
