"""Computes and caches the candidates' embeddings or predictions. Keras is loaded only on a cache miss."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from ensembler.cache.directory import mark_as_used
from ensembler.cache.resumable_array import CacheEntry, MappedArrays, VisionCache, check_disk_space, format_byte_size
from ensembler.data.pool import Array
from ensembler.runtime.executor import current_worker_pool, map_on_executor
from ensembler.runtime.progress import Progress, ProgressStage, TimeEstimate, report_progress
from ensembler.runtime.threads import count_cpus
from ensembler.utils import hashing
from ensembler.utils.messages import pluralize
from ensembler.vision.batch_inference import (
    Embedder,
    InferenceChunk,
    InferenceTask,
    NetworkProfile,
    OutputBatch,
    measure_decoding_seconds,
)
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.image_files import ImageFiles, validate_images
from ensembler.vision.pixel_format import DEFAULT_PIXEL_FORMAT

_FEATURE_CACHE_VERSION = 2
"""Part of every cache key. Increment it when a change to decoding or to a built-in network alters features."""
_MAX_NETWORKS_PER_CHUNK = 4
"""A chunk's networks share each decoded image. A higher limit decodes less often but uses more memory."""
_MAX_VIEWS_PER_CHUNK = 64
_CHUNK_PIXEL_RANGE = (128 * 224**2, 2048 * 224**2)
"""Bounds on the pixels per remote chunk. Chunks are large, because every worker must compile their networks."""
_CHUNK_ROW_MULTIPLE = 64
"""A multiple of every batch size, so that only the last chunk has a padded batch."""


def get_cache_entries(tasks: Sequence[InferenceTask], cache: VisionCache) -> list[CacheEntry]:
    backbones = {id(task.candidate.backbone): task.candidate.backbone for task in tasks}
    backbone_keys = {key: backbone.fingerprint() for key, backbone in backbones.items()}
    views = {id(view): view for task in tasks for view in task.candidate.changes}
    view_keys = {key: view.fingerprint() for key, view in views.items()}

    def get_entry(task: InferenceTask) -> CacheEntry:
        candidate, train = task.candidate, task.candidate.backbone.train
        output, epoch = candidate.output, candidate.epoch
        view_key = (*candidate.frame.cache_key, [view_keys[id(view)] for view in candidate.changes])
        checkpoint_key = task.checkpoint and (task.checkpoint.digest, output and (output.width, output.link))
        epoch_key = train and epoch and (epoch.augment.model_dump(), epoch.seed, epoch.epoch_index, train.layers)
        key = hashing.hash_json(
            _FEATURE_CACHE_VERSION,
            task.images.cache_key,
            backbone_keys[id(candidate.backbone)],
            view_key,
            checkpoint_key,
            epoch_key,
        )
        return cache.get_entry(key, len(task.images))

    return list(map(get_entry, tasks))


class InferenceJob:
    """Inference tasks and their cache entries. The constructor profiles each needed backbone, and fails early."""

    def __init__(self, tasks: Sequence[InferenceTask], cache: VisionCache) -> None:
        self.tasks, self.entries = tasks, get_cache_entries(tasks, cache)
        self.widths = [entry.get_width() for entry in self.entries]
        self._missing_index_by_entry = missing = {
            self.entries[index]: index for index, width in enumerate(self.widths) if width is None
        }
        # The smallest view is the most likely to fail, so it comes first.
        self.missing_indices = sorted(missing.values(), key=lambda index: sorted(tasks[index].candidate.size))
        self._embedder = Embedder(tasks)
        first_task_indices = {id(tasks[index].candidate.backbone): index for index in reversed(self.missing_indices)}
        if first_task_indices:
            report_progress(Progress("building"))
        indices, group_size = (
            [*first_task_indices.values()],
            1 if current_worker_pool.get() else _MAX_NETWORKS_PER_CHUNK,
        )
        groups = [indices[start : start + group_size] for start in range(0, len(indices), group_size)]
        profiles = chain.from_iterable(map_on_executor(self._embedder.profile_networks, groups))
        self._profiles = dict(zip(first_task_indices, profiles, strict=True))
        self._profiled_network_keys = {tasks[index].candidate.network_key for index in indices}
        self.widths = [
            cached_width or self._get_profile(index).output_width for index, cached_width in enumerate(self.widths)
        ]
        self.pending_bytes = sum(
            self._get_row_bytes(index) * self._count_pending_rows(index) for index in self.missing_indices
        )
        cache.evict_entries(self.pending_bytes)

    def _get_profile(self, index: int) -> NetworkProfile:
        """A task that shares its cache entry with another backbone's task has that task's profile."""
        return self._profiles[id(self.tasks[self._missing_index_by_entry[self.entries[index]]].candidate.backbone)]

    def _get_row_bytes(self, index: int) -> int:
        return 4 * (self.widths[index] or 0)

    def _count_pending_rows(self, index: int) -> int:
        """At least 1, since writing the last row is what completes an entry."""
        entry = self.entries[index]
        return max(1, entry.row_count - entry.count_written_rows(self.widths[index] or 0))

    @property
    def total_bytes(self) -> int:
        return sum(self._get_row_bytes(index) * entry.row_count for index, entry in enumerate(self.entries))

    def _split_into_chunks(self, max_networks: int, max_pixels: int | None) -> Iterator[InferenceChunk]:
        """Group tasks by networks, fold and image set, and split each group into row ranges of about `max_pixels`."""
        network_indices: dict[object, int] = {}
        groups: dict[tuple[int, int, str], list[int]] = {}
        # Scheduling the smallest chunks last balances the workers' load.
        for index in self.missing_indices[:: -1 if max_pixels else 1]:
            task = self.tasks[index]
            network_index = network_indices.setdefault(task.candidate.network_key, len(network_indices))
            fold = task.checkpoint.fold if task.checkpoint else 0
            groups.setdefault((network_index // max_networks, fold, task.images.cache_key), []).append(index)
        for group in (groups[key] for key in sorted(groups, key=lambda key: key[:2])):
            for offset in range(0, len(group), _MAX_VIEWS_PER_CHUNK):
                indices = group[offset : offset + _MAX_VIEWS_PER_CHUNK]
                row_count = self.entries[indices[0]].row_count
                start_rows = {index: row_count - self._count_pending_rows(index) for index in indices}
                pixel_count = row_count * sum(self.tasks[index].pixel_count for index in indices)
                chunk_count = -(-pixel_count // max_pixels) if max_pixels else 1
                chunk_rows = _CHUNK_ROW_MULTIPLE * -(-row_count // (_CHUNK_ROW_MULTIPLE * chunk_count))
                for start in range(min(start_rows.values()), row_count, chunk_rows):
                    stop = min(row_count, start + chunk_rows)
                    yield InferenceChunk({i: max(row, start) for i, row in start_rows.items() if row < stop}, stop)

    def _estimate_seconds(self, chunks: Sequence[InferenceChunk]) -> tuple[dict[int, float], dict[int, float]]:
        """Return by task index the seconds for each row, and those to compile a network that it uses first.

        A network's time is taken to be proportional to the pixels. The tasks of a chunk share its decoding.
        """
        row_seconds, setup_seconds, loaded_keys = {}, {}, set(self._profiled_network_keys)
        decoding_seconds = measure_decoding_seconds(self.tasks[self.missing_indices[0]]) / count_cpus() if chunks else 0
        for chunk in chunks:
            first_users = {self.tasks[index].candidate.network_key: index for index in reversed(chunk.start_rows)}
            new_keys = first_users.keys() - loaded_keys
            loaded_keys |= new_keys
            for index in map(first_users.__getitem__, new_keys):
                setup_seconds[index] = self._get_profile(index).setup_seconds / min(len(new_keys), count_cpus())
            for index in chunk.start_rows:
                network_seconds = self._get_profile(index).seconds_per_pixel * self.tasks[index].pixel_count
                row_seconds[index] = network_seconds + decoding_seconds / len(chunk.start_rows)
        return row_seconds, setup_seconds

    def estimate_task_seconds(self) -> list[float]:
        """Return each task's part of the time that `fill_cache` takes without an executor."""
        row_seconds, setup_seconds = self._estimate_seconds([*self._split_into_chunks(_MAX_NETWORKS_PER_CHUNK, None)])
        return [
            row_seconds[index] * self._count_pending_rows(index) + setup_seconds.get(index, 0)
            if index in row_seconds
            else 0.0
            for index in range(len(self.tasks))
        ]

    def fill_cache(self, stage: ProgressStage, timed_indices: Collection[int] = ()) -> None:
        """Compute the missing rows, and time the `timed_indices` while their networks are in memory.

        The unit of progress is the estimated time of one pixel in the fastest task.
        """

        def stream_chunk(chunk: InferenceChunk) -> Iterator[list[OutputBatch]]:
            load_time = time.monotonic()
            self._embedder.load_chunk(chunk)
            setup_time.actual_seconds += time.monotonic() - load_time
            yield from self._embedder.stream_chunk(chunk)
            self.get_costs([index for index in chunk.start_rows if index in timed_indices])

        pending_rows = {index: self._count_pending_rows(index) for index in self.missing_indices}
        if worker_pool := current_worker_pool.get():
            pixel_count = sum(count * self.tasks[index].pixel_count for index, count in pending_rows.items())
            max_pixels = int(np.clip(-(-pixel_count // worker_pool.worker_count), *_CHUNK_PIXEL_RANGE))
            chunks = list(self._split_into_chunks(1, max_pixels))
            blocks = chain.from_iterable(map_on_executor(self._embedder.embed_chunk, chunks))
        else:
            chunks = list(self._split_into_chunks(_MAX_NETWORKS_PER_CHUNK, None))
            blocks = chain.from_iterable(map(stream_chunk, chunks))
        row_seconds, setup_seconds = self._estimate_seconds(chunks)
        pixel_rate = max((self.tasks[index].pixel_count / row_seconds[index] for index in row_seconds), default=0)
        setup_time = TimeEstimate(sum(setup_seconds.values()))
        row_time = TimeEstimate(sum(row_seconds[index] * count for index, count in pending_rows.items()))
        start_time = time.monotonic()
        if total := round(pixel_rate * (setup_time.total_seconds + row_time.total_seconds)):
            report_progress(Progress(stage, 0, total))
        for block in blocks:
            for index, start, features in block:
                self.entries[index].write_rows(start, features)
                setup_time.expected_seconds += setup_seconds.pop(index, 0)
                row_time.expected_seconds += len(features) * row_seconds[index]
            row_time.actual_seconds = time.monotonic() - start_time - setup_time.actual_seconds
            done = round(pixel_rate * (setup_time.expected_seconds + row_time.expected_seconds))
            seconds_left = None if worker_pool else setup_time.seconds_left + row_time.seconds_left
            report_progress(Progress(stage, min(done, total), total, seconds_left=seconds_left))

    def get_costs(self, indices: Sequence[int]) -> list[float]:
        """Return the milliseconds for one row of each task's candidate. They are cached beside its features."""
        return _get_costs(self._embedder, self.entries, indices)


def _get_costs(embedder: Embedder, entries: Sequence[CacheEntry], indices: Sequence[int]) -> list[float]:
    costs, paths = {}, {index: entries[index].path.with_suffix(".cost") for index in indices}
    for index, path in paths.items():
        with suppress(OSError, ValueError):
            costs[index] = float(path.read_text())
            mark_as_used(path)
    missing_indices = sorted(paths.keys() - costs.keys(), key=lambda index: embedder.tasks[index].candidate.network_key)
    for index, cost in zip(missing_indices, map_on_executor(embedder.measure_cost, missing_indices), strict=True):
        costs[index] = cost
        with suppress(OSError):
            paths[index].write_text(str(cost))
    return [costs[index] for index in indices]


def extract_embeddings(
    candidates: Sequence[ImageCandidate],
    image_sets: Sequence[ImageFiles],
    cache: VisionCache,
    output_directory: Path | None = None,
    measure_costs: bool = False,
) -> list[MappedArrays]:
    """Return each candidate's embeddings for each image set. `output_directory` must have space for a copy.

    With `measure_costs`, a later `get_costs` on the first image set need not load the networks again.
    """
    job = InferenceJob([InferenceTask(candidate, images) for images in image_sets for candidate in candidates], cache)
    required_bytes = [
        (cache.directory, job.pending_bytes),
        *([(output_directory, job.total_bytes)] if output_directory else []),
    ]
    check_disk_space(required_bytes, "The embeddings")
    missing_count = len({job.tasks[index].candidate.name for index in job.missing_indices})
    plan = (
        f"{pluralize(len(candidates), 'candidate')} of {pluralize(sum(map(len, image_sets)), 'image')}: "
        f"{missing_count:,} to compute, {len(candidates) - missing_count:,} in the cache."
    )
    if disk_space := " and ".join(f"{format_byte_size(size)} in {path}" for path, size in required_bytes if size):
        plan += f" Disk space needed: {disk_space}."
    report_progress(Progress("building", plan=plan))
    job.fill_cache("embedding", range(len(candidates) if measure_costs else 0))
    starts = range(0, len(job.entries), len(candidates))
    return [MappedArrays(cache, job.entries[start : start + len(candidates)]) for start in starts]


def get_costs(candidates: Sequence[ImageCandidate], images: ImageFiles, cache: VisionCache) -> dict[str, float]:
    """Return by name each candidate's milliseconds for one of `images`, from the cache or else measured now."""
    tasks = [InferenceTask(candidate, images) for candidate in candidates]
    costs = _get_costs(Embedder(tasks), get_cache_entries(tasks, cache), range(len(tasks)))
    return {candidate.name: cost for candidate, cost in zip(candidates, costs, strict=True)}


def estimate_embedding_seconds(candidates: Sequence[ImageCandidate], image_paths: Sequence[Path]) -> dict[str, float]:
    """Return by name each candidate's seconds to embed the images on this machine, which are 0 if it is cached.

    This validates the images and compiles each backbone. Both are cached, so the embedding does not repeat them.
    """
    cache = VisionCache()
    images, extrema = validate_images(image_paths, cache, DEFAULT_PIXEL_FORMAT, hint=None)
    images = replace(images, pixel_format=DEFAULT_PIXEL_FORMAT.fit_range(extrema))
    job = InferenceJob([InferenceTask(candidate, images) for candidate in candidates], cache)
    return dict(zip((candidate.name for candidate in candidates), job.estimate_task_seconds(), strict=True))


def make_fold_tasks(candidate: ImageCandidate, images: ImageFiles) -> list[InferenceTask]:
    return [InferenceTask(candidate, images, checkpoint) for checkpoint in candidate.checkpoints]


def average_entries(entries: Sequence[CacheEntry]) -> Array:
    return (sum(np.asarray(entry.read_array(), np.float64) for entry in entries) / np.float64(len(entries))).astype("f")
