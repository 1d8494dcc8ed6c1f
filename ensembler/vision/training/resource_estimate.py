"""Estimates and reports the time and disk space for training and prediction, before they start."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod

from pydantic import ValidationError

from ensembler.cache.directory import get_cache_limit
from ensembler.cache.resumable_array import VisionCache, check_disk_space, format_byte_size
from ensembler.runtime.executor import current_worker_pool, map_on_executor
from ensembler.runtime.progress import Progress, report_progress
from ensembler.utils import hashing
from ensembler.utils.messages import pluralize
from ensembler.vision.batch_inference import InferenceTask
from ensembler.vision.training.job import TrainingJob
from ensembler.vision.training.trainer import DryRunProfile, Trainer

_MAX_FROZEN_FEATURE_BYTES = 4 * 10**9
"""The limit on one backbone's cached frozen-layer activations. Above it, each fold recomputes them."""
_CSV_BYTES_PER_VALUE = 12
_FORWARD_PASSES_PER_STEP = 3
"""The cost of a training step, in forward passes."""


@dataclass(frozen=True)
class ResourceEstimate:
    """The estimated cost of one backbone's pending folds and pending predictions."""

    job: TrainingJob
    profile: DryRunProfile
    pending_folds: list[int]
    pending_tasks: list[InferenceTask]

    @property
    def cached_epochs(self) -> list[int]:
        """The distinct epochs whose frozen-layer activations are computed once and shared by all folds."""
        job, profile = self.job, self.profile
        epochs = list({job.make_frozen_candidate(epoch).epoch: epoch for epoch in range(job.train.epochs)}.values())
        is_within_limit = 4 * len(epochs) * len(job.images) * profile.passed_on <= _MAX_FROZEN_FEATURE_BYTES
        return epochs if self.pending_folds and profile.frozen_layers and is_within_limit else []

    @property
    def step_count(self) -> int:
        return sum(self.job.count_batches(fold) * self.job.count_pending_epochs(fold) for fold in self.pending_folds)

    @property
    def step_seconds(self) -> float:
        """The time of one step, with the frozen layers unless their activations are cached."""
        profile = self.profile
        return self.job.batch_size * (
            profile.learning + (0 if self.cached_epochs else profile.frozen + profile.decoding)
        )

    @property
    def model_bytes(self) -> int:
        """The folds' checkpoints, plus two resume files (old and new), each with two optimizer slots per weight."""
        return 4 * self.profile.weights * (len(self.pending_folds) + 6) if self.pending_folds else 0

    @property
    def array_bytes(self) -> int:
        activation_count = len(self.cached_epochs) * len(self.job.images) * self.profile.passed_on
        return 4 * (activation_count + self.job.output.width * sum(len(task.images) for task in self.pending_tasks))

    @property
    def seconds(self) -> float:
        """Assumes that the time of a forward pass is proportional to the number of pixels."""
        job, profile = self.job, self.profile
        image_count = self.step_count * job.batch_size
        frozen_pass_count = len(self.cached_epochs) * len(job.images) or image_count
        seconds_per_pixel = (profile.frozen + profile.learning / _FORWARD_PASSES_PER_STEP) / prod(job.size)
        prediction_seconds = sum(
            len(task.images) * (task.pixel_count * seconds_per_pixel + profile.decoding) for task in self.pending_tasks
        )
        build_seconds = len({task.candidate.size for task in self.pending_tasks}) * profile.building / 3
        training_seconds = image_count * profile.learning + frozen_pass_count * (profile.frozen + profile.decoding)
        return training_seconds + prediction_seconds + build_seconds

    def __str__(self) -> str:
        job, profile = self.job, self.profile
        layers = f"the head and {profile.layers} of {profile.layers + profile.frozen_layers} layers"
        height, width = job.size
        training = (
            f"train {layers if profile.layers else 'the head'} at {height}x{width} for "
            f"{pluralize(job.train.epochs, 'epoch')}{' in mixed precision' * profile.mixed}, "
            f"in {len(self.pending_folds)} of {len(job.checkpoint_paths)} folds"
        )
        view_count = len({task.candidate.name for task in self.pending_tasks})
        prediction = f"predict {view_count:,} of {pluralize(len(job.views), 'view')}"
        return f"{job.name}: {training if self.pending_folds else 'already trained'}; {prediction}."


def _collect_profiles(trainer: Trainer, indices: Sequence[int], model_cache: VisionCache) -> dict[int, DryRunProfile]:
    """Profile each job. A job that is already trained reuses its saved profile."""
    jobs, profiles = trainer.jobs, {}
    paths = {
        index: model_cache.reserve_path(hashing.hash_json(jobs[index].checkpoint_paths[0].name), ".json")
        for index in indices
    }
    for index in (index for index in indices if not jobs[index].list_pending_folds()):
        with suppress(OSError, ValidationError):
            profiles[index] = DryRunProfile.model_validate_json(paths[index].read_bytes())
    missing_indices = [index for index in indices if index not in profiles]
    if missing_indices and (worker_pool := current_worker_pool.get()):
        # Idle workers repeat the dry run, so that they have compiled the step before they are assigned a fold.
        missing_indices *= max(1, min(worker_pool.worker_count // len(missing_indices), len(jobs[0].checkpoint_paths)))
    for index, profile in zip(missing_indices, map_on_executor(trainer.profile_job, missing_indices), strict=True):
        profiles[index] = profile
        with suppress(OSError):
            paths[index].write_text(profile.model_dump_json())
    return profiles


def _format_duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}s"
    return f"{max(10, round(seconds, -1)):.0f} seconds"


def report_training_plan(
    trainer: Trainer,
    pending_tasks: Sequence[list[InferenceTask]],
    test_count: int,
    model_cache: VisionCache,
    array_cache: VisionCache,
) -> dict[int, ResourceEstimate]:
    """Return estimates for the jobs with pending work, by job index. Raise an error if disk space is insufficient."""
    jobs = trainer.jobs
    indices = [index for index, job in enumerate(jobs) if pending_tasks[index] or job.list_pending_folds()]
    if not indices:
        report_progress(Progress("building", plan="Every model and prediction is in the cache, so nothing is trained."))
        return {}
    report_progress(Progress("building"))
    profiles = _collect_profiles(trainer, indices, model_cache)
    estimates = {
        index: ResourceEstimate(jobs[index], profiles[index], jobs[index].list_pending_folds(), pending_tasks[index])
        for index in indices
    }
    required_bytes = {
        model_cache: sum(estimate.model_bytes for estimate in estimates.values()),
        array_cache: sum(estimate.array_bytes for estimate in estimates.values()),
    }
    for cache, size in required_bytes.items():
        cache.evict_entries(size)
    check_disk_space([(cache.directory, size) for cache, size in required_bytes.items()], "Training and prediction")
    row_count = len(jobs[0].images) + test_count
    csv_bytes = sum(len(job.views) * row_count * (job.output.width + 3) * _CSV_BYTES_PER_VALUE for job in jobs)
    result_bytes = csv_bytes + sum(
        4 * (profile.weights * len(jobs[0].checkpoint_paths) + profile.all_weights) for profile in profiles.values()
    )
    resume_note = (
        "An interrupted run resumes from its last epoch."
        if get_cache_limit()
        else "The cache is disabled, so an interrupted run cannot resume."
    )
    lines = [
        f"{pluralize(len(jobs[0].images), 'image')}{f' and {test_count:,} to test' if test_count else ''}.",
        *map(str, estimates.values()),
        f"Disk space needed: {format_byte_size(sum(required_bytes.values()))} in {array_cache.directory.parent}, "
        f"and about {format_byte_size(result_bytes)} for the results.",
        f"Estimated time: about {_format_duration(sum(estimate.seconds for estimate in estimates.values()))}"
        f"{', shared among the workers' if current_worker_pool.get() else ''}. {resume_note}",
    ]
    report_progress(Progress("building", plan="\n".join(lines)))
    return estimates
