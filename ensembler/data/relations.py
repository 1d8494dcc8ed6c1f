"""Row subsets and bootstrap units that follow the groups, folds and times in `Labels`."""

from dataclasses import replace

import numpy as np

from ensembler.data.pool import Array, Labels

MIN_TIME_BLOCK_COUNT = 20
"""Times are resampled in the square root of the row count of blocks, and at least this many."""


def take_rows(values: Array, rows: Array | slice) -> Array:
    """Return `values[rows]` for indices or a slice. `take` is several times faster, but would copy a strided array."""
    return values[rows] if isinstance(rows, slice) or not values.flags.c_contiguous else values.take(rows, axis=0)


def select_rows(labels: Labels, rows: Array) -> Labels:
    """Return the labels and relations of `rows`, which is a mask or an index array."""
    fields = ("y", "weights", "groups", "folds", "times", "probabilities", "label_mask")
    arrays = {name: getattr(labels, name) for name in fields}
    return replace(
        labels,
        columns={name: values[rows] for name, values in labels.columns.items()},
        **{name: values[rows] for name, values in arrays.items() if values is not None},
    )


def compute_sampling_units(labels: Labels, rows: Array) -> Array:
    """Number `rows` from 0 by the unit that a bootstrap draws: a block of consecutive times, a group, or the row."""
    groups = None if labels.groups is None else encode_values(labels.groups[rows])
    if labels.times is None:
        return np.arange(len(rows)) if groups is None else groups
    times = labels.times[rows]
    block_count = max(MIN_TIME_BLOCK_COUNT, int(np.sqrt(len(rows))))
    blocks = encode_values(np.searchsorted(np.sort(times), times) * block_count // len(rows))
    if groups is None:
        return blocks
    first_blocks = np.full(groups.max() + 1, blocks.max())
    np.minimum.at(first_blocks, groups, blocks)
    units = encode_values(first_blocks[groups])
    # In panel data nearly every group starts in the first block, which would leave a single unit.
    return units if 2 * units.max() >= blocks.max() else groups


def encode_values(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]
