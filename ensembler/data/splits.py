"""Cross-validation splits: the outer folds of the held-out evaluation, and the inner folds of a probe."""

from dataclasses import dataclass, replace

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.errors import InputError

MAX_FOLDS = 100
REGRESSION_STRATUM_COUNT = 10
MIN_TRAINING_FRACTION = 0.25
"""The fraction of the earlier rows that must remain once the groups of the predicted period are removed."""


@dataclass(frozen=True)
class CvSplits:
    """The fold of each row. Fold -1 is never predicted: its rows have zero weight or are in the first period."""

    row_folds: Array
    kind: str
    is_forward: bool = False
    groups: Array | None = None
    """For time-series folds. An earlier row is excluded from training if its group occurs in the predicted fold."""

    def __len__(self) -> int:
        return int(self.row_folds.max()) + 1

    def get_masks(self, fold: int) -> tuple[Array, Array]:
        """Return the masks of the training rows and the validation rows."""
        is_predicted = self.row_folds == fold
        is_training = self.row_folds < fold if self.is_forward else ~is_predicted
        if self.groups is not None:
            is_training &= ~np.isin(self.groups, self.groups[is_predicted])
        return is_training, is_predicted


def make_cv_splits(labels: Labels, sample_weight: Array, fold_count: int, seed: int) -> CvSplits:
    rows, rng = np.flatnonzero(sample_weight > 0), np.random.default_rng(seed)
    if labels.folds is not None and labels.times is not None:
        raise InputError("Both a fold column and a time column are specified, and each defines the folds. Remove one.")
    if labels.folds is not None:
        kind, fold_indices = "given", _encode_fold_column(labels.folds[rows])
    elif labels.times is not None:
        kind, fold_indices = "forward in time", _assign_time_folds(labels.times[rows], fold_count)
    elif labels.groups is not None:
        kind, fold_indices = (
            "grouped",
            _assign_group_folds(labels.groups[rows], _compute_strata(labels, rows), fold_count, rng),
        )
    else:
        kind, fold_indices = "stratified", _assign_stratified_folds(_compute_strata(labels, rows), fold_count, rng)
    row_folds = np.full(len(sample_weight), -1)
    row_folds[rows] = fold_indices
    if labels.times is None:
        return CvSplits(row_folds, kind)
    splits = CvSplits(row_folds, kind, is_forward=True, groups=labels.groups)
    _check_training_rows(splits, sample_weight)
    return splits


def split_inner_folds(labels: Labels, sample_weight: Array, fold_count: int, seed: int) -> CvSplits:
    """Split the rows with weight into at most `fold_count` folds, by the same relations as the outer folds.

    Predefined folds are merged and never divided. Rows that all share one fold or one time are split by group or row.
    """
    rows = np.flatnonzero(sample_weight > 0)
    if labels.times is not None and (time_count := len(np.unique(labels.times[rows]))) > 1:
        return make_cv_splits(labels, sample_weight, min(fold_count, time_count - 1), seed)
    if labels.folds is not None and (predefined_count := len(np.unique(labels.folds[rows]))) > 1:
        return make_cv_splits(
            replace(labels, groups=labels.folds, folds=None), sample_weight, min(fold_count, predefined_count), seed
        )
    if (unit_count := len(rows if labels.groups is None else np.unique(labels.groups[rows]))) < fold_count:
        raise InputError(
            f"head.folds={fold_count} needs at least {fold_count} rows or groups in each training split; got "
            f"{unit_count}. Add data, or set holdout=0 to train on all rows."
        )
    return make_cv_splits(replace(labels, folds=None, times=None), sample_weight, fold_count, seed)


def _check_training_rows(splits: CvSplits, sample_weight: Array) -> None:
    """Reject time-series folds whose groups span the periods, as in panel data."""
    for fold in range(len(splits)):
        earlier_count = np.count_nonzero(sample_weight[splits.row_folds < fold])
        training_count = np.count_nonzero(sample_weight[splits.get_masks(fold)[0]])
        if training_count < MIN_TRAINING_FRACTION * earlier_count:
            raise InputError(
                f"Groups and times cannot both be kept: {earlier_count - training_count:,} of the {earlier_count:,} "
                f"rows before period {fold + 2} share a group with it, or are identical to one of its rows. Drop the "
                "group option (--group, labels.group) to score on later rows of the same groups, or the time option "
                "(--time, labels.time) to score on new groups."
            )


def _require_min_count(actual_count: int, min_count: int, unit: str) -> None:
    if actual_count < min_count:
        raise InputError(
            f"Cross-validation needs at least {min_count} {unit}, and there {'is' if actual_count == 1 else 'are'} "
            f"{actual_count}. Set holdout to fewer folds, or to 0 to skip the held-out evaluation."
        )


def _encode_fold_column(folds: Array) -> Array:
    distinct, fold_indices = np.unique(folds, return_inverse=True)
    if not 2 <= len(distinct) <= MAX_FOLDS:
        raise InputError(
            f"The fold column has {len(distinct)} distinct values; expected 2 to {MAX_FOLDS}. "
            "If it holds group ids, pass it as the group column."
        )
    return fold_indices


def _compute_strata(labels: Labels, rows: Array) -> Array:
    """Return each row's class, label combination, or quantile bin of the first target."""
    y = labels.y[rows].reshape(len(rows), -1)
    if labels.task == "multilabel":
        return np.unique(y, axis=0, return_inverse=True)[1].ravel()
    if y.dtype.kind == "f":
        levels = np.arange(1, REGRESSION_STRATUM_COUNT) / REGRESSION_STRATUM_COUNT
        edges = np.sort(y[:, 0])[(levels * (len(y) - 1)).astype(int)]  # One sort is faster than `np.quantile`.
        return (y[:, 0] > edges[:, None]).sum(axis=0, dtype=np.uint8)
    return y[:, 0]


def _assign_stratified_folds(strata: Array, fold_count: int, rng: np.random.Generator) -> Array:
    _require_min_count(len(strata), fold_count, "rows")
    shuffled = rng.permutation(len(strata))
    strata = strata.astype(np.min_scalar_type(strata.max()))  # Narrow integers sort faster.
    folds = np.empty(len(strata), int)
    folds[shuffled[np.argsort(strata[shuffled], kind="stable")]] = np.arange(len(strata)) % fold_count
    return folds


def _assign_group_folds(groups: Array, strata: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Assign whole groups to folds, ordered by their rarest stratum and then by descending size."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _require_min_count(len(sizes), fold_count, "groups")
    frequency_ranks = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    rarest_strata = np.full(len(sizes), len(frequency_ranks))
    np.minimum.at(rarest_strata, groups, frequency_ranks[strata])
    folds, fold_sizes = np.empty(len(sizes), int), np.zeros(fold_count)
    order = np.lexsort((rng.random(len(sizes)), -sizes, rarest_strata))
    for start in range(0, len(order), fold_count):  # In each batch, the largest group goes to the smallest fold.
        batch = order[start : start + fold_count]
        batch = batch[np.argsort(-sizes[batch], kind="stable")]
        folds[batch] = np.argsort(fold_sizes, kind="stable")[: len(batch)]
        fold_sizes[folds[batch]] += sizes[batch]
    return folds[groups]


def _assign_time_folds(times: Array, fold_count: int) -> Array:
    """Split into `fold_count + 1` periods of similar size, keeping equal times together. The first is fold -1."""
    _, times, sizes = np.unique(times, return_inverse=True, return_counts=True)
    _require_min_count(len(sizes), fold_count + 1, "distinct times")
    earlier_counts = sizes.cumsum() - sizes
    fold_indices = np.arange(fold_count)
    starts = np.searchsorted(earlier_counts, (fold_indices + 1) * len(times) / (fold_count + 1))
    # No period may be empty.
    starts = np.maximum.accumulate(np.clip(starts - fold_indices, 1, len(sizes) - fold_count)) + fold_indices
    return np.searchsorted(starts, times, side="right") - 1
