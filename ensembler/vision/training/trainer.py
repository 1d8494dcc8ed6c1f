"""The training loop. This code may run on a worker."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from ensembler.cache.resumable_array import CacheEntry
from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.errors import RecipeError, TrainingError
from ensembler.runtime.memory_errors import translate_memory_errors
from ensembler.runtime.subprocesses import Invoker, open_invoker
from ensembler.runtime.threads import BackgroundRunner, count_cpus, map_with_prefetch, open_background_runner
from ensembler.vision.base import Tensor
from ensembler.vision.image_batches import load_image_batches
from ensembler.vision.networks import checkpoints
from ensembler.vision.training.fold_data import FoldTrainingData
from ensembler.vision.training.job import TrainingJob

if TYPE_CHECKING:
    from ensembler.vision.networks.compilation import CompiledNetwork
    from ensembler.vision.training.train_step import TrainState, TrainStep

_MAX_LOSS = 1e6
"""The divergence threshold. Targets are standardized, so an untrained model has a loss near 1."""
_BATCH_NORM_MOMENTUM_RANGE = (0.2, 0.9)
_BATCH_NORM_WINDOWS_PER_RUN = 10
"""The moving statistics average over a tenth of the steps. With Keras's 0.99, they would be stale in a short run."""
_OUT_OF_MEMORY_HINT = "Lower train.batch_size or train.size, or train fewer layers. Finished folds are cached."


class DryRunProfile(Options):
    """Measurements from a training step on a dummy batch. The field names are stored in the cache as JSON."""

    layers: int
    """The number of trained layers, excluding the head."""
    frozen_layers: int
    passed_on: int
    """The number of frozen-layer activations per image."""
    weights: int
    """The number of trained parameters."""
    all_weights: int
    mixed: bool
    """Whether training uses mixed precision."""
    building: float
    """Seconds to build and compile."""
    decoding: float
    """Seconds per image to decode and augment."""
    frozen: float
    """Seconds per image in the frozen layers."""
    learning: float
    """Seconds per image in the training step."""


@dataclass(frozen=True)
class FoldAssignment:
    job_index: int
    fold: int
    frozen_features: tuple[CacheEntry, ...]
    """The frozen layers' activations for all images, one entry per epoch. Empty if they are not cached."""


@dataclass(frozen=True)
class _CompiledJob:
    frozen_network: CompiledNetwork
    step: TrainStep

    def make_frozen_function(self) -> Callable[[Array], Tensor]:
        """Return a function from a batch of uint8 images to the frozen layers' activations."""
        from ensembler.vision.networks.compilation import compile_views

        cast_images = compile_views((), (self.step.batch_size, *self.frozen_network.candidate.size, 3))
        run_network = self.frozen_network.make_predict_function(self.step.batch_size)
        return lambda images: run_network(cast_images(images))


class Trainer:
    def __init__(self, jobs: Sequence[TrainingJob]) -> None:
        self.jobs = jobs
        self._compiled_jobs: dict[int, _CompiledJob] = {}

    def _get_compiled_job(self, job_index: int) -> _CompiledJob:
        from ensembler.vision.networks.compilation import CompiledNetwork
        from ensembler.vision.networks.keras_backend import IS_JAX_BACKEND, keras
        from ensembler.vision.training.train_step import TrainStep

        if not IS_JAX_BACKEND:
            raise RecipeError(f"Training needs Keras on JAX, not on {keras.config.backend()}. Set KERAS_BACKEND=jax.")
        if job_index not in self._compiled_jobs:
            frozen = CompiledNetwork(self.jobs[job_index].make_frozen_candidate(0))
            self._compiled_jobs[job_index] = _CompiledJob(frozen, TrainStep(self.jobs[job_index], frozen.output_shapes))
        return self._compiled_jobs[job_index]

    def profile_job(self, job_index: int) -> DryRunProfile:
        """Do a dry run, which also detects insufficient memory and incompatible views before training starts."""
        import jax

        from ensembler.vision.networks.builder import HEAD_LAYER_COUNT, build_network

        job, start_time = self.jobs[job_index], time.perf_counter()
        with translate_memory_errors(_OUT_OF_MEMORY_HINT):
            compiled = self._get_compiled_job(job_index)
            step, run_frozen_layers = compiled.step, compiled.make_frozen_function()
            build_seconds, rng = time.perf_counter() - start_time, np.random.default_rng(0)
            decode_seconds, images = _time_call(
                lambda: _load_augmented_images(operator.call, job, 0, np.arange(step.batch_size))
            )
            frozen_seconds = min(
                _time_call(lambda: jax.block_until_ready(run_frozen_layers(images)))[0] for _ in range(2)
            )
            state, step_seconds = step.create_initial_state(), []
            for _ in range(2):
                seconds, (state, _) = _time_call(
                    lambda: jax.block_until_ready(step(state, step.dummy_batch, 0, 0, rng))  # noqa: B023
                )
                step_seconds.append(seconds)
        trained = step.export_weights(state, job.get_fold_data(0).targets)
        if other_views := [view for view in job.views if view.size != job.size]:
            view = min(other_views, key=lambda view: sorted(view.size))
            shapes = {int(index): array.shape for index, array in trained.items()}
            checkpoints.check_shapes(shapes, build_network(view.backbone, *view.size, job.output).weights, view.name)
        return DryRunProfile(
            layers=len(step.layers) - HEAD_LAYER_COUNT,
            frozen_layers=step.total_layer_count - len(step.layers),
            passed_on=compiled.frozen_network.output_width,
            weights=sum(array.size for array in trained.values()),
            all_weights=step.model.count_params(),
            mixed=step.is_mixed_precision,
            building=build_seconds,
            decoding=decode_seconds / step.batch_size / count_cpus(),
            frozen=frozen_seconds / step.batch_size,
            learning=min(step_seconds) / step.batch_size,
        )

    def train_fold(self, assignment: FoldAssignment) -> list[int]:
        return list(self.iter_training_steps([assignment]))

    def iter_training_steps(self, assignments: Sequence[FoldAssignment]) -> Iterator[int]:
        """Train the folds in turn, and yield the job index after each batch. Checkpoints are written meanwhile."""
        jobs = [self.jobs[assignment.job_index] for assignment in assignments]
        with (
            translate_memory_errors(_OUT_OF_MEMORY_HINT),
            open_invoker(sum(job.train.epochs * len(job.images) for job in jobs)) as invoke,
            open_background_runner() as run_in_background,
        ):
            for assignment, job in zip(assignments, jobs, strict=True):
                if not checkpoints.is_valid_checkpoint(job.checkpoint_paths[assignment.fold]):
                    yield from self._iter_fold_steps(assignment, invoke, run_in_background)

    def _iter_fold_steps(
        self, assignment: FoldAssignment, invoke: Invoker, run_in_background: BackgroundRunner
    ) -> Iterator[int]:
        """There is no early stopping, so the fold's own labels are never used."""
        job, fold = self.jobs[assignment.job_index], assignment.fold
        compiled = self._get_compiled_job(assignment.job_index)
        step, fold_data, batch_count = compiled.step, job.get_fold_data(fold), job.count_batches(fold)
        first_epoch, state = _restore_state(
            step.create_initial_state(fold_data.targets, fold_data.sample_weight),
            checkpoints.read_checkpoint(job.get_resume_path(fold)),
        )
        epochs, step_count = range(first_epoch, job.train.epochs), job.train.epochs * batch_count
        momentum = float(np.clip(1 - _BATCH_NORM_WINDOWS_PER_RUN / step_count, *_BATCH_NORM_MOMENTUM_RANGE))
        rngs = {epoch: np.random.default_rng([job.train.seed or 0, epoch]) for epoch in epochs}
        sources = assignment.frozen_features or [compiled.make_frozen_function()] * job.train.epochs

        def iter_batch_loaders(epoch: int) -> Iterator[Callable[[], tuple[Tensor, Array, Array]]]:
            order = np.resize(rngs[epoch].permutation(len(fold_data.row_indices)), (batch_count, step.batch_size))
            for index in range(batch_count):
                yield partial(_load_batch, invoke, job, fold_data, epoch, sources[epoch], order, index)

        # One stream serves all epochs, so that loading does not pause between them.
        with closing(map_with_prefetch(operator.call, chain.from_iterable(map(iter_batch_loaders, epochs)))) as batches:
            for epoch in epochs:
                previous_loss = None
                for step_index, batch in enumerate(islice(batches, batch_count), epoch * batch_count):
                    rate_factor = job.compute_rate_factor(step_index, step_count)
                    step_momentum = min(momentum, step_index / (step_index + 1))
                    state, loss = step(state, batch, rate_factor, step_momentum, rngs[epoch])
                    # Checking the previous loss avoids blocking on the GPU.
                    _check_divergence(job, fold, epoch, previous_loss)
                    previous_loss = loss
                    yield assignment.job_index
                _check_divergence(job, fold, epoch, previous_loss)
                run_in_background(partial(_save_epoch, job, fold, epoch, step, state.copy_arrays()))


def _save_epoch(job: TrainingJob, fold: int, epoch: int, step: TrainStep, state: TrainState) -> None:
    """Write the state to resume from, or after the last epoch the fold's weights."""
    _check_divergence(job, fold, epoch, None, *state.weights, *state.statistics)
    if epoch + 1 < job.train.epochs:
        arrays = {str(index): array for index, array in enumerate(chain.from_iterable(state))}
        checkpoints.write_checkpoint(job.get_resume_path(fold), {"epochs": np.array(epoch + 1), **arrays})
    else:
        weights = step.export_weights(state, job.get_fold_data(fold).targets)
        checkpoints.write_checkpoint(job.checkpoint_paths[fold], weights)
        job.get_resume_path(fold).unlink(missing_ok=True)


def _time_call(function: Callable[[], Tensor]) -> tuple[float, Tensor]:
    start_time, result = time.perf_counter(), function()
    return time.perf_counter() - start_time, result


def _restore_state(state: TrainState, saved: dict[str, Array] | None) -> tuple[int, TrainState]:
    """Return the number of completed epochs, and the state after them."""
    if saved is None:
        return 0, state
    values = (saved[str(index)] for index in range(len(saved) - 1))
    return int(saved["epochs"]), type(state)(*([next(values) for _ in group] for group in state))


def _load_augmented_images(invoke: Invoker, job: TrainingJob, epoch: int, rows: Array) -> Array:
    candidate = job.make_frozen_candidate(epoch)
    batch_format = (candidate.frame, candidate.epoch)
    return invoke(load_image_batches, job.images.select_rows(rows), [batch_format], len(rows))[batch_format]


def _load_batch(
    invoke: Invoker,
    job: TrainingJob,
    fold_data: FoldTrainingData,
    epoch: int,
    source: CacheEntry | Callable[[Array], Tensor],
    order: Array,
    batch_index: int,
) -> tuple[Tensor, Array, Array]:
    """The last batch is padded with zero-weight rows, so that all batches have the same shape."""
    positions = order[batch_index]
    is_not_padding = batch_index * len(positions) + np.arange(len(positions)) < len(fold_data.row_indices)
    rows = fold_data.row_indices[positions]
    x = (
        source.read_array()[rows]
        if isinstance(source, CacheEntry)
        else source(_load_augmented_images(invoke, job, epoch, rows))
    )
    return x, fold_data.targets.values[positions], fold_data.sample_weight[positions] * is_not_padding


def _check_divergence(job: TrainingJob, fold: int, epoch: int, loss: Tensor | None, *arrays: Tensor) -> None:
    if not ((loss is None or float(loss) < _MAX_LOSS) and all(np.isfinite(array).all() for array in arrays)):
        raise TrainingError(
            f"The loss of {job.name} diverged in epoch {epoch + 1} of fold {fold + 1}. Lower train.learning_rate, or "
            "check the backbone's weights and preprocessing. Finished folds are cached."
        )
