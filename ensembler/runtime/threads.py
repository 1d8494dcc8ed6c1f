"""Parallel maps on this machine's cores."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cached_property
from typing import ParamSpec, TypeAlias, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ensembler.data.pool import Array
from ensembler.runtime.device import use_selected_device

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
BackgroundRunner: TypeAlias = Callable[[Callable[[], None]], None]

_CHUNK_VALUE_COUNT = 2**17
"""The number of values that fit one core's cache, together with their intermediate arrays."""
_MIN_THREADED_VALUES = 2**20
"""Operations on a smaller pool are so short that threads lose more by passing the GIL than they gain."""
_is_pool_thread: ContextVar[bool] = ContextVar("is_pool_thread", default=False)
model_loading_lock = threading.RLock()
"""Serializes loading models, which may modify a model that they share, or enter one import cycle from two threads."""


class _BlasLimit:
    """Limits BLAS to one thread while any of our pools runs. The limit is process-wide, so its users are counted."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._limits = threading.Lock(), 0, ExitStack()

    @cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._limits.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._limits.close()


single_threaded_blas = _BlasLimit()
"""For many small products. BLAS threads wait for each other, which takes ten times as long on a busy machine."""


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def bind_context(function: Callable[P, R]) -> Callable[P, R]:
    """Bind `function` to this thread's device, executor and progress callback, for calls from other threads."""
    context = copy_context()

    def call_on_device(*args: P.args, **kwargs: P.kwargs) -> R:
        with use_selected_device():
            return function(*args, **kwargs)

    return lambda *args, **kwargs: context.copy().run(call_on_device, *args, **kwargs)


def bind_pool_context(function: Callable[[T], R]) -> Callable[[T], R]:
    """Like `bind_context`, for the threads of a pool. In them, `map_in_threads` runs serially."""

    def call_in_pool(item: T) -> R:
        _is_pool_thread.set(True)
        return function(item)

    return bind_context(call_in_pool)


@contextmanager
def open_background_runner() -> Iterator[BackgroundRunner]:
    """Yield a function that waits for its previous task, raises that task's error, and starts the given one."""
    pending: list[Future[None]] = []

    def wait_for_task() -> None:
        if pending:
            pending.pop().result()

    def start_task(task: Callable[[], None]) -> None:
        wait_for_task()
        pending.append(thread.submit(bind_context(task)))

    with ThreadPoolExecutor(1) as thread:
        yield start_task
        wait_for_task()


def map_with_prefetch(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `Executor.map`, but with a bounded number of results prefetched."""
    if isinstance(items, Sized) and len(items) < 2:  # Starting a thread would add to a request's latency.
        yield from map(function, items)
        return
    thread_count, function = count_cpus(), bind_context(function)
    threads = ThreadPoolExecutor(thread_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > 4 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], value_count: float = math.inf) -> list[R]:
    """Map `function` over many short `items` in threads. NumPy and XLA's single-core kernels release the GIL.

    Pools never nest: within `function`, BLAS has one thread, and this map runs serially. If the arrays that `function`
    works on have a small `value_count`, no thread is started at all.
    """
    items = list(items)
    thread_count = min(len(items), count_cpus(), 8)
    if value_count < _MIN_THREADED_VALUES:
        return list(map(bind_pool_context(function), items))
    if thread_count < 2 or _is_pool_thread.get():
        return [function(item) for item in items]
    chunk_size = -(-len(items) // (4 * thread_count))  # Submitting an item can cost more than computing it.

    @bind_pool_context
    def map_chunk(start: int) -> list[R]:
        return [function(item) for item in items[start : start + chunk_size]]

    with single_threaded_blas, ThreadPoolExecutor(thread_count) as threads:
        return [result for results in threads.map(map_chunk, range(0, len(items), chunk_size)) for result in results]


def map_row_chunks(function: Callable[..., Array], *arrays: Array) -> Array:
    """Compute a row-wise `function(*arrays)`, splitting long arrays into chunks that run in parallel."""
    row_count = len(arrays[0])
    chunk_size = max(1, _CHUNK_VALUE_COUNT * row_count // max(1, arrays[0].size))
    if row_count <= 2 * chunk_size:
        return function(*arrays)
    first_row = function(*(array[:1] for array in arrays))
    output = np.empty((row_count, *first_row.shape[1:]), first_row.dtype)

    def fill_chunk(start: int) -> None:
        output[start : start + chunk_size] = function(*(array[start : start + chunk_size] for array in arrays))

    map_in_threads(fill_chunk, range(0, row_count, chunk_size))
    return output
