"""Standard streams whose failure does not abort the command."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


class GuardedStream:
    """A text stream that stores its first write error in `error` and discards later output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            # The interpreter flushes the buffer again at exit, and a second failure would set exit status 120.
            with suppress(OSError), open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self._stream.fileno())

    def write(self, text: str) -> int:
        with self._record_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._record_error():
            self._stream.flush()


@contextmanager
def wrap_standard_streams() -> Iterator[GuardedStream]:
    """Replace `sys.stdout` and `sys.stderr` with guarded streams, and yield the one for `sys.stdout`."""
    with ExitStack() as stack:
        # A closed stream is None. The null device also occupies its descriptor, so that native code cannot log
        # into a data file that was given descriptor 1 or 2.
        stdout, stderr = (
            GuardedStream(stream or stack.enter_context(open(os.devnull, "w", encoding="utf-8")))  # noqa: PTH123
            for stream in (sys.stdout, sys.stderr)
        )
        stack.callback(stderr.flush)
        stack.callback(stdout.flush)
        with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
            yield stdout
