"""Subprocesses for work that holds the GIL too long to scale in threads, such as decoding images.

Unlike `multiprocessing`, they neither fork, which is unsafe after JAX starts, nor import the caller's `__main__`.
"""

import operator
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from ensembler.errors import ResourceError
from ensembler.runtime.threads import count_cpus

Invoker: TypeAlias = Callable[..., Any]
"""`invoke(function, *args)` returns `function(*args)`. The function, its arguments and its result must be picklable."""

MIN_SUBPROCESS_CPUS, MIN_SUBPROCESS_ITEMS = 6, 2048
"""With fewer cores the GIL is not the bottleneck, and with fewer items starting Python costs more than it saves."""
_PIPE_BYTES = 2**18
"""Each read reacquires the GIL, so a larger pipe reduces contention."""


@contextmanager
def open_invoker(item_count: int) -> Iterator[Invoker]:
    """Yield a thread-safe `Invoker` that runs each concurrent call in its own subprocess, if `item_count` is large."""
    if count_cpus() < MIN_SUBPROCESS_CPUS or item_count < MIN_SUBPROCESS_ITEMS:
        yield operator.call
        return
    workers: list[Any] = []
    idle_workers: list[Any] = []

    def call_in_worker(function: Callable[..., Any], *args: Any) -> Any:
        try:
            worker = idle_workers.pop()
        except IndexError:
            workers.append(worker := _start_worker())
        try:
            _send_message((function, args), worker.stdin)
            result, error = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as cause:
            raise ResourceError(
                f"A subprocess exited with status {worker.wait()} in {function.__name__}. Memory may be exhausted."
            ) from cause
        idle_workers.append(worker)
        if error:
            raise error
        return result

    try:
        yield call_in_worker
    finally:
        for worker in workers:
            with suppress(BrokenPipeError), worker:
                worker.kill()


def _start_worker() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        pipesize=_PIPE_BYTES,
        start_new_session=True,  # Ctrl-C goes only to the parent, which then kills the workers.
    )


def _send_message(message: Any, stream: Any) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def _handle_requests() -> None:
    """Serve until the parent closes the pipes."""
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            try:
                response: tuple[Any, Exception | None] = function(*args), None
            except Exception as error:
                response = None, error
            _send_message(response, output)


if __name__ == "__main__":
    _handle_requests()
