"""Scores of a metric of decisions when offsets are added to the logits of the classes."""

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.relations import take_rows
from ensembler.scoring.metric import make_exact_scorer
from ensembler.search.problem import Problem
from ensembler.stacking.links import to_columns


class ClassOffsetScorer:
    """Scores the multiclass probabilities `y_pred` through confusion matrices, whose cells are weighted rows."""

    def __init__(self, problem: Problem, y_pred: Array) -> None:
        rows, self._problem, self._class_count = problem.weighted_rows, problem, y_pred.shape[1]
        self._columns, self._weights = to_columns(take_rows(y_pred, rows), np.float32), problem.w[rows]
        self._first_cells = problem.labels.y[rows].astype(np.intp) * self._class_count

    def score_line(self, offsets: Array) -> list[float]:
        """Return the signed score for each row of `offsets` `(points, classes)`, which lie in order on a line.

        The offsets at which a row gets one decision form a convex set. So only the rows whose decisions differ at the
        two ends are decided again for each point.
        """
        factors = np.exp(offsets - offsets.max(axis=1, keepdims=True)).astype(np.float32)[..., None]
        first, last = (_find_largest(self._columns * factors[end]) for end in (0, -1))
        is_stable, cell_count = first == last, self._class_count**2
        stable_weights = np.bincount(self._first_cells + first, self._weights * is_stable, cell_count)
        rows = np.flatnonzero(~is_stable)
        columns, first_cells, weights = self._columns.take(rows, axis=1), self._first_cells[rows], self._weights[rows]
        row_cells = np.array([first_cells + _find_largest(columns * point) for point in factors])
        is_used = stable_weights > 0  # With many classes, most cells are empty.
        is_used[row_cells] = True
        labels, decisions = np.divmod(cells := np.flatnonzero(is_used), self._class_count)
        y_true, one_hot = labels.astype(self._problem.y_true.dtype), decisions[:, None] == np.arange(self._class_count)
        score_weights = make_exact_scorer(self._problem.metric.scorer, y_true, one_hot)
        matrices = (stable_weights[cells] + np.bincount(point, weights, cell_count)[cells] for point in row_cells)
        return [self._problem.sign * score_weights(matrix) for matrix in matrices]


def _find_largest(columns: Array) -> Array:
    """Return `columns.argmax(axis=0)`, which is several times slower."""
    count = len(columns)
    priorities = np.arange(count - 1, -1, -1, dtype=np.min_scalar_type(count))[:, None]
    return count - 1 - ((columns == columns.max(axis=0)) * priorities).max(axis=0)
