"""Loads compiled Keras networks and views from the cache, and imports Keras only to build those that it lacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ensembler.cache import private_objects
from ensembler.data.pool import Array
from ensembler.runtime import device
from ensembler.runtime.threads import model_loading_lock
from ensembler.utils import hashing
from ensembler.vision.base import Tensor, View
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.networks import executable_cache
from ensembler.vision.networks.checkpoints import Checkpoint

if TYPE_CHECKING:
    from ensembler.vision.networks.compilation import CompiledNetwork


class NetworkLoader:
    """One Keras network. With `caches_weights`, its weights are cached on disk too, in the executable's layout."""

    def __init__(self, candidate: ImageCandidate, caches_weights: bool) -> None:
        self._candidate, self._caches_weights = candidate, caches_weights
        self._lock = threading.Lock()
        self._network: CompiledNetwork | None = None
        self._executables: dict[int, Any] = {}

    @cached_property
    def _key(self) -> str:
        return executable_cache.compute_network_key(self._candidate)

    def load_function(self, batch_size: int, checkpoint: Checkpoint | None) -> Callable[[Tensor], Tensor]:
        """Return a function from `batch_size` float32 images to their flat outputs."""
        with self._lock:
            if not self._caches_weights:
                return self._build_function(batch_size, checkpoint)
            weights_key = hashing.hash_json(self._key, "weights", checkpoint and checkpoint.digest)
            weights = private_objects.read_object(weights_key)
            if weights is not None and (executable := self._load_executable(batch_size)):
                return partial(executable, jax.device_put(weights, device.get_current_device()))
            function = self._build_function(batch_size, checkpoint)
            if weights is None and isinstance(function, partial):  # Other Keras backends have no executable.
                private_objects.write_object(weights_key, jax.device_get(function.args[0]))
            return function

    def _load_executable(self, batch_size: int) -> Any:
        if not self._executables.get(batch_size):
            shape = (batch_size, *self._candidate.size, 3)
            self._executables[batch_size] = executable_cache.load_executable(self._key, shape)
        return self._executables[batch_size]

    def _build_function(self, batch_size: int, checkpoint: Checkpoint | None) -> Callable[[Tensor], Tensor]:
        if self._network is None:
            with model_loading_lock:
                from ensembler.vision.networks.compilation import CompiledNetwork

                self._network = CompiledNetwork(self._candidate)
        return self._network.make_predict_function(batch_size, checkpoint)


def load_view_function(views: Sequence[View], shape: tuple[int, ...]) -> Callable[[Array], Tensor]:
    """Return a function from uint8 images of `shape` to a network's float32 inputs."""
    if not views and device.is_cpu_device():
        return lambda images: images.astype(np.float32)
    if executable := executable_cache.load_executable(executable_cache.compute_view_key(views), shape):
        return executable
    with model_loading_lock:
        from ensembler.vision.networks.compilation import compile_views
    return compile_views(views, shape)
