"""Candidates as thread-safe functions from resized pixels to outputs, for Keras networks and encoders alike."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import InputError, PluginError
from ensembler.runtime import device
from ensembler.runtime.threads import model_loading_lock
from ensembler.utils.once_cache import OnceCache
from ensembler.vision.base import Tensor
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.encoder import Encoder
from ensembler.vision.networks.batch_sizes import choose_batch_size
from ensembler.vision.networks.checkpoints import Checkpoint

ArrayFunction: TypeAlias = Callable[[Array], Tensor]

_MIN_BLOCK_SIZE = 4
"""Small blocks balance the threads' load, and each block has an overhead."""
_ENCODER_BLOCK_SIZE = 16


@dataclass(frozen=True)
class CandidateFunction:
    """A candidate's views and network, with one fold's weights if it is trained."""

    candidate: ImageCandidate
    compute_outputs: Callable[[Array], Array]
    """From any number of uint8 images `(rows, height, width, 3)` to float32 `(rows, width)`."""
    block_size: int
    """The number of rows for one call that gives full throughput. A power of two."""
    batch_size: int = 1
    """The rows are padded to a multiple of this."""
    is_on_accelerator: bool = False

    def compute_finite_outputs(self, pixels: Array, origins: Sequence[object]) -> Array:
        """`origins` names each image in the error for a non-finite output."""
        outputs = self.compute_outputs(pixels)
        if not (is_finite := np.isfinite(outputs).all(axis=1)).all():
            raise InputError(
                f"{self.candidate.name} returned NaN or infinite features for {origins[int(is_finite.argmin())]}. "
                "Check its weights and its preprocessing."
            )
        return outputs


def choose_block_size(functions: Iterable[CandidateFunction]) -> int:
    """Return the number of images that one thread decodes at a time, a multiple of every function's batch size."""
    return max(function.block_size for function in functions)


def _map_batches(function: ArrayFunction, batch_size: int, pixels: Array) -> Array:
    """Apply a `function` that accepts only `batch_size` rows. The last batch is zero-padded."""
    row_count, outputs = len(pixels), []
    if padding_count := -row_count % batch_size:
        pixels = np.concatenate([pixels, np.zeros((padding_count, *pixels.shape[1:]), pixels.dtype)])
    for start in range(0, row_count, batch_size):
        outputs.append(np.asarray(function(pixels[start : start + batch_size]), np.float32))
    return np.concatenate(outputs)[:row_count]


class FunctionLoader:
    """Loads each network, each fold's weights and each view once. It is thread-safe, and its pickle is empty."""

    def __init__(self, caches_weights: bool = False) -> None:
        """With `caches_weights`, a later process loads the Keras networks from disk without building them."""
        self._caches_weights = caches_weights
        self._networks: OnceCache[object, Any] = OnceCache()
        self._bound_networks: OnceCache[tuple[object, Checkpoint | None, int], ArrayFunction] = OnceCache()
        self._views: OnceCache[object, ArrayFunction] = OnceCache()

    def load_function(
        self, candidate: ImageCandidate, checkpoint: Checkpoint | None, is_batched: bool
    ) -> CandidateFunction:
        """Return a function that has the best throughput if `is_batched`, or else the best latency for one image."""
        if isinstance(candidate.backbone, Encoder):
            return self._load_encoder_function(candidate, candidate.backbone)
        from ensembler.vision.networks.loading import NetworkLoader

        key, batch_size = candidate.network_key, choose_batch_size(prod(candidate.size)) if is_batched else 1
        loader = self._networks.get_value(key, partial(NetworkLoader, candidate, self._caches_weights))
        run_network = self._bound_networks.get_value(
            (key, checkpoint, batch_size), partial(loader.load_function, batch_size, checkpoint)
        )
        apply_views = self._load_view_function(candidate, batch_size)
        compute_outputs = partial(_map_batches, lambda pixels: run_network(apply_views(pixels)), batch_size)
        return CandidateFunction(
            candidate, compute_outputs, max(_MIN_BLOCK_SIZE, batch_size), batch_size, not device.is_cpu_device()
        )

    def _load_encoder_function(self, candidate: ImageCandidate, encoder: Encoder) -> CandidateFunction:
        """Without views, neither JAX nor Keras is imported."""

        def load_encoder() -> ArrayFunction:
            with model_loading_lock:
                return encoder.load_image_function(*candidate.size)

        encode = self._networks.get_value(candidate.network_key, load_encoder)
        apply_views = self._load_view_function(candidate, 1) if candidate.changes else None

        def compute_outputs(pixels: Array) -> Array:
            images = _map_batches(apply_views, 1, pixels) if apply_views else pixels.astype(np.float32)
            features = np.array(encode(images), np.float32)
            if features.ndim != 2 or len(features) != len(pixels) or not features.size:
                raise PluginError(
                    f"{candidate.name} returned the shape {features.shape} for images of shape {pixels.shape}, "
                    f"expected ({len(pixels)}, features)."
                )
            return features

        return CandidateFunction(candidate, compute_outputs, _ENCODER_BLOCK_SIZE)

    def _load_view_function(self, candidate: ImageCandidate, batch_size: int) -> ArrayFunction:
        from ensembler.vision.networks.loading import load_view_function

        arguments = candidate.changes, (batch_size, *candidate.size, 3)
        return self._views.get_value(arguments, partial(load_view_function, *arguments))

    def release_weights(self, kept: Iterable[tuple[ImageCandidate, Checkpoint | None]]) -> None:
        """Free the compiled functions' copies of the weights, except those of `kept`."""
        kept_keys = {(candidate.network_key, checkpoint) for candidate, checkpoint in kept}
        self._bound_networks.remove_keys(lambda key: key[:2] not in kept_keys)

    def release_networks(self, network_keys: Collection[object]) -> None:
        if network_keys:
            self._networks.remove_keys(network_keys.__contains__)
            self._views = OnceCache()
            gc.collect()  # A Keras model has reference cycles, so only a full collection frees its weights.
