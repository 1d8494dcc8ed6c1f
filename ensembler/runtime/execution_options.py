"""Options that control how a run executes and do not affect its result."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

from ensembler.runtime.dask_cluster import use_cluster
from ensembler.runtime.device import use_device
from ensembler.runtime.executor import use_executor
from ensembler.runtime.progress import ProgressCallback, raise_if_cancelled, track_progress


@dataclass(frozen=True)
class ExecutionOptions:
    progress: ProgressCallback | None = None
    cancel: Event | None = None
    executor: Executor | None = None
    """Overrides the recipe's cluster."""

    @contextmanager
    def enable_context(self, device: str, cluster: str | None) -> Iterator[None]:
        executor_context = use_cluster(cluster) if cluster and not self.executor else use_executor(self.executor)
        with track_progress(self.progress, self.cancel), use_device(device), executor_context:
            raise_if_cancelled()
            yield
