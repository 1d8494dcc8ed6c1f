"""Row samples and test statistics that the validation rules share.

Matrices are `(..., columns, rows)`, so that every reduction runs over contiguous memory.
"""

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.data.relations import take_rows

SCREENING_ROW_COUNT = 256
"""Every candidate is measured on this many rows. Only a suspect is measured on more."""
CONFIRMATION_ROW_COUNT = 16_384
MAX_SAMPLE_CELLS = 1 << 21
MIN_ROW_COUNT = 20
"""The statistical rules are skipped for fewer rows."""
_CLIP_DEVIATIONS = 3.0
"""Standardized predictions are clipped here, so that a few outliers cannot make a z-score significant."""


def sample_rows(rows: Array, sample_size: int, seed: int = 0) -> Array:
    """A seeded, sorted sample of `rows`. A fixed stride would alias with folds assigned by `index % k`."""
    if len(rows) <= sample_size:
        return rows
    return rows[np.sort(np.random.default_rng(seed).choice(len(rows), sample_size, replace=False))]


def sample_rows_by_class(rows: Array, labels: Labels, sample_size: int) -> Array:
    """A sample with equally many rows of each class, as far as it has them. Other tasks get a uniform sample."""
    if labels.task not in ("binary", "multiclass") or len(rows) <= sample_size:
        return sample_rows(rows, sample_size)
    rows = np.random.default_rng(0).permutation(sample_rows(rows, 4 * CONFIRMATION_ROW_COUNT))
    rows = rows[np.argsort(labels.y[rows], kind="stable")]
    classes = labels.y[rows]
    rank_in_class = np.arange(len(rows)) - np.searchsorted(classes, classes)
    return np.sort(rows[np.argsort(rank_in_class, kind="stable")[:sample_size]])


def take_columns(values: Array, rows: Array) -> Array:
    """The `rows` of `(rows,)` or `(rows, columns)` values, as float64 `(columns, rows)`."""
    return np.ascontiguousarray(take_rows(values, rows).reshape(len(rows), -1).T, np.float64)


def encode_labels(labels: Labels, rows: Array) -> Array:
    """The perfect prediction for `rows`, as `(columns, rows)`."""
    if labels.task == "multiclass":
        return (labels.y[rows] == np.arange(len(labels.classes))[:, None]).astype(np.float64)
    return take_columns(labels.y, rows)


def standardize_columns(columns: Array) -> Array:
    """Each column with mean 0 and variance 1. A constant column becomes exactly 0."""
    centered = columns - columns[..., :1]
    centered -= centered.mean(axis=-1, keepdims=True)
    deviation = np.sqrt(np.einsum("...r,...r->...", centered, centered) / columns.shape[-1])[..., None]
    centered /= np.where(deviation > 0, deviation, 1)
    return centered


def standardize_and_clip(columns: Array) -> Array:
    clipped = standardize_columns(columns)
    np.clip(clipped, -_CLIP_DEVIATIONS, _CLIP_DEVIATIONS, out=clipped)
    clipped -= clipped.mean(axis=-1, keepdims=True)
    return clipped


def compute_association(first: Array, second: Array) -> Array:
    """The z-score of the covariance of two centered matrices, summed over their corresponding columns.

    The standard error comes from the rows' own products, so it holds for rare classes and skewed values.
    """
    products = np.einsum("...cr,...cr->...r", first, second)
    deviation = products.std(axis=-1)
    return np.asarray(products.mean(axis=-1) * np.sqrt(products.shape[-1]) / np.maximum(deviation, 1e-12))


def compute_correlation(first: Array, second: Array) -> float:
    """Pearson's correlation of two `(columns, rows)` matrices, pooled over the columns. It is 0 for a constant."""
    first, second = first - first[:, :1], second - second[:, :1]
    first, second = first - first.mean(axis=1, keepdims=True), second - second.mean(axis=1, keepdims=True)
    norm = np.sqrt((first**2).sum()) * np.sqrt((second**2).sum())
    return float((first * second).sum() / norm) if norm > 0 else 0.0


def compare_means(first: Array, second: Array) -> float:
    """Welch's z-score for the mean of `first` exceeding that of `second`."""
    standard_error = np.sqrt(first.var() / len(first) + second.var() / len(second))
    return float((first.mean() - second.mean()) / max(standard_error, 1e-12))


def compute_agreement_z_score(values: Array, labels: Labels) -> float:
    """By how many standard errors the predictions follow the labels more than shuffled ones would."""
    rows = np.arange(0, len(values), len(values) // 4096 | 1)
    rows = rows[np.isfinite(values[rows].reshape(len(rows), -1)[:, 0])]
    if not len(rows):
        return 0.0
    return compute_correlation(take_columns(values, rows), encode_labels(labels, rows)) * float(np.sqrt(len(rows)))
