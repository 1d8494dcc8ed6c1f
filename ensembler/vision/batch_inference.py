"""Batched inference on images. This code may run on a worker, and writes no files."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from statistics import median
from typing import TypeAlias

import numpy as np

from ensembler.data.pool import Array
from ensembler.runtime.memory_errors import translate_memory_errors
from ensembler.runtime.subprocesses import Invoker, open_invoker
from ensembler.runtime.threads import count_cpus, map_with_prefetch
from ensembler.vision.candidate_functions import CandidateFunction, FunctionLoader, choose_block_size
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.decoding import decode_image
from ensembler.vision.encoder import Encoder
from ensembler.vision.image_batches import load_image_batches
from ensembler.vision.image_files import ImageFiles
from ensembler.vision.networks.checkpoints import Checkpoint
from ensembler.vision.resizing import resize_image

_OUT_OF_MEMORY_HINT = "Use smaller views. Finished work is cached."
_TIMED_IMAGE_COUNT = 3
"""A cost is the median over this many images, which discards the slow first call of a network."""
_MIN_PROFILE_SECONDS = 0.05
"""A shorter timing is dominated by starting threads, so it is repeated with more rows."""

OutputBatch: TypeAlias = tuple[int, int, Array]
"""The task index, the start row, and the outputs `(rows, width)`."""


@dataclass(frozen=True)
class InferenceTask:
    """One candidate on one image set, with one fold's checkpoint if the candidate is trained."""

    candidate: ImageCandidate
    images: ImageFiles
    checkpoint: Checkpoint | None = None

    @property
    def pixel_count(self) -> int:
        return self.candidate.frame.height * self.candidate.frame.width


@dataclass(frozen=True)
class InferenceChunk:
    """Tasks with the same images and fold. `start_rows` maps each task's index to its first row."""

    start_rows: dict[int, int]
    stop_row: int


@dataclass(frozen=True)
class NetworkProfile:
    output_width: int
    setup_seconds: float
    """The time to build and compile the network."""
    seconds_per_pixel: float
    """The inverse of the throughput with every core busy."""


def _time_call(function: Callable[..., object], *args: object) -> float:
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


def _iter_timed_images(task: InferenceTask) -> Iterator[tuple[Array, float]]:
    """Yield evenly spaced images as `(1, height, width, 3)`, each with the seconds to decode and resize it."""
    images = task.images
    for row in np.linspace(0, len(images) - 1, _TIMED_IMAGE_COUNT, dtype=int):
        start_time = time.perf_counter()
        image = decode_image(images.paths[row], images.digests[row], images.pixel_format)
        yield resize_image(image, task.candidate.frame)[None], time.perf_counter() - start_time


def measure_decoding_seconds(task: InferenceTask) -> float:
    return median(seconds for _, seconds in _iter_timed_images(task))


def _measure_throughput(function: CandidateFunction, setup_seconds: float) -> NetworkProfile:
    def make_pixels(row_count: int) -> Array:
        return np.random.default_rng(0).integers(0, 256, (row_count, *function.candidate.size, 3), np.uint8)

    pixels = make_pixels(function.batch_size)
    output_width = function.compute_outputs(pixels).shape[1]
    while True:
        seconds = _time_call(list, map_with_prefetch(function.compute_outputs, [pixels] * count_cpus()))
        if seconds >= _MIN_PROFILE_SECONDS or len(pixels) >= function.block_size:
            return NetworkProfile(output_width, setup_seconds, seconds / (count_cpus() * pixels[..., 0].size))
        pixels = make_pixels(4 * len(pixels))


class Embedder:
    """Runs chunks, and keeps the networks of the last chunk for the next."""

    def __init__(self, tasks: Sequence[InferenceTask]) -> None:
        self.tasks = tasks
        self._loader = FunctionLoader()
        self._used_network_keys: set[object] = set()

    def _evict_other_networks(self, tasks: Sequence[InferenceTask]) -> None:
        """A network that was profiled but not yet used stays built."""
        network_keys: set[object] = {task.candidate.network_key for task in tasks}
        self._loader.release_weights([(task.candidate, task.checkpoint) for task in tasks])
        self._loader.release_networks(self._used_network_keys - network_keys)
        self._used_network_keys = network_keys

    def _load_function(self, task: InferenceTask) -> CandidateFunction:
        return self._loader.load_function(task.candidate, task.checkpoint, is_batched=True)

    def profile_networks(self, indices: Sequence[int]) -> list[NetworkProfile]:
        """Compile the tasks' networks concurrently, then time them one by one."""
        tasks = [self.tasks[index] for index in indices]
        self._loader.release_weights([])
        if not all(isinstance(task.candidate.backbone, Encoder) for task in tasks):
            import_module("ensembler.vision.networks.compilation")  # Importing Keras is no part of a network's time.
        with translate_memory_errors(_OUT_OF_MEMORY_HINT):
            setup_seconds = list(map_with_prefetch(partial(_time_call, self._load_function), tasks))
            return list(map(_measure_throughput, map(self._load_function, tasks), setup_seconds))

    def measure_cost(self, index: int) -> float:
        """Return the milliseconds to decode one image and run the task's candidate on it, in all of its folds.

        An accelerator is not given a second program to compile: there, one image's part of a batch is measured.
        """
        task = self.tasks[index]
        if task.candidate.network_key not in self._used_network_keys:
            self._evict_other_networks([task])
        if not (function := self._load_function(task)).is_on_accelerator:
            function = self._loader.load_function(task.candidate, task.checkpoint, is_batched=False)
        call_count = max(1, len(task.candidate.checkpoints)) / function.batch_size
        seconds = median(
            decoding_seconds + call_count * _time_call(function.compute_outputs, pixels)
            for pixels, decoding_seconds in _iter_timed_images(task)
        )
        return float(f"{1000 * seconds:.3g}")

    def embed_chunk(self, chunk: InferenceChunk) -> list[list[OutputBatch]]:
        return list(self.stream_chunk(chunk))

    def load_chunk(self, chunk: InferenceChunk) -> dict[int, CandidateFunction]:
        """Return each task's function by index, building and compiling those that are not loaded."""
        tasks = [self.tasks[index] for index in chunk.start_rows]
        self._evict_other_networks(tasks)
        with translate_memory_errors(_OUT_OF_MEMORY_HINT):
            # Views of one network would wait for each other, so distinct networks are compiled first.
            list(map_with_prefetch(self._load_function, {task.candidate.network_key: task for task in tasks}.values()))
            return dict(zip(chunk.start_rows, map_with_prefetch(self._load_function, tasks), strict=True))

    def stream_chunk(self, chunk: InferenceChunk) -> Iterator[list[OutputBatch]]:
        """Yield outputs block by block. Each thread handles a whole block, so decoding overlaps with inference."""
        functions = self.load_chunk(chunk)
        with translate_memory_errors(_OUT_OF_MEMORY_HINT):
            block_size = choose_block_size(functions.values())
            starts = range(min(chunk.start_rows.values()), chunk.stop_row, block_size)
            with open_invoker(len(starts) * block_size) as invoke:
                embed_block = partial(self._embed_block, invoke, chunk, functions, block_size)
                yield from map_with_prefetch(embed_block, starts)

    def _embed_block(
        self,
        invoke: Invoker,
        chunk: InferenceChunk,
        functions: dict[int, CandidateFunction],
        block_size: int,
        start: int,
    ) -> list[OutputBatch]:
        """Decode each image once, resize it once per size, and embed every view."""
        pending = {
            index: self.tasks[index].candidate
            for index, start_row in chunk.start_rows.items()
            if start_row < start + block_size
        }
        images = self.tasks[next(iter(pending))].images.select_rows(
            range(start, min(start + block_size, chunk.stop_row))
        )
        formats = {(candidate.frame, candidate.epoch) for candidate in pending.values()}
        pixels = invoke(load_image_batches, images, formats, len(images))
        return [
            (
                index,
                start,
                functions[index].compute_finite_outputs(pixels[candidate.frame, candidate.epoch], images.paths),
            )
            for index, candidate in pending.items()
        ]
