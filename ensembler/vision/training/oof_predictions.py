"""Trains each backbone in each fold, and builds a pool of out-of-fold predictions for every view."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import IO

import numpy as np

from ensembler.cache.array_archive import ArchiveWriter
from ensembler.cache.resumable_array import CacheEntry, VisionCache
from ensembler.data.pool import Array, Labels, Pool
from ensembler.io import writers
from ensembler.io.dataset import Dataset, InferenceInputs
from ensembler.runtime.executor import current_worker_pool, map_on_executor
from ensembler.runtime.progress import Progress, report_progress
from ensembler.vision.batch_inference import InferenceTask
from ensembler.vision.candidates import ImageCandidate, select_candidates
from ensembler.vision.extraction import InferenceJob, average_entries, get_cache_entries, make_fold_tasks
from ensembler.vision.extractor import ImageExtractor
from ensembler.vision.image_files import ImageFiles
from ensembler.vision.image_labels import ImageRows
from ensembler.vision.training import fold_data, resource_estimate
from ensembler.vision.training.job import TrainingJob
from ensembler.vision.training.trainer import FoldAssignment, Trainer


def _make_prediction_tasks(
    candidate: ImageCandidate, validation_sets: Sequence[ImageFiles], test: ImageRows | None
) -> list[InferenceTask]:
    """Return a task for each fold's validation images, then one per fold for the test images."""
    oof_tasks = [InferenceTask(candidate, *pair) for pair in zip(validation_sets, candidate.checkpoints, strict=True)]
    return oof_tasks + (make_fold_tasks(candidate, test.images) if test else [])


def _cache_frozen_features(estimate: resource_estimate.ResourceEstimate, cache: VisionCache) -> tuple[CacheEntry, ...]:
    job = estimate.job
    if not estimate.cached_epochs:
        return ()
    tasks = [InferenceTask(job.make_frozen_candidate(epoch), job.images) for epoch in range(job.train.epochs)]
    inference = InferenceJob(tasks, cache)
    inference.fill_cache("embedding")
    return tuple(inference.entries)


def _train_pending_folds(
    jobs: Sequence[TrainingJob],
    make_tasks: Callable[[ImageCandidate], list[InferenceTask]],
    test_count: int,
    model_cache: VisionCache,
    cache: VisionCache,
) -> None:
    def list_pending_tasks(job: TrainingJob) -> list[InferenceTask]:
        tasks = [task for candidate in job.list_candidates() for task in make_tasks(candidate)]
        return [
            task for task, entry in zip(tasks, get_cache_entries(tasks, cache), strict=True) if not entry.path.exists()
        ]

    trainer = Trainer(jobs)
    estimates = resource_estimate.report_training_plan(
        trainer, list(map(list_pending_tasks, jobs)), test_count, model_cache, cache
    )
    frozen_features = {index: _cache_frozen_features(estimate, cache) for index, estimate in estimates.items()}
    assignments = [
        FoldAssignment(index, fold, frozen_features[index])
        for index, estimate in estimates.items()
        for fold in estimate.pending_folds
    ]
    min_step_seconds = min((estimate.step_seconds for estimate in estimates.values()), default=1)
    step_work = {index: round(estimate.step_seconds / min_step_seconds) for index, estimate in estimates.items()}
    if total := sum(estimate.step_count * step_work[index] for index, estimate in estimates.items()):
        report_progress(Progress("training", 0, total))
    job_indices = (
        chain.from_iterable(map_on_executor(trainer.train_fold, assignments))
        if current_worker_pool.get()
        else trainer.iter_training_steps(assignments)
    )
    for done in accumulate(map(step_work.__getitem__, job_indices)):
        report_progress(Progress("training", done, total))


def _assemble_oof_predictions(entries: Sequence[CacheEntry], labels: Labels) -> Array:
    parts = np.concatenate([entry.read_array() for entry in entries])
    assert labels.folds is not None
    return writers.to_pool_shape(parts[np.argsort(np.argsort(labels.folds, kind="stable"))], labels.task)


def build_trained_dataset(
    candidates: Sequence[ImageCandidate], base: Dataset, train: ImageRows, test: ImageRows | None
) -> Dataset:
    """Return `base` with the folds, the trained candidates' predictions, and a CSV writer for each candidate."""
    settings = candidates[0].backbone.train
    assert settings is not None
    labels, notes = fold_data.assign_training_folds(base.labels, settings.folds, settings.seed or 0)
    if test and (leaked_digests := set(test.images.digests) & set(train.images.digests)):
        notes.append(f"Test images that are identical to training images: {len(leaked_digests):,}.")
    model_cache, cache = VisionCache("models"), VisionCache()
    fold_count = len(np.unique(labels.folds))  # type: ignore[arg-type]
    candidates_by_backbone: dict[int, list[ImageCandidate]] = {}
    for candidate in candidates:
        candidates_by_backbone.setdefault(id(candidate.backbone), []).append(candidate)
    jobs = [
        TrainingJob.from_candidates(views, labels, train.images, model_cache)
        for views in candidates_by_backbone.values()
    ]
    validation_sets = [train.images.select_rows(np.flatnonzero(labels.folds == fold)) for fold in range(fold_count)]
    make_tasks = partial(_make_prediction_tasks, validation_sets=validation_sets, test=test)
    _train_pending_folds(jobs, make_tasks, len(test.images) if test else 0, model_cache, cache)

    names = tuple(candidate.name for candidate in candidates)
    trained = select_candidates([candidate for job in jobs for candidate in job.list_candidates()], names)
    inference = InferenceJob([task for candidate in trained for task in make_tasks(candidate)], cache)
    entry_count = len(inference.entries) // len(names)
    timed_indices = range(0, len(inference.entries), entry_count)
    inference.fill_cache("predicting", timed_indices)
    candidate_entries = [
        inference.entries[start : start + entry_count] for start in range(0, len(inference.entries), entry_count)
    ]
    with ArchiveWriter() as writer:  # The pool is one memory-mapped file, so it needs no RAM.
        stored = [
            writer.write_array(_assemble_oof_predictions(entries[:fold_count], labels)) for entries in candidate_entries
        ]
        stored += [
            writer.write_array(writers.to_pool_shape(average_entries(entries[fold_count:]), labels.task))
            for entries in candidate_entries
            if test
        ]
        values = [array for array in writer.commit_archive(stored, None, "") if array is not None]
    test_predictions = dict(zip(names, values[len(names) :], strict=False))

    def get_test_predictions(members: Sequence[str]) -> InferenceInputs:
        assert test is not None
        return test.with_values([test_predictions[name] for name in members])

    dataset = replace(base, labels=labels, notes=(*base.notes, *notes))
    files = {
        f"predictions/oof/{name}.csv": partial(_write_oof, dataset, y_pred)
        for name, y_pred in zip(names, values, strict=False)
    }
    files |= {
        f"predictions/test/{name}.csv": partial(_write_test, dataset, get_test_predictions([name]))
        for name in test_predictions
    }
    return replace(
        dataset,
        pool=Pool(names, values[: len(names)]),
        test=get_test_predictions if test else None,
        extractor=lambda members: ImageExtractor(
            select_candidates(trained, members), model_cache, train.images.pixel_format
        ),
        files=files,
        costs=dict(zip(names, inference.get_costs(timed_indices), strict=True)),
    )


def _write_oof(dataset: Dataset, y_pred: Array, file: IO[bytes]) -> None:
    writers.build_oof_table(dataset, y_pred, with_folds=True).write_csv(file)


def _write_test(dataset: Dataset, test_inputs: InferenceInputs, file: IO[bytes]) -> None:
    writers.build_candidate_table(test_inputs, dataset.layout).write_csv(file)
