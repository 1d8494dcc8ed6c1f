"""Assigns the cross-validation folds for training, and builds each fold's training data."""

from dataclasses import dataclass, replace

import numpy as np

from ensembler.data.pool import CONTINUOUS_TASKS, Array, Labels
from ensembler.data.splits import make_cv_splits
from ensembler.data.targets import TrainingTargets
from ensembler.errors import InputError, RecipeError, suggest_name
from ensembler.utils.messages import pluralize
from ensembler.vision.training.options import Train


def assign_training_folds(labels: Labels, fold_count: int, seed: int) -> tuple[Labels, list[str]]:
    """Return `labels` with a fold for each row, and notes. The outer cross-validation reuses these folds."""
    if labels.times is not None:
        raise RecipeError(
            "Training predicts each image from all other folds, so it does not support time-series splits. Set "
            "labels.group or labels.fold instead of labels.time."
        )
    groups = np.arange(len(labels)) if labels.groups is None else labels.groups
    if labels.folds is None and (group_count := len(np.unique(groups))) < fold_count:
        unit = "images" if labels.groups is None else "groups of images"
        raise InputError(
            f"Training in {fold_count} folds needs at least {fold_count} {unit}; found {group_count}. "
            "Lower train.folds."
        )
    split = make_cv_splits(labels, np.ones(len(labels)), fold_count, seed)
    _, first_rows, groups = np.unique(groups, return_index=True, return_inverse=True)
    group_folds = split.row_folds[first_rows][groups]
    notes = [f"Trained in {len(np.unique(group_folds))} folds ({split.kind}), which the outer cross-validation reuses."]
    if moved_count := int((group_folds != split.row_folds).sum()):
        notes.append(
            f"The fold column splits groups or identical images, so {pluralize(moved_count, 'image')} moved to the "
            "fold of the first image in the group."
        )
    row_folds = np.unique(group_folds, return_inverse=True)[1].astype(np.int32)
    _validate_training_folds(labels, row_folds)
    return replace(labels, folds=row_folds), notes


def _validate_training_folds(labels: Labels, row_folds: Array) -> None:
    fold_count = row_folds.max() + 1
    has_weight = np.ones(len(labels), bool) if labels.weights is None else labels.weights > 0
    if (min_size := min(int((has_weight & (row_folds != fold)).sum()) for fold in range(fold_count))) < 2:
        raise InputError(f"These folds and groups leave only {pluralize(min_size, 'training image')} for one fold.")
    if labels.task not in ("binary", "multiclass"):
        return
    for class_index, name in enumerate(labels.classes):
        class_folds = row_folds[has_weight & (labels.y == class_index)]
        qualifier = "" if has_weight.all() else " with positive weight"
        description = f"The class {name!r} has {pluralize(len(class_folds), 'image')}{qualifier}"
        if len(class_folds) < (fold_count if labels.folds is None else 2):
            hint = "Lower train.folds" if len(class_folds) > 1 else "Remove the class"
            raise InputError(f"{description}, too few for {fold_count} folds. {hint}, or add images to it.")
        if len(set(class_folds.tolist())) < 2:
            raise InputError(
                f"{description}, all in one fold, so that fold's model would never see the class. The images form one "
                "group, are identical, or have the same value in the fold column."
            )


@dataclass(frozen=True)
class FoldTrainingData:
    """The training set of one fold's model: the other folds' rows, their targets, and sample weights with mean 1."""

    row_indices: Array
    targets: TrainingTargets
    sample_weight: Array


def build_fold_data(labels: Labels, fold: int, train: Train) -> FoldTrainingData:
    sample_weight = np.ones(len(labels)) if labels.weights is None else labels.weights
    rows = np.flatnonzero((labels.folds != fold) & (sample_weight > 0))
    train_labels = Labels(labels.task, labels.y[rows], labels.classes)
    sample_weight = sample_weight[rows] * _compute_class_weights(train_labels, sample_weight[rows], train)
    targets = TrainingTargets.from_labels(train_labels, sample_weight)
    if smoothing := train.label_smoothing:
        if labels.task in CONTINUOUS_TASKS:
            raise RecipeError(f"train.label_smoothing requires classification, but the task is {labels.task}.")
        class_count = len(labels.classes) if labels.task == "multiclass" else 2
        targets = replace(targets, values=(1 - smoothing) * targets.values + smoothing / class_count)
    return FoldTrainingData(rows, targets, (sample_weight / sample_weight.mean()).astype(np.float32))


def _compute_class_weights(labels: Labels, sample_weight: Array, train: Train) -> Array | float:
    if not (class_weights := train.class_weights):
        return 1.0
    if labels.task not in ("binary", "multiclass"):
        raise RecipeError(f"train.class_weights requires a binary or multiclass task, but the task is {labels.task}.")
    if isinstance(class_weights, str):
        return 1 / np.bincount(labels.y, sample_weight)[labels.y]
    if unknown := sorted(set(class_weights) - set(labels.classes)):
        raise RecipeError(
            f"train.class_weights: there is no class {unknown[0]!r}. {suggest_name(unknown[0], labels.classes)}"
        )
    return np.array([class_weights.get(name, 1.0) for name in labels.classes])[labels.y]
