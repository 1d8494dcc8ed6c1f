"""The rows on which one meta-model is fitted."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.data.splits import CvSplits
from ensembler.stacking.correction import InputScaling
from ensembler.stacking.links import Link, to_columns

MIN_RELATIVE_SPREAD = 1e-7
"""Differences below this fraction of the blend's standard deviation are rounding errors, and are not amplified."""


@dataclass(frozen=True)
class InnerFolds:
    """Rows in an order in which every training and validation set is a union of consecutive ranges, the cells.

    The cells' gradients and Hessians then add up to those of each fold, after one pass over the rows.

    Attributes:
        rows: The row indices, `(rows,)`.
        cells: The ranges of `rows`.
        is_training: Whether each fold trains on each cell, `(folds, cells)`.
        validation_folds: The fold that predicts each cell, or -1, `(cells,)`.
    """

    rows: Array
    cells: list[slice]
    is_training: Array
    validation_folds: Array

    @classmethod
    def from_splits(cls, splits: CvSplits, rows: Array) -> "InnerFolds":
        masks = np.array([splits.get_masks(fold)[0] for fold in range(len(splits))])
        codes = (splits.row_folds + 1).astype(np.min_scalar_type(len(masks) + 1 << len(masks)))
        for mask in masks:
            codes = 2 * codes + mask
        rows = rows[np.argsort(codes[rows], kind="stable")]
        starts = [0, *(1 + np.flatnonzero(np.diff(codes[rows]) != 0)).tolist()]
        cells = [slice(start, stop) for start, stop in pairwise([*starts, len(rows)])]
        return cls(rows, cells, masks[:, rows[starts]], splits.row_folds[rows[starts]])

    @property
    def cell_sizes(self) -> Array:
        return np.array([cell.stop - cell.start for cell in self.cells])

    @property
    def validation_rows(self) -> slice:
        """The rows that some fold predicts. The first period of a time series comes before them."""
        return slice(self.cells[int(np.argmax(self.validation_folds >= 0))].start, None)


def encode_label_columns(labels: Labels, rows: Array) -> Array:
    """Return the labels of `rows` in the shape of predictions, `(columns, rows)`."""
    if labels.probabilities is not None:
        return to_columns(labels.probabilities[rows])
    if labels.task == "multiclass":
        return (labels.y[rows] == np.arange(len(labels.classes))[:, None]).astype(np.float64)
    return to_columns(labels.y[rows])


def normalize_weights(labels: Labels, sample_weight: Array, rows: Array) -> Array:
    """Return the float32 weights of `rows` with mean 1, `(1, rows)`, or `(columns, rows)` if labels are missing."""
    weights = sample_weight[rows]
    weights = (weights * (1 / weights.mean())).astype(np.float32)[None]
    return weights if labels.label_mask is None else weights * labels.label_mask[rows].T


def standardize_inputs(
    link: Link, names: tuple[str, ...], level: Array, inputs: Array, is_pooled: bool
) -> InputScaling:
    """Fit the scaling, and overwrite `inputs` with the result of its `compute_inputs` on the training rows.

    Args:
        link: The link function.
        names: The candidates.
        level: The link of the blend, `(columns, rows)`.
        inputs: `(columns, 1 + names, rows)`. From index 1, it holds each candidate's link minus `level`.
        is_pooled: Whether the columns have the same units, and therefore share their statistics.
    """
    differences = inputs[:, 1:]
    mean_squares = np.vecdot(differences, differences).astype(np.float64) / level.shape[1]
    if is_pooled:
        centers, scales, mean_squares = level.mean(), level.std(), mean_squares.mean(axis=0, keepdims=True)
    else:
        centers, scales = level.mean(axis=1), level.std(axis=1)
    centers, scales, spreads = (
        np.broadcast_to(values, len(level)) for values in (centers, scales, np.sqrt(np.median(mean_squares, axis=1)))
    )
    scales = np.where(scales > MIN_RELATIVE_SPREAD * abs(centers), scales, 1.0)
    spreads = np.where(spreads > MIN_RELATIVE_SPREAD * scales, spreads, scales)
    inputs[:, 0] = (level - centers[:, None]) / scales[:, None]
    differences /= spreads.astype(inputs.dtype)[:, None, None]
    return InputScaling(
        link=link,
        names=names,
        centers=centers.tolist(),
        scales=scales.tolist(),
        spreads=spreads.tolist(),
        # The bounds include 0, which is the input of an absent member.
        lower_bounds=inputs.min(axis=2).min(axis=0, initial=0).tolist(),
        upper_bounds=inputs.max(axis=2).max(axis=0, initial=0).tolist(),
    )
