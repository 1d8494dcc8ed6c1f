"""Runs tasks in this process, or on a `concurrent.futures.Executor` whose workers share the cache directory.

The executor receives only paths of pickles in that directory: the job, each item and each result. No array passes
through a scheduler. A task may run twice, for example when its worker is lost.
"""

import pickle
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import cloudpickle

from ensembler.cache.directory import get_cache_directory
from ensembler.errors import ClusterError, OutputError
from ensembler.runtime import device
from ensembler.runtime.progress import raise_if_cancelled, track_progress
from ensembler.runtime.threads import bind_pool_context, single_threaded_blas

T = TypeVar("T")
R = TypeVar("R")

_MAX_PENDING_TASKS = 256
_worker_state = threading.local()
"""A worker's most recent job, kept so that its built and compiled models are reused."""


class WorkerPool:
    """An executor and the task directory of one run."""

    def __init__(self, executor: Executor, directory: Path) -> None:
        self.executor, self.directory = executor, directory
        self.worker_count: int = getattr(executor, "_max_workers", 8)
        """An estimate, used only to size tasks."""
        self.check_status: Callable[[], None] = lambda: None
        """Called repeatedly, from any thread, while a result is awaited."""
        self._job_paths: dict[object, Path] = {}
        self._lock = threading.Lock()

    def submit_task(self, method: Any, item: Any) -> "Future[Path]":
        job = method.__self__
        with self._lock:
            if job not in self._job_paths:
                self._job_paths[job] = _write_pickle(self.directory, job)
        task_path = _write_pickle(self.directory, (method.__name__, item, device.requested_device.get()))
        return self.executor.submit(run_task, self._job_paths[job], task_path)


current_worker_pool: ContextVar[WorkerPool | None] = ContextVar("worker_pool", default=None)


def _write_pickle(directory: Path, value: object) -> Path:
    path = directory / secrets.token_hex(8)
    try:
        path.write_bytes(cloudpickle.dumps(value))
    except OSError as error:
        raise OutputError(f"{path}: cannot be written ({error.strerror}).") from error
    except (TypeError, pickle.PicklingError) as error:
        raise ClusterError(f"A component cannot be sent to workers, since it cannot be pickled: {error}") from error
    return path


def check_task_directory(directory: Path) -> None:
    """Raise `ClusterError` unless this worker can write to `directory`."""
    try:
        _write_pickle(directory, None).unlink()
    except OutputError:
        raise ClusterError(
            f"A worker on {socket.gethostname()} cannot write to the cache directory {directory.parent.parent}. "
            "Mount it at that path on every machine, or set XDG_CACHE_HOME to a shared directory."
        ) from None


def run_task(job_path: Path, task_path: Path) -> Path:
    """Execute one task on a worker, and return the path of its pickled result."""
    if getattr(_worker_state, "path", None) != job_path:
        check_task_directory(job_path.parent)
        _worker_state.path = _worker_state.job = None
        try:
            _worker_state.job, _worker_state.path = pickle.loads(job_path.read_bytes()), job_path
        except (ImportError, AttributeError) as error:
            raise ClusterError(
                f"A worker on {socket.gethostname()} cannot load the job: {error}. Install the same packages "
                "and plugins on every worker."
            ) from None
    method_name, item, device_name = pickle.loads(task_path.read_bytes())
    with device.use_device(device_name):
        return _write_pickle(job_path.parent, getattr(_worker_state.job, method_name)(item))


@contextmanager
def use_executor(executor: Executor | None) -> Iterator[None]:
    """Submit tasks to `executor` within this context. The caller owns it, so it is not shut down."""
    if executor is None:
        yield
        return
    if (context := getattr(executor, "_mp_context", None)) and context.get_start_method() == "fork":
        raise ClusterError(
            "JAX can hang in a forked process. Make the executor with mp_context=multiprocessing.get_context('spawn')."
        )
    task_directory = get_cache_directory("tasks")
    try:
        task_directory.mkdir(parents=True, exist_ok=True)
        run_directory = TemporaryDirectory(dir=task_directory, ignore_cleanup_errors=True)
    except OSError as error:
        raise OutputError(
            f"{task_directory}: cannot be written ({error.strerror}), and the workers need it."
        ) from error
    token = current_worker_pool.set(WorkerPool(executor, Path(run_directory.name)))
    try:
        yield
    finally:
        current_worker_pool.reset(token)
        run_directory.cleanup()


def _wait_for_future(future: "Future[R]") -> R:
    while not (future.done() or wait([future], 0.1).done):
        raise_if_cancelled()
        if worker_pool := current_worker_pool.get():
            worker_pool.check_status()
    return future.result()


def _fetch_result(future: "Future[Path]") -> Any:
    try:
        path = _wait_for_future(future)
    except Exception as error:
        if isinstance(error, BrokenExecutor | CancelledError) or type(error).__module__.startswith("distributed"):
            raise ClusterError(
                f"The workers or their scheduler were lost ({type(error).__name__}), possibly from lack of memory. "
                "Finished embeddings and epochs are kept: run again to resume."
            ) from error
        raise
    result = pickle.loads(path.read_bytes())
    path.unlink()
    return result


def map_on_executor(method: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on the current executor, if any. `method.__self__` is sent once, so it should hold the shared data."""
    pending: deque[Future[Path]] = deque()
    try:
        for item in items:
            raise_if_cancelled()
            if (worker_pool := current_worker_pool.get()) is None:
                yield method(item)
                continue
            pending.append(worker_pool.submit_task(method, item))
            if len(pending) > _MAX_PENDING_TASKS:
                yield _fetch_result(pending.popleft())
        while pending:
            yield _fetch_result(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


@contextmanager
def map_concurrently(function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[Iterator[R]]:
    """A `map` whose calls start at once in threads. Leaving the context cancels those that have not finished."""
    cancel_event = threading.Event()
    with track_progress(None, cancel_event):
        function = bind_pool_context(function)
    with single_threaded_blas, ThreadPoolExecutor(thread_count) as threads:
        try:
            yield map(_wait_for_future, [threads.submit(function, item) for item in items])
        finally:
            cancel_event.set()
