"""The members' test predictions, compared with their out-of-fold predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.io.dataset import Dataset
from ensembler.io.input_errors import combine_input_errors
from ensembler.io.tabular.label_encoding import estimate_central_range
from ensembler.io.tabular.value_checks import find_unpredicted_rows
from ensembler.io.validation.assignment import MAX_PERMUTED_COLUMNS, find_better_permutation, solve_assignment
from ensembler.io.validation.context import get_scored_rows
from ensembler.io.validation.scales import format_range, has_scale_mismatch
from ensembler.io.validation.statistics import (
    MAX_SAMPLE_CELLS,
    MIN_ROW_COUNT,
    compare_means,
    encode_labels,
    sample_rows,
    standardize_and_clip,
    take_columns,
)
from ensembler.utils.messages import format_list

_SAMPLE_ROW_COUNT = 4096
_MAX_REFERENCE_CANDIDATES = 64

_MIN_OOF_CORRELATION = 0.3
_MAX_RETAINED_CORRELATION = 0.5
"""A shift weakens the correlation between members. Another row order leaves less than this fraction of it."""
_MIN_DIFFERENCE_GROWTH = 0.25
"""Shuffling adds twice the correlation to the variance of two members' difference. This fraction of that must show."""
_INDEPENDENT_Z_SCORE = 3.5
_CORRELATION_DROP_Z_SCORE = 4.5

_QUANTILES = np.linspace(0.025, 0.975, 20)
_MIN_PROBABILITY_DISTANCE = 0.25
"""The total variation by which the mean probabilities must differ before their order is questioned."""
_MIN_TARGET_DISTANCE = 2.0
"""The same for targets, in standard deviations."""
_MAX_PERMUTED_DISTANCE_RATIO = 0.15

_IN_SAMPLE_ERROR_RATIO = 2.5
"""An in-sample candidate leaves this many times less of the labels' variance unexplained than an out-of-fold one."""
_IN_SAMPLE_SLOPE = 1.04
"""The labels' slope on predictions that were pulled toward them. Calibrated predictions have a slope of 1."""
_IN_SAMPLE_CONFIDENCE_RATIO = 1.1
_IN_SAMPLE_Z_SCORE = 2.0


@dataclass(frozen=True)
class _Samples:
    """Row samples of the members' predictions, as `(members, columns, rows)`."""

    dataset: Dataset
    origins: Sequence[str]
    oof_rows: Array
    oof: Array
    test: Array

    @cached_property
    def targets(self) -> Array:
        return encode_labels(self.dataset.labels, self.oof_rows)


def _describe_scale_mismatch(test: Array, oof: Array, layout: Layout) -> str | None:
    """How a member's test predictions are another kind of value than those that it was weighted by."""
    is_mismatch = False
    if layout.task == "regression" and len(test) >= 5:
        is_mismatch = has_scale_mismatch(estimate_central_range(test), (float(oof.min()), float(oof.max())))
    elif layout.is_classification and len(test) >= MIN_ROW_COUNT:
        if np.isin(test, (0, 1)).all() and np.isin(oof, (0, 1)).mean() < 0.5:
            return "has only 0 and 1, like predicted classes, but those out of fold are probabilities or scores"
        low, high = np.array([test.min(), oof.min()]), np.array([test.max(), oof.max()])
        is_probability = (low > -0.01) & (high < 1.01)
        is_mismatch = is_probability[0] != is_probability[1] and (low.min() < -1 or high.max() > 2)
    return (
        f"has predictions from {format_range(test)}, but those out of fold run from {format_range(oof)}"
        if is_mismatch
        else None
    )


def _compute_covariances(predictions: Array) -> Array:
    """Between members, summed over the columns. A constant member has exactly 0."""
    centered = predictions - predictions[..., :1]
    centered = (centered - centered.mean(axis=-1, keepdims=True)).reshape(len(predictions), -1)
    return np.asarray(centered @ centered.T / predictions.shape[-1])


def _normalize_covariances(covariances: Array, variances: Array) -> Array:
    deviations = np.sqrt(np.where(variances > 0, variances, np.inf))
    return np.asarray(covariances / deviations / deviations[:, None])


def _select_conflicting_members(samples: _Samples, conflicts: Array) -> Iterator[tuple[int, int, str]]:
    """The fewest members that explain a symmetric matrix of conflicts, each with a member it conflicts with."""
    conflicts = conflicts.copy()
    while conflicts.any():
        conflict_counts = conflicts.sum(axis=1)
        member = int(conflict_counts.argmax())
        other = int(conflicts[member].argmax())
        is_ambiguous = conflict_counts[other] == conflict_counts[member]
        yield member, other, "one of them" if is_ambiguous else samples.origins[member]
        conflicts[member] = conflicts[:, member] = False


def _check_member_correlations(samples: _Samples) -> Iterator[str]:
    """Members that agree out of fold agree on the test rows too."""
    oof_covariances, test_covariances = _compute_covariances(samples.oof), _compute_covariances(samples.test)
    oof = _normalize_covariances(oof_covariances, oof_covariances.diagonal())
    test = _normalize_covariances(test_covariances, test_covariances.diagonal())
    oof_count, test_count = samples.oof.shape[-1], samples.test.shape[-1]
    # On a narrower population members correlate less, but their differences do not grow.
    scaled = _normalize_covariances(test_covariances, oof_covariances.diagonal())
    difference_growth = scaled.diagonal() + scaled.diagonal()[:, None] - 2 * scaled - (2 - 2 * oof)
    has_diverged = difference_growth > _MIN_DIFFERENCE_GROWTH * 2 * oof
    drop = np.arctanh(oof.clip(-0.999, 0.999)) - np.arctanh(test.clip(-0.999, 0.999))
    varies = test_covariances.diagonal() > 0
    conflicts = (
        (oof > _MIN_OOF_CORRELATION)
        & (test < np.minimum(_INDEPENDENT_Z_SCORE / np.sqrt(test_count), _MAX_RETAINED_CORRELATION * oof))
        & (drop > _CORRELATION_DROP_Z_SCORE * np.sqrt(1 / (oof_count - 3) + 1 / (test_count - 3)))
        & has_diverged
        & varies
        & varies[:, None]
    )
    for member, other, suspect in _select_conflicting_members(samples, conflicts & conflicts.T):
        is_inverted = test[member, other] < -_INDEPENDENT_Z_SCORE / np.sqrt(test_count)
        cause = "is inverted, or has its columns in another order" if is_inverted else "has its rows in another order"
        yield (
            f"{samples.origins[member]} and {samples.origins[other]} have a correlation of {test[member, other]:.2f}, "
            f"but their members have {oof[member, other]:.2f} out of fold. Probably {suspect} {cause}, or is another "
            "model's. Save test predictions with ids, and with the columns of the out-of-fold ones."
        )


def _check_member_columns(samples: _Samples) -> Iterator[str]:
    """A member's column correlates best with the same column of another member, as it does out of fold."""
    member_count, column_count, _ = samples.oof.shape
    if not 1 < column_count <= MAX_PERMUTED_COLUMNS:
        return
    oof, test = standardize_and_clip(samples.oof), standardize_and_clip(samples.test)
    conflicts = np.zeros((member_count, member_count), bool)
    # Each member is compared with the next two, which is enough to tell which of a pair differs.
    for member in range(member_count):
        for other in {(member + 1) % member_count, (member + 2) % member_count} - {member}:
            z_scores = test[member] @ test[other].T / np.sqrt(test.shape[-1])
            if (permutation := find_better_permutation(z_scores, member_count)) is not None:
                oof_scores = oof[member] @ oof[other].T
                if oof_scores.trace() > oof_scores[np.arange(column_count), permutation].sum():
                    conflicts[member, other] = conflicts[other, member] = True
    for member, other, suspect in _select_conflicting_members(samples, conflicts):
        yield (
            f"{samples.origins[member]} and {samples.origins[other]} agree far better with their columns permuted, "
            f"unlike their members out of fold. Probably {suspect} has its columns in another order. Save them in "
            f"the order {format_list(samples.dataset.layout.order, 20)}, or with those names."
        )


def _check_column_distributions(samples: _Samples) -> Iterator[str]:
    """The columns have each other's distributions. This also detects an error that every member has."""
    layout = samples.dataset.layout
    if layout.task == "regression" or samples.oof.shape[1] > MAX_PERMUTED_COLUMNS:
        return
    for origin, oof, test in zip(samples.origins, samples.oof, samples.test, strict=True):
        if layout.is_classification and (oof.min() < 0 or oof.max() > 1):
            continue
        if layout.task == "binary":
            oof, test = np.concatenate([1 - oof, oof]), np.concatenate([1 - test, test])
        limit = 2 * (
            _MIN_PROBABILITY_DISTANCE if layout.is_classification else _MIN_TARGET_DISTANCE * oof.std(axis=1).mean()
        )
        if abs(oof.mean(axis=1) - test.mean(axis=1)).sum() <= limit * (2 if layout.task == "binary" else 1):
            continue
        distances = abs(
            np.quantile(oof, _QUANTILES, axis=1)[..., None] - np.quantile(test, _QUANTILES, axis=1)[:, None]
        )
        distances = distances.mean(axis=0)
        permuted_distance = distances[np.arange(len(oof)), solve_assignment(-distances)].sum()
        if permuted_distance < _MAX_PERMUTED_DISTANCE_RATIO * distances.trace():
            cause = "is inverted" if layout.task == "binary" else "has its columns in another order"
            yield (
                f"{origin} has the means {format_list([f'{mean:.3g}' for mean in test.mean(axis=1)], 8)} for "
                f"{format_list(layout.classes, 8)}, but its member has "
                f"{format_list([f'{mean:.3g}' for mean in oof.mean(axis=1)], 8)} out of fold. Probably it {cause}. "
                "Save it with the columns of the out-of-fold predictions."
            )


def _fit_labels(predictions: Array, targets: Array) -> tuple[float, float]:
    """The slope of the labels on the predictions, and the fraction of their variance that it leaves unexplained."""
    covariances = _compute_covariances(np.stack([predictions, targets]))
    if not covariances.diagonal().all():
        return 0.0, 1.0
    slope = covariances[0, 1] / covariances[0, 0]
    return float(slope), float(1 - slope * covariances[0, 1] / covariances[1, 1])


def _compute_impurity(probabilities: Array) -> Array:
    """Each row's squared error, were its probabilities calibrated."""
    return np.asarray((probabilities * (1 - probabilities)).sum(axis=0))


def _has_lost_confidence(samples: _Samples, member: int) -> bool:
    """Whether the test predictions are less confident than averaging the folds' models would make them.

    Averaging removes only the variance between the models, which is part of the out-of-fold error.
    """
    oof, test, targets = samples.oof[member], samples.test[member], samples.targets
    if samples.dataset.layout.is_classification and oof.min() >= 0 and oof.max() <= 1:
        bound = _compute_impurity(oof) + ((oof - targets) ** 2).sum(axis=0)
        higher, lower = _compute_impurity(test), bound
    else:
        higher, lower = (((part - part.mean(axis=1, keepdims=True)) ** 2).sum(axis=0) for part in (oof, test))
        higher = higher * (1 - _fit_labels(oof, targets)[1])
    is_large = higher.mean() > _IN_SAMPLE_CONFIDENCE_RATIO * lower.mean()
    return bool(is_large and compare_means(higher, lower) > _IN_SAMPLE_Z_SCORE)


def _check_in_sample(samples: _Samples) -> Iterator[str]:
    """A member is far better than the other candidates on the training rows, and only there so confident."""
    fits = [_fit_labels(oof, samples.targets) for oof in samples.oof]
    has_lost_confidence = [_has_lost_confidence(samples, member) for member in range(len(fits))]
    suspects = [member for member, fit in enumerate(fits) if fit[0] > _IN_SAMPLE_SLOPE and has_lost_confidence[member]]
    if not suspects:
        return
    pool = samples.dataset.pool.values
    references = (pool[index] for index in sample_rows(np.arange(len(pool)), _MAX_REFERENCE_CANDIDATES))
    pool_fits = [
        *fits,
        *(_fit_labels(take_columns(values, samples.oof_rows), samples.targets) for values in references),
    ]
    slopes, errors = np.array(pool_fits).T
    for member in suspects:
        error = fits[member][1]
        is_peer = errors < _IN_SAMPLE_ERROR_RATIO * error
        # If a member that is far worse lost its confidence too, the test rows are simply harder.
        is_shift = any(lost and not peer for lost, peer in zip(has_lost_confidence, is_peer, strict=False))
        if is_peer.all() or is_shift or (slopes[is_peer] <= 1).any():
            continue
        yield (
            f"{samples.origins[member]} is far less confident than its member's training predictions, which leave "
            f"{error:.1%} of the labels' variance unexplained, against {errors[~is_peer].min():.1%} or more for other "
            "candidates. They are probably in-sample, not out of fold. Save out-of-fold predictions, or remove "
            "the candidate."
        )


TEST_RULES: dict[str, Callable[[_Samples], Iterator[str]]] = {
    "member_columns": _check_member_columns,
    "member_correlations": _check_member_correlations,
    "column_distributions": _check_column_distributions,
    "in_sample": _check_in_sample,
}
"""Statistical evidence, specific causes first. `confirm_alignment` skips these."""


def _select_shared_rows(test_values: Sequence[Array]) -> tuple[list[Array], bool]:
    """Return the rows that all members predict and True, or if those are too few, each member's own rows and False."""
    masks = [~find_unpredicted_rows(values) for values in test_values]
    if (is_shared := np.all(masks, axis=0)).sum() >= MIN_ROW_COUNT:
        return [values[is_shared] for values in test_values], True
    return [values[mask] for values, mask in zip(test_values, masks, strict=True)], False


def validate_test_predictions(
    dataset: Dataset,
    members: Sequence[str],
    test_values: Sequence[Array],
    origins: Sequence[str],
    confirm_alignment: bool,
) -> None:
    """Raise `InputError` if the test predictions of `members`, read from `origins`, are unlike the out-of-fold ones."""
    oof_values = [dataset.pool.values[dataset.pool.names.index(name)] for name in members]
    if set(members) & set(dataset.layout.partial):
        test_values, is_comparable = _select_shared_rows(test_values)
        confirm_alignment = confirm_alignment or not is_comparable
    errors = [
        f"{origin} {mismatch}. Save both on one scale."
        for origin, test, oof in zip(origins, test_values, oof_values, strict=True)
        if (mismatch := _describe_scale_mismatch(test, oof, dataset.layout))
    ]
    if errors:
        raise combine_input_errors(errors)
    sample_size = min(_SAMPLE_ROW_COUNT, 4 * MAX_SAMPLE_CELLS // (len(members) * oof_values[0][0].size))
    oof_rows = sample_rows(get_scored_rows(dataset.labels), sample_size)
    test_rows = sample_rows(np.arange(len(test_values[0])), sample_size)
    if confirm_alignment or min(len(oof_rows), len(test_rows)) < MIN_ROW_COUNT:
        return
    samples = _Samples(
        dataset,
        origins,
        oof_rows,
        np.stack([take_columns(values, oof_rows) for values in oof_values]),
        np.stack([take_columns(values, test_rows) for values in test_values]),
    )
    for rule in TEST_RULES.values():
        if errors := list(rule(samples)):
            override = f"If the files are right, set {format_option('confirm-alignment')}."
            raise combine_input_errors([f"{error} {override}" for error in errors])
