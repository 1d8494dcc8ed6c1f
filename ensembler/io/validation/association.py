"""Files whose rows or columns were inferred, and that turn out to be independent of the labels.

A weak model on few rows also looks independent. So a file is rejected only if its predictions vary so much that, were
they calibrated, their association with the labels would be unmistakable.
"""

from collections.abc import Iterator

import numpy as np

from ensembler.data.options import format_option
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.statistics import compute_association, standardize_and_clip, take_columns

_MIN_EXPECTED_Z_SCORE = 8.0
_MIN_FRACTION_OF_EXPECTED = 0.3
"""An overconfident model passes with this fraction of the z-score that calibrated predictions would have."""
_PREDICTED_CLASS_EXPLAINED_VARIANCE = 0.04
"""Predicted classes vary fully however weak the model is, so no more than this is expected of them."""
_SIGNIFICANT_Z_SCORE = 3.0
_INDEPENDENT_Z_SCORE = 2.5
_MAX_REFERENCE_CANDIDATES = 32
_MIN_REFERENCE_Z_SCORE = 6.0


def _has_inferred_rows(context: PoolContext, index: int) -> bool:
    """A file's own copy of the labels confirms its row order as ids do."""
    candidate = context.candidates[index]
    has_labels = bool(candidate.label_columns) or (
        bool(candidate.files) and str(candidate.files[0]) == context.label_table.origin
    )
    return bool(candidate.files) and candidate.matched_by != "id" and not has_labels


def _has_inferred_columns(context: PoolContext, index: int) -> bool:
    candidate = context.candidates[index]
    return bool(candidate.files) and context.column_count > 1 and not candidate.prediction_columns


def _compute_expected_z_score(context: PoolContext, index: int) -> float:
    """A calibrated prediction's correlation with the labels is the ratio of their standard deviations."""
    predictions, targets = take_columns(context.values[index], context.uniform_rows), context.uniform_targets
    label_variance, row_count = targets.var(axis=1), float(targets.shape[1])
    if context.label_table.layout.is_classification:
        # A rare class gives as much evidence as few balanced rows, and class weights raise the mean prediction.
        row_count *= min(1.0, (2 if context.labels.task == "multiclass" else 4) * label_variance.sum())
        mean = predictions.mean(axis=1)
        label_variance = np.maximum(label_variance, mean * (1 - mean))
    explained = np.minimum(predictions.var(axis=1), label_variance) / np.maximum(label_variance, np.finfo(float).tiny)
    if np.isin(predictions, (0, 1)).all():
        explained = np.minimum(explained, _PREDICTED_CLASS_EXPLAINED_VARIANCE)
    return float(np.sqrt(row_count * explained.mean()))


def _average_candidates(context: PoolContext, indices: list[int]) -> np.ndarray:
    total = sum(map(context.standardize_candidate, indices), np.zeros_like(context.standardized_targets))
    return standardize_and_clip(total)


def check_pool_association(context: PoolContext) -> Iterator[Violation]:
    """No candidate predicts the labels."""
    indices = list(range(len(context.candidates)))
    # The highest of n independent z-scores is about sqrt(2 ln n). Candidates are correlated, so half of it is allowed.
    best_z_score = context.associations.max() - np.sqrt(np.log(len(indices)) / 2)
    if best_z_score > _SIGNIFICANT_Z_SCORE:
        return
    if not all(_has_inferred_rows(context, index) or _has_inferred_columns(context, index) for index in indices):
        return
    sample = indices[:: len(indices) // _MAX_REFERENCE_CANDIDATES + 1]
    expected = float(np.median([_compute_expected_z_score(context, index) for index in sample]))
    observed = max(
        best_z_score, compute_association(_average_candidates(context, sample), context.standardized_targets)
    )
    if expected < _MIN_EXPECTED_Z_SCORE or observed > min(_SIGNIFICANT_Z_SCORE, _MIN_FRACTION_OF_EXPECTED * expected):
        return
    causes = []
    if any(_has_inferred_rows(context, index) for index in indices):
        causes.append(
            "the rows, which have no ids, are in another order than the labels, such as fold by fold (save an id "
            f"column, and name it with {format_option('id')})"
        )
    if any(_has_inferred_columns(context, index) for index in indices):
        causes.append(f"the unnamed columns are in another order (state it with {format_option('classes')})")
    causes.append(f"these are the wrong labels (name the right ones with {format_option('target')})")
    yield Violation(
        f"No candidate predicts the labels in {context.label_table.origin} better than a constant: "
        f"{context.describe_candidates(indices)}. Likely causes: {'; '.join(causes)}.",
        tuple(indices),
    )


def check_row_order(context: PoolContext) -> Iterator[Violation]:
    """A file without ids is independent both of the labels and of the candidates that predict them."""
    z_scores = context.associations
    suspects = [
        index
        for index in np.flatnonzero(z_scores < _INDEPENDENT_Z_SCORE).tolist()
        if _has_inferred_rows(context, index)
    ]
    informative = np.flatnonzero(z_scores > _SIGNIFICANT_Z_SCORE)[:_MAX_REFERENCE_CANDIDATES].tolist()
    if not suspects or not informative:
        return
    reference = _average_candidates(context, informative)
    if compute_association(reference, context.standardized_targets) < _MIN_REFERENCE_Z_SCORE:
        return
    for index in suspects:
        is_independent = compute_association(context.standardize_candidate(index), reference) < _INDEPENDENT_Z_SCORE
        if is_independent and _compute_expected_z_score(context, index) >= _MIN_EXPECTED_Z_SCORE:
            yield Violation(
                f"{context.describe_candidates([index])} has no ids, and is independent of the labels and of the "
                "candidates that predict them. Its rows are probably in another order: save it with an id column.",
                (index,),
            )
