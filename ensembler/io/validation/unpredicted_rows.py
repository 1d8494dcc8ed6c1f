"""Rows that no fold predicted, which still hold the constant that the array was filled with.

Honest models repeat values too: trees, nearest neighbors, clipped regression and models of zero-inflated targets.
A filler differs in where it lies (one block of rows, or apart from the other values) or in that the labels of its
rows are like any others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.relations import take_rows
from ensembler.io.tabular.label_encoding import format_rows
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.statistics import SCREENING_ROW_COUNT, compare_means, take_columns
from ensembler.utils.messages import format_list

_MIN_SCREENING_TIES = 4
_MIN_BLOCK_SIZE = 10
_MIN_RUN_RATIO = 5
"""A block is this many times as long as any other run of equal values."""
_MAX_CHANCE_OF_RUN = 1e-6
_MIN_BLOCK_PURITY = 0.95
"""A block with this fraction of all the rows that have its value needs no evidence from the labels."""
_MIN_FOLD_FRACTION = 0.04
_MAX_FOLD_FRACTION = 0.55
_MIN_TIE_RATIO = 4
"""A scattered filler is this many times as frequent as any other value."""
_MAX_CONTINUOUS_TIE_FRACTION = 0.1
_SUPPORT_Z_SCORE = 3.0
_CONTRADICTION_Z_SCORE = 4.0
_ENRICHMENT_Z_SCORE = 2.0
_MAX_RULE_ERROR_RATIO = 0.1
"""A rule such as "a closed store sells nothing" has labels this much nearer to its value than the other rows have."""
_MAX_GATE_ERROR_RATIO = 0.5
"""The same for a forest or a first-stage classifier that gives some rows exactly that value."""
_GAP_RADIUS = 0.25
_GAP_DENSITY = 0.2
"""Beside a clipping bound, at least this fraction of the nearest values lies within `_GAP_RADIUS` of their range."""
_GAP_Z_SCORE = 2.3
_MAX_CORROBORATING_CANDIDATES = 4
_CONFIDENT_PROBABILITY = 0.9
_FLOAT32_TOLERANCE = 1e-6
"""A prediction equals a label that it differs from by this fraction, as when it was stored in float32."""


@dataclass(frozen=True)
class _Tie:
    """The rows of a sample that share one prediction."""

    value: Array
    mask: Array
    offsets: Array
    """The other rows' predictions minus `value`, as `(columns, rows)`."""
    label_distances: Array
    """From each row's label to `value`. It is negative for a label beyond an extreme `value`."""
    is_extreme: bool
    """Whether `value` is below or above all other predictions."""
    is_continuous: bool
    """Whether no value is frequent among the other rows."""
    is_dominant: bool

    @property
    def is_exact(self) -> bool:
        return not self.label_distances[self.mask].any()

    def find_neighbors(self) -> tuple[Array, Array]:
        """Among the other rows, the indices of those with the nearest predictions, and their distances."""
        distances = np.linalg.norm(self.offsets, axis=0)
        neighbor_count = max(1, min(int(self.mask.sum()), len(distances) // 3))
        indices = np.flatnonzero(distances <= np.partition(distances, neighbor_count - 1)[neighbor_count - 1])
        return indices, distances[indices]

    def has_gap(self) -> bool:
        """Whether the other values stop short of this one. Clipped values reach up to their bound."""
        return _is_sparse_near_zero(self.find_neighbors()[1])

    def has_tail(self) -> bool:
        """Whether the other values thin out toward this one. Thresholded values end abruptly."""
        distances = self.find_neighbors()[1]
        return _is_sparse_near_zero(distances - distances.min())


def _is_sparse_near_zero(distances: Array) -> bool:
    expected = _GAP_DENSITY * len(distances)
    observed = (distances <= _GAP_RADIUS * distances.max()).sum()
    return bool(observed <= expected - _GAP_Z_SCORE * np.sqrt(expected * (1 - _GAP_DENSITY)))


def _hash_rows(columns: Array) -> Array:
    """One number for each row of `(..., columns, rows)`, equal for equal rows."""
    return np.asarray((columns * np.sqrt(np.arange(1, columns.shape[-2] + 1))[:, None]).sum(axis=-2))


def _get_run_bounds(keys: Array) -> Array:
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))


def _describe_tie(predictions: Array, targets: Array, keys: Array, key: float) -> _Tie:
    mask = keys == key
    value = predictions[:, mask.argmax(), None]
    other_counts = np.unique(keys[~mask], return_counts=True)[1]
    offsets = predictions[:, ~mask] - value
    is_extreme = len(value) == 1 and bool(offsets.min() > 0 or offsets.max() < 0)
    residuals = np.where(abs(targets - value) <= _FLOAT32_TOLERANCE * abs(value), 0, targets - value)
    return _Tie(
        value[:, 0],
        mask,
        offsets,
        residuals[0] * np.sign(offsets[0, 0]) if is_extreme else np.linalg.norm(residuals, axis=0),
        is_extreme=is_extreme,
        is_continuous=other_counts.max() <= _MAX_CONTINUOUS_TIE_FRACTION * other_counts.sum(),
        is_dominant=mask.sum() >= _MIN_TIE_RATIO * other_counts.max(),
    )


def _find_block(keys: Array) -> slice | None:
    """The one run of equal values that neither chance nor the sort order of the rows explains."""
    bounds = _get_run_bounds(keys)
    lengths = np.diff(bounds)
    longest = int(lengths.argmax())
    length, block = int(lengths[longest]), slice(bounds[longest], bounds[longest + 1])
    if length < _MIN_BLOCK_SIZE or len(keys) - length < _MIN_BLOCK_SIZE:
        return None
    has_value = keys[bounds[:-1]] == keys[block.start]
    # Several folds may be missing, so other long runs of the same value count as blocks too.
    other_lengths = lengths[~has_value | (lengths * _MIN_RUN_RATIO <= length)]
    if length < _MIN_RUN_RATIO * other_lengths.max():
        return None
    # A frequent value has runs of every length, which must count toward its frequency outside the blocks.
    is_outside = ~has_value | (2 * lengths <= length)
    fraction = lengths[has_value & is_outside].sum() / lengths[is_outside].sum()
    return block if len(keys) * fraction**length < _MAX_CHANCE_OF_RUN else None


def _is_filled_block(tie: _Tie, block_distances: Array) -> bool:
    """On rows sorted by label or by a trend, a valid model also has a block. The labels must then confirm it."""
    other_distances = tie.label_distances[~tie.mask]
    if not tie.is_continuous and tie.mask.mean() > _MAX_FOLD_FRACTION:
        return False
    if not block_distances.any() and (other_distances != 0).mean() > 1 - _MAX_CONTINUOUS_TIE_FRACTION:
        return False
    if tie.is_continuous and tie.has_gap() and len(block_distances) > _MIN_BLOCK_PURITY * tie.mask.sum():
        return True
    if not block_distances.any():
        return False
    if tie.is_continuous and not tie.is_extreme:
        return True
    return compare_means(other_distances, block_distances) < _SUPPORT_Z_SCORE or _is_contradicted(tie)


def _is_contradicted(tie: _Tie) -> bool:
    """Whether the labels of the tied rows are further from the value than those of the nearest predictions."""
    tied, others = tie.label_distances[tie.mask], tie.label_distances[~tie.mask]
    neighbors = others[tie.find_neighbors()[0]]
    is_typical = abs(tied.mean() - others.mean()) < abs(tied.mean() - neighbors.mean()) or tied.mean() > others.mean()
    # The neighbors' labels may all be equal by chance, so their variance is taken as no less than that of the tie.
    standard_error = np.sqrt(tied.var() / len(tied) + max(tied.var(), neighbors.var()) / len(neighbors))
    is_significant = tied.mean() - neighbors.mean() > _CONTRADICTION_Z_SCORE * standard_error
    return bool(len(neighbors) >= _MIN_BLOCK_SIZE and is_typical and is_significant)


def _is_corroborated(context: PoolContext, index: int, tie: _Tie) -> bool:
    """Whether another candidate is also nearer to the value in the tied rows. A shuffled fold's rows are random."""
    candidate_count = len(context.values)
    for step in range(1, min(candidate_count, _MAX_CORROBORATING_CANDIDATES + 1)):
        predictions = take_columns(context.values[(index + step) % candidate_count], context.uniform_rows)
        distances = np.linalg.norm(predictions - tie.value[:, None], axis=0)
        if compare_means(distances[~tie.mask], distances[tie.mask]) > _CONTRADICTION_Z_SCORE:
            return True
    return False


def _is_scattered_filler(context: PoolContext, index: int, tie: _Tie, is_shared: bool) -> bool:
    """`is_shared` says that another candidate has a tie in exactly these rows, which clipping would not give."""
    if tie.is_exact:
        return False
    tied, others = tie.label_distances[tie.mask], tie.label_distances[~tie.mask]
    targets, is_classification = context.uniform_targets, context.label_table.layout.is_classification
    is_inflated = not is_classification and (tie.label_distances == 0).mean() > tie.mask.mean() / _MIN_TIE_RATIO
    if is_inflated:
        predicts_labels = np.isin(tie.offsets[0] + tie.value[0], targets[0]).mean() > 0.5
        if predicts_labels or compare_means(tied == 0, others == 0) > _ENRICHMENT_Z_SCORE:
            return False
    is_outstanding = tie.is_continuous and tie.is_dominant
    if (is_outstanding or not tie.value.any()) and _is_contradicted(tie):
        return True
    fraction = tie.mask.mean()
    if not is_outstanding or fraction < _MIN_FOLD_FRACTION or (fraction > _MAX_FOLD_FRACTION and tie.value.any()):
        return False
    if is_shared:
        return bool(tied.mean() > _MAX_RULE_ERROR_RATIO * others.mean())
    if _is_corroborated(context, index, tie):
        return False
    if tie.is_extreme and not is_inflated and tie.has_gap() and tie.has_tail():
        return bool(tied.mean() > _MAX_GATE_ERROR_RATIO * others.mean())
    is_clipped = tie.is_extreme and not tie.has_gap()
    is_thresholded = not is_classification and not tie.is_extreme and tie.has_gap()
    if is_inflated or is_clipped or is_thresholded or fraction > _MAX_FOLD_FRACTION:
        return False
    return compare_means(others, tied) < (_ENRICHMENT_Z_SCORE if tie.is_extreme else _SUPPORT_Z_SCORE)


def _screen_for_ties(context: PoolContext) -> Array:
    """The candidates that repeat a value in a small sample, other than a confident class."""
    suspects = []
    for batch in context.iterate_batches(context.screening_rows):
        keys = _hash_rows(batch)
        if context.labels.task == "multiclass":
            keys[batch.max(axis=1) > _CONFIDENT_PROBABILITY] = np.nan
        keys.sort(axis=1)
        suspects.append((keys[:, _MIN_SCREENING_TIES - 1 :] == keys[:, : 1 - _MIN_SCREENING_TIES]).any(axis=1))
    return np.flatnonzero(np.concatenate(suspects))


def _find_ties(context: PoolContext, predictions: Array, keys: Array) -> Iterator[_Tie]:
    """The most frequent value, and zero."""
    distinct, counts = np.unique(keys, return_counts=True)
    is_tested = (distinct == 0) | (np.arange(len(counts)) == counts.argmax())
    for key in distinct[is_tested & (counts >= _MIN_BLOCK_SIZE) & (counts <= len(keys) - _MIN_BLOCK_SIZE)]:
        yield _describe_tie(predictions, context.uniform_targets, keys, key)


def _find_fillers(context: PoolContext) -> dict[int, Array]:
    """The filler of each candidate that has one."""
    suspects = _screen_for_ties(context).tolist()
    if not suspects:
        return {}
    rows, targets, labels = context.uniform_rows, context.uniform_targets, context.labels
    row_orders = [np.arange(len(rows))]
    row_orders += [np.argsort(key[rows], kind="stable") for key in (labels.folds, labels.times) if key is not None]
    fillers: dict[int, Array] = {}
    first_by_mask: dict[bytes, tuple[int, int, Array]] = {}
    for index in suspects:
        predictions = take_columns(context.values[index], rows)
        keys = _hash_rows(predictions)
        for order in row_orders:
            if block := _find_block(keys[order]):
                tie = _describe_tie(predictions, targets, keys, keys[order[block.start]])
                if _is_filled_block(tie, tie.label_distances[order[block]]):
                    fillers[index] = tie.value
        for tie in () if index in fillers else _find_ties(context, predictions, keys):
            # Rescaled copies of one clipped model share their tie too, but they also share their ranks.
            ranking = hash(np.argsort(keys[:SCREENING_ROW_COUNT], kind="stable").tobytes())
            first = first_by_mask.setdefault(np.packbits(tie.mask).tobytes(), (index, ranking, tie.value))
            if _is_scattered_filler(context, index, tie, is_shared=first[1] != ranking):
                fillers[index] = tie.value
                fillers.setdefault(first[0], first[2])
    return fillers


def find_shared_zero_rows(context: PoolContext) -> Array | None:
    """Return a mask of the rows that all of several candidates fill with zeros, as after a time-series split.

    Some candidate must have no other zeros, since those could not be told from the filler.
    """
    rows = context.scored_rows
    for values in context.values:
        is_zero = ~take_rows(values, rows).reshape(len(rows), -1).any(axis=1)
        if len(rows := rows[is_zero]) < _MIN_BLOCK_SIZE:
            return None
    if len(context.values) < 2 or len(rows) > len(context.scored_rows) - _MIN_BLOCK_SIZE:
        return None
    for index, filler in _find_fillers(context).items():
        scored_values = take_rows(context.values[index], context.scored_rows)
        zero_count = np.count_nonzero(~scored_values.reshape(len(scored_values), -1).any(axis=1))
        if not filler.any() and zero_count == len(rows):
            return np.isin(np.arange(len(context.labels)), rows)
    return None


def check_unpredicted_rows(context: PoolContext) -> Iterator[Violation]:
    for index, value in sorted(_find_fillers(context).items()):
        mask = (context.values[index].reshape(len(context.labels), -1) == value).all(axis=1)
        shown = format_list([f"{number:.4g}" for number in (value if np.ptp(value) else value[:1])])
        yield Violation(
            f"{context.describe_candidates([index])} is exactly {shown} in {format_rows(mask)}, unlike its other "
            "predictions. Was a fold never filled in? Predict those rows, or save NaN in them.",
            (index,),
        )
