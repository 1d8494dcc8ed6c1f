"""Progress reporting and cancellation."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event
from typing import Literal, TypeAlias

from ensembler.errors import Cancelled

ProgressStage: TypeAlias = Literal[
    "reading", "checking", "building", "embedding", "training", "predicting", "searching"
]

log = logging.getLogger("ensembler")

_PRIOR_FRACTION = 0.1
"""An estimate counts as a measurement of this fraction of the work, which damps the first, noisy measurements."""


@dataclass(frozen=True)
class Progress:
    """The progress of one stage: `done` of `total` images, pixels, batches or searches, weighted by time."""

    stage: ProgressStage
    done: int = 0
    total: int = 0
    steps: int = 0
    """While searching: the steps started so far, in the final search and in the cross-validation folds."""
    plan: str | None = None
    """Set once before a long computation on images: a description of the work and the resources that it needs."""
    seconds_left: float | None = None
    """The estimated time to finish the stage, if a better one is known than the ratio gives."""


@dataclass
class TimeEstimate:
    """The expected seconds of some work, corrected by how long its finished part really took."""

    total_seconds: float
    expected_seconds: float = 0.0
    """For the finished part."""
    actual_seconds: float = 0.0

    @property
    def seconds_left(self) -> float:
        prior_seconds = _PRIOR_FRACTION * self.total_seconds
        slowdown = (self.actual_seconds + prior_seconds) / ((self.expected_seconds + prior_seconds) or 1)
        return max(0.0, self.total_seconds - self.expected_seconds) * slowdown


ProgressCallback: TypeAlias = Callable[[Progress], object]

_progress_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)
_cancel_events: ContextVar[tuple[Event, ...]] = ContextVar("cancel_events", default=())


@contextmanager
def track_progress(callback: ProgressCallback | None, cancel: Event | None = None) -> Iterator[None]:
    """Within this context, report progress to `callback`, and raise `Cancelled` soon after `cancel` is set."""
    callback_token = _progress_callback.set(callback or _progress_callback.get())
    events_token = _cancel_events.set((*_cancel_events.get(), cancel) if cancel else _cancel_events.get())
    try:
        yield
    finally:
        _cancel_events.reset(events_token)
        _progress_callback.reset(callback_token)


def raise_if_cancelled() -> None:
    if any(event.is_set() for event in _cancel_events.get()):
        raise Cancelled("The run was cancelled.")


def report_progress(progress: Progress) -> None:
    if progress.plan:
        log.info("%s", progress.plan)
    if callback := _progress_callback.get():
        callback(progress)
    raise_if_cancelled()
