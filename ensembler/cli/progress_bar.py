"""Progress on standard error: a bar on a terminal, and otherwise periodic lines during long image jobs."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from ensembler.cli import output
from ensembler.runtime.progress import Progress, track_progress

_STAGE_TITLES = {"reading": "Reading images", "checking": "Checking images", "building": "Building networks"}
_TIMED_STAGES = ("embedding", "training", "predicting")
_SECONDS_BETWEEN_LINES = 30


class _ProgressDisplay:
    def __init__(self, bar: Any) -> None:
        self.bar = bar
        self.task_id = bar and bar.add_task("Reading", total=None, time_left="")
        self.start_time = self.last_print_time = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        now, time_left = time.monotonic(), ""
        stage, done, total = _STAGE_TITLES.get(progress.stage, progress.stage.title()), progress.done, progress.total
        if progress.plan:
            output.print_text(progress.plan, sys.stderr)
        if not done:
            self.start_time = self.last_print_time = now
        if progress.stage == "searching":
            stage = f"{f'Cross-validation fold {done} of {total - 1}' if done else stage}, step {progress.steps}"
        elif done and progress.stage in _TIMED_STAGES:
            if (seconds_left := progress.seconds_left) is None:
                seconds_left = (now - self.start_time) * (total / done - 1)
            time_left = f"{timedelta(seconds=round(seconds_left))} left"
        if self.bar:  # The total is never reached, or the clock would stop.
            self.bar.update(
                self.task_id, description=stage, completed=done, total=total * 1.001 or None, time_left=time_left
            )
        elif done < total and time_left and now - self.last_print_time > _SECONDS_BETWEEN_LINES:
            self.last_print_time = now
            output.print_text(f"{stage}: {done / total:.0%}, {time_left}", sys.stderr)


@contextmanager
def show_progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        with track_progress(_ProgressDisplay(None)):
            yield
        return
    from rich import progress
    from rich.console import Console

    title, time_left = progress.TextColumn("{task.description}"), progress.TextColumn("{task.fields[time_left]}")
    columns = (title, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn(), time_left)
    with (
        progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar,
        track_progress(_ProgressDisplay(bar)),
    ):
        yield
