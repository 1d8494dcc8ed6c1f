"""Runs an ensemble's members on new images, with networks that stay loaded. It does not use the feature cache."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ensembler.cache.directory import get_cache_directory, open_scratch_file
from ensembler.cache.resumable_array import check_disk_space
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.runtime.memory_errors import translate_memory_errors
from ensembler.runtime.progress import Progress, ProgressStage, report_progress
from ensembler.runtime.subprocesses import Invoker, open_invoker
from ensembler.runtime.threads import count_cpus, map_with_prefetch
from ensembler.utils.once_cache import OnceCache
from ensembler.vision.base import ResizeSpec
from ensembler.vision.candidate_functions import CandidateFunction, FunctionLoader, choose_block_size
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.image_files import combine_image_errors, map_with_progress
from ensembler.vision.image_inputs import ImageInput
from ensembler.vision.pixel_format import PixelFormat
from ensembler.vision.resizing import resize_image

_MIN_BULK_ROWS = 256
"""From this many images, a request is validated before it starts, and may compile its networks for batches."""
_MAX_IN_MEMORY_BYTES = 2**24
"""A member's outputs above this size go to an anonymous scratch file."""


def _load_pixels(
    images: Sequence[ImageInput], frames: Collection[ResizeSpec], pixel_format: PixelFormat
) -> dict[ResizeSpec, Array]:
    """Decode each image once. Return uint8 `(rows, height, width, 3)` for each frame. This may run in a subprocess."""
    pixels = {frame: np.empty((len(images), frame.height, frame.width, 3), np.uint8) for frame in frames}
    for row, image in enumerate(images):
        decoded = image.decode_rgb(pixel_format)
        for frame, block in pixels.items():
            block[row] = resize_image(decoded, frame)
    return pixels


def _allocate_outputs(row_count: int, width: int) -> Array:
    if 4 * row_count * width <= _MAX_IN_MEMORY_BYTES:
        return np.empty((row_count, width), np.float32)
    check_disk_space([(get_cache_directory("pools"), 4 * row_count * width)], "The embeddings")
    with open_scratch_file() as file:
        return np.memmap(file, np.float32, "w+", shape=(row_count, width))


class ImagePredictor:
    """Thread-safe. Each network is loaded by the first request, and a pickle holds none of them."""

    def __init__(self, members: Sequence[ImageCandidate], pixel_format: PixelFormat) -> None:
        self._members, self._pixel_format = members, pixel_format
        self._loader = FunctionLoader(caches_weights=True)
        self._functions: OnceCache[bool, list[list[CandidateFunction]]] = OnceCache()

    def _resolve_pixel_format(self, images: Sequence[ImageInput], is_bulk: bool) -> PixelFormat:
        """Validate the images, and their range against that of the training images."""
        arguments = [(image, self._pixel_format, is_bulk) for image in images]
        results = list(map_with_progress("checking", ImageInput.measure_extrema, arguments, _are_files(images)))
        if errors := [result for result in results if isinstance(result, InputError)]:
            raise combine_image_errors(errors)
        extrema = {image.origin: result for image, result in zip(images, results, strict=True) if result}
        return self._pixel_format.validate_range(extrema)  # type: ignore[arg-type]

    def _load_functions(self, is_batched: bool) -> list[list[CandidateFunction]]:
        """Return each member's functions: one, or one per fold."""

        def load_member(member: ImageCandidate) -> list[CandidateFunction]:
            return [self._loader.load_function(member, fold, is_batched) for fold in member.checkpoints or [None]]

        report_progress(Progress("building"))
        return list(map_with_prefetch(load_member, self._members))

    def _compute_block(
        self,
        invoke: Invoker,
        functions: Sequence[Sequence[CandidateFunction]],
        pixel_format: PixelFormat,
        images: Sequence[ImageInput],
    ) -> list[Array]:
        pixels = invoke(_load_pixels, images, {member.frame for member in self._members}, pixel_format)
        origins = [image.origin for image in images]
        return [
            np.array([fold.compute_finite_outputs(pixels[member.frame], origins) for fold in folds], float).mean(axis=0)
            for member, folds in zip(self._members, functions, strict=True)
        ]

    def compute_outputs(self, images: Sequence[ImageInput]) -> list[Array]:
        """Return each member's float32 `(rows, width)`: its embeddings, or its predictions averaged over its folds."""
        row_count, is_bulk = len(images), len(images) >= _MIN_BULK_ROWS
        pixel_format = self._resolve_pixel_format(images, is_bulk)
        with (
            translate_memory_errors("Predict on a machine with more memory."),
            open_invoker(row_count if _are_files(images) else 0) as invoke,
        ):
            functions = self._functions.get_value(is_bulk, partial(self._load_functions, is_bulk))
            block_size = choose_block_size(folds[0] for folds in functions)
            if not is_bulk:  # A short request is spread over all the cores.
                block_size = min(block_size, -(-row_count // count_cpus()))
            starts = range(0, row_count, block_size)
            blocks = [images[start : start + block_size] for start in starts]
            results = map_with_prefetch(partial(self._compute_block, invoke, functions, pixel_format), blocks)
            stage: ProgressStage = "predicting" if self._members[0].checkpoints else "embedding"
            report_progress(Progress(stage, 0, row_count))
            outputs: list[Array] = []
            for start, result in zip(starts, results, strict=True):
                outputs = outputs or [_allocate_outputs(row_count, values.shape[1]) for values in result]
                for output, values in zip(outputs, result, strict=True):
                    output[start : start + block_size] = values
                report_progress(Progress(stage, start + len(result[0]), row_count))
        return outputs


def _are_files(images: Sequence[ImageInput]) -> bool:
    """Only files are decoded in subprocesses: other images would be copied there, and PIL's lose their file."""
    return all(isinstance(image.content, Path) for image in images)
