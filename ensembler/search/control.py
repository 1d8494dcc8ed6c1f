"""The time limit, Ctrl-C and progress of one search."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class SearchControl:
    """The stop conditions and progress callback that a search shares with its nested searches."""

    deadline: float = math.inf
    """A value of `time.perf_counter`."""
    on_step: Callable[[], None] = lambda: None
    is_interrupted: bool = False
    has_timed_out: bool = False
    has_screened: bool = False
    """Whether any step skipped trials heuristically."""

    def poll_stop_reason(self) -> str | None:
        """Check the deadline and return `stop_reason`. Call it only if work remains, since it records a timeout."""
        self.has_timed_out = time.perf_counter() > self.deadline
        return self.stop_reason

    @property
    def stop_reason(self) -> str | None:
        """The reason why the search stopped early, or None."""
        if self.is_interrupted:
            return "the search was interrupted, so this is the best ensemble found so far"
        return "the time limit was reached" if self.has_timed_out else None

    @contextmanager
    def handle_interrupt(self) -> Iterator[None]:
        """Catch and record Ctrl-C, so that the caller can return a partial result."""
        try:
            yield
        except KeyboardInterrupt:
            self.is_interrupted = True
