"""The inputs of a search: named candidates over the same rows, and the labels of those rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Task: TypeAlias = Literal["binary", "multiclass", "multilabel", "regression", "multitarget"]
CONTINUOUS_TASKS = ("regression", "multitarget")
ROW_SUM_TOLERANCE = 0.02
"""Class probabilities that were rounded when saved may miss a sum of 1 by this much."""


def is_regression_task(task: Task) -> bool:
    """Whether the labels are continuous values, with one target or several."""
    return task in CONTINUOUS_TASKS


@dataclass(frozen=True)
class Pool:
    """The candidates of a search: out-of-fold predictions or embeddings for the same rows.

    Attributes:
        names: The candidate names in tie-breaking order: sorted, or by position if the input had no names.
        values: One finite float32 or float64 array per candidate. Predictions have shape `(rows,)` for binary
            (the positive class) and regression tasks, else `(rows, columns)`. Embeddings are `(rows, width)`.
            Never write to them: they may be memory-mapped or belong to the caller.
        coverage: Per candidate, a boolean mask `(rows,)` of the rows that it predicts, or None if it predicts all.
            In its other rows, `values` holds the mean of the candidates that predict them; every row has at least
            one. None if all candidates are complete.
    """

    names: tuple[str, ...]
    values: Sequence[Array]
    coverage: Sequence[Array | None] | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    def value_count(self) -> int:
        """The number of values in a pool of predictions, whose candidates all have one shape."""
        return len(self) * self.values[0].size


@dataclass(frozen=True)
class Labels:
    """The ground truth and sample metadata for each row of a pool.

    | task        | `y`                            | `classes`                    |
    |-------------|--------------------------------|------------------------------|
    | binary      | int32 `(rows,)`, 0 or 1        | negative, positive           |
    | multiclass  | int32 `(rows,)`, class indices | one per column of the pool   |
    | multilabel  | int32 `(rows, labels)`, 0 or 1 | the label columns            |
    | regression  | float64 `(rows,)`              | empty                        |
    | multitarget | float64 `(rows, targets)`      | the target columns           |

    Attributes:
        weights: Sample weights, float64 `(rows,)`: finite, non-negative and not all zero.
        groups: Group ids `(rows,)`, encoded as integers from 0.
        folds: Fold ids `(rows,)`, encoded as integers from 0.
        times: Time steps `(rows,)`, encoded as integers from 0 in chronological order.
        columns: The other columns `(rows,)` of the label table that the metric reads, by name.
        probabilities: Soft labels, float64 and shaped like the predictions. `y` is then the most probable class.
        quantiles: If the predictions are several quantiles, each column's level. `y` repeats the target for each.
        label_mask: For a multilabel task with missing cells, a boolean `(rows, labels)` mask of the known ones.
            `y` is 0 in the others. Set only if the metric `accepts_missing_labels`.
    """

    task: Task
    y: Array
    classes: tuple[str, ...] = ()
    weights: Array | None = None
    groups: Array | None = None
    folds: Array | None = None
    times: Array | None = None
    columns: Mapping[str, Array] = field(default_factory=dict)
    probabilities: Array | None = None
    quantiles: tuple[float, ...] = ()
    label_mask: Array | None = None

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class MetricRequirements:
    """The metric's constraints on the data, which determine the task and the valid predictions.

    For classification, `reads` is the metric's input: `probabilities` (log loss), the `decisions` derived from
    them (accuracy), or `scores` on any scale, of which only the order matters (AUC).
    """

    metric: str
    tasks: frozenset[Task]
    reads: Literal["probabilities", "decisions", "scores"]
    is_ordinal: bool = False
    """Whether the labels are ordinal: ordered classes, or integers that predictions are rounded to."""
    top_k: int = 1
    """The number of classes in a prediction, most probable first."""
    needs_groups: bool = False
    """Whether the score depends on which rows share a group."""
    columns: tuple[str, ...] = ()
    """The names to read into `Labels.columns`. A source omits a name that its tables lack."""
    accepts_soft_labels: bool = False
    """Whether the labels may be class probabilities; see `Labels.probabilities`."""
    accepts_missing_labels: bool = False
    """Whether the score honors `Labels.label_mask`. Otherwise a row with a missing cell is left out."""
    quantiles: tuple[float, ...] | None = None
    """For a quantile loss, the specified levels, or none if the names of the prediction columns may give them."""
    is_inverted: bool = False
    """Whether good predictions decrease as the label increases, as a risk does with survival time."""
