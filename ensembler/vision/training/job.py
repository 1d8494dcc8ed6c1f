"""The description of one backbone's training. Importing this module does not load Keras."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ensembler.cache.resumable_array import VisionCache
from ensembler.data.pool import Labels, Task
from ensembler.data.targets import get_output_activation
from ensembler.utils import hashing
from ensembler.vision.base import ResizeSpec
from ensembler.vision.candidates import ImageCandidate, OutputSpec
from ensembler.vision.image_files import ImageFiles
from ensembler.vision.networks import checkpoints
from ensembler.vision.networks.checkpoints import Checkpoint
from ensembler.vision.training.augmentation import EpochAugmentation
from ensembler.vision.training.fold_data import FoldTrainingData, build_fold_data
from ensembler.vision.training.options import NO_AUGMENTATION, Train

_MODEL_CACHE_VERSION = 2
"""Part of every cache key. Increment it when a change alters the results of training."""
_REFERENCE_STEP_COUNT = 1000
"""The length of run that the default learning rates are tuned for."""
_RATE_FACTOR_RANGE = (0.3, 3)


@dataclass(frozen=True)
class TrainingJob:
    """Each fold's weights are saved to `checkpoint_paths`. An unfinished fold has a resume file beside that path."""

    views: tuple[ImageCandidate, ...]
    train: Train
    labels: Labels
    images: ImageFiles
    output: OutputSpec
    checkpoint_paths: tuple[Path, ...] = ()

    @classmethod
    def from_candidates(
        cls, views: Sequence[ImageCandidate], labels: Labels, images: ImageFiles, model_cache: VisionCache
    ) -> "TrainingJob":
        """A fold's cache key depends on its training data and options, not on the views, metric or strategy."""
        backbone, has_single_output = views[0].backbone, labels.task in ("binary", "regression")
        assert backbone.train
        output = OutputSpec(1 if has_single_output else len(labels.classes), get_output_activation(labels.task))
        job = cls(tuple(views), backbone.train, labels, images, output)
        settings = backbone.train.model_dump_json(exclude={"folds", "size"})
        key_parts = (
            _MODEL_CACHE_VERSION,
            backbone.fingerprint(),
            job.size if job.frame.is_plain_stretch else job.frame.cache_key,
            job.batch_size,
            settings,
            output.width,
            output.link,
        )

        def reserve_checkpoint_path(data: FoldTrainingData) -> Path:
            arrays = (data.targets.values, data.targets.mean, data.targets.std, data.sample_weight)
            images_key = images.select_rows(data.row_indices).cache_key
            key = hashing.hash_json(*key_parts, images_key, *map(hashing.hash_array, arrays))
            return model_cache.reserve_path(key, ".safetensors")

        paths = tuple(reserve_checkpoint_path(job.get_fold_data(fold)) for fold in job.folds)
        return replace(job, checkpoint_paths=paths)

    @property
    def name(self) -> str:
        return self.views[0].backbone.label or self.views[0].backbone.get_name_prefix()

    @property
    def task(self) -> Task:
        return self.labels.task

    @property
    def size(self) -> tuple[int, int]:
        return self.views[0].backbone.get_training_size()

    @property
    def frame(self) -> ResizeSpec:
        """The resize settings of the training images. All of a job's views have the same `aspect`."""
        return ResizeSpec(*self.size, aspect=self.views[0].frame.aspect)

    @property
    def folds(self) -> range:
        assert self.labels.folds is not None
        return range(self.labels.folds.max() + 1)

    def get_fold_data(self, fold: int) -> FoldTrainingData:
        return build_fold_data(self.labels, fold, self.train)

    @cached_property
    def batch_size(self) -> int:
        """The same for all folds, so that they share one compiled step."""
        return min(self.train.batch_size, *(len(self.get_fold_data(fold).row_indices) for fold in self.folds))

    def count_batches(self, fold: int) -> int:
        """Return the number of batches per epoch."""
        return -(-len(self.get_fold_data(fold).row_indices) // self.batch_size)

    def list_pending_folds(self) -> list[int]:
        return [fold for fold, file in enumerate(self.checkpoint_paths) if not checkpoints.is_valid_checkpoint(file)]

    def get_resume_path(self, fold: int) -> Path:
        return self.checkpoint_paths[fold].with_suffix(".epoch")

    def count_pending_epochs(self, fold: int) -> int:
        return self.train.epochs - int(
            (checkpoints.read_checkpoint(self.get_resume_path(fold), "epochs") or {}).get("epochs", 0)
        )

    def make_frozen_candidate(self, epoch: int) -> ImageCandidate:
        """Return the candidate for the frozen layers' activations. Without augmentation, all epochs equal epoch 0."""
        augment = self.train.augment
        augmentation = EpochAugmentation(augment, self.train.seed or 0, 0 if augment == NO_AUGMENTATION else epoch)
        return ImageCandidate(self.name, self.views[0].backbone, self.frame, output=self.output, epoch=augmentation)

    def list_candidates(self) -> list[ImageCandidate]:
        """Return the views with their checkpoints. A pending fold has an empty digest, so it never hits the cache."""
        pending_folds = self.list_pending_folds()
        fold_checkpoints = tuple(
            Checkpoint(fold, file, "" if fold in pending_folds else hashing.hash_file(file))
            for fold, file in enumerate(self.checkpoint_paths)
        )
        return [replace(view, output=self.output, checkpoints=fold_checkpoints) for view in self.views]

    def compute_rate_factor(self, step: int, step_count: int) -> float:
        """Return the learning rate multiplier at `step`. Default rates are also scaled up for shorter runs."""
        length_factor = float(np.clip((_REFERENCE_STEP_COUNT / step_count) ** 0.5, *_RATE_FACTOR_RANGE))
        peak = 1.0 if self.train.learning_rate else length_factor
        warmup_steps = round(self.train.warmup * step_count)
        if step < warmup_steps:
            return peak * (step + 1) / (warmup_steps + 1)
        progress = (step - warmup_steps) / (step_count - warmup_steps)
        decay_factors = {"cosine": (1 + np.cos(np.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return peak * decay_factors[self.train.schedule]
