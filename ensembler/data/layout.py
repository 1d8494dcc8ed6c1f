"""The inferred input schema that is saved with a run."""

from __future__ import annotations

from typing import Literal, TypeAlias

from pydantic import Field

from ensembler.data.options import Options
from ensembler.data.pool import Task, is_regression_task

PredictionKind: TypeAlias = Literal["probabilities", "decisions", "scores"]
LabelType: TypeAlias = Literal["int", "float", "bool", "str"]


class Layout(Options):
    """The schema of a pool: enough to read new predictions and write outputs without the training files."""

    task: Task
    classes: tuple[str, ...] = ()
    """As in `Labels`."""
    order: tuple[str, ...] = ()
    """The class order of unnamed columns. It can differ from `classes` only in a binary task."""
    stated_order: bool = False
    """Whether the user specified `order`, in which case it also applies to numbered columns."""
    label_type: LabelType = "float"
    reads: PredictionKind = "decisions"
    """The kind of prediction that the metric takes, which determines the valid values."""
    id: str | tuple[str, ...] | None = None
    """The id column, or the columns of a compound key."""
    target: tuple[str, ...] = ()
    """The names of the label columns, if they had any."""
    own_labels: bool = False
    """Whether the labels came from the prediction files, whose target column is then not a prediction."""
    ignored: tuple[str, ...] = ()
    """The sample weight, group, fold and time columns."""
    pred: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """The names of single prediction columns, used to find them at inference."""
    wide: bool = False
    model_columns: tuple[str, ...] = ()
    """In a long table, the columns that name each row's model."""
    table_parts: tuple[str, ...] = ()
    """The candidates that are one of several in a table, and whose test predictions are expected in that form."""
    partial: tuple[str, ...] = ()
    """The candidates that may leave rows unpredicted at inference."""
    votes: tuple[str, ...] = ()
    """The candidates that hold predicted classes, which are converted to indicators."""
    log1p: tuple[str, ...] = ()
    """The candidates whose values are converted from `log(1 + y)`."""
    quantiles: tuple[float, ...] = ()
    """The quantile level of each prediction column."""
    tag_separator: str = ""
    """The text that joins a row's labels, if a multilabel task has them in one column."""
    scale: float = 1.0
    """The multiplier for input predictions."""
    submission_scale: float = 1.0
    """The multiplier for output predictions on new rows."""
    candidates: tuple[str, ...] = ()
    """All candidates in input order, including duplicate and skipped ones."""
    folders: dict[str, str] = Field(default_factory=dict)
    """For each candidate with its own directory, the distinguishing part of that directory's path."""
    features: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The feature names of each embedding that has named columns."""
    input_columns: tuple[str, ...] = ()
    """If the candidates are computed from the columns of a table, those columns."""
    feature_offsets: dict[str, dict[int, float]] = Field(default_factory=dict)
    """For embeddings: by column index, the offset subtracted from large features before the cast to float32."""
    column_orders: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The original column order of each candidate whose named columns were not in `order`."""
    logits: tuple[str, ...] = ()
    """The candidates whose values are converted from logits."""
    two_columns: bool = False
    """Whether binary predictions had one column per class."""
    spread: tuple[float, float] | None = None
    """For regression, the 5th and 95th percentiles of the labels."""
    grades: tuple[float, float] | None = None
    """The minimum and maximum ordinal label, if predictions are rounded to integers."""
    grade_values: tuple[float, ...] = ()
    """The distinct ordinal labels that predictions are rounded to. If empty, every integer within `grades`."""
    ranked: int = 1
    """The number of classes that a submission lists per row (top k)."""

    @property
    def is_classification(self) -> bool:
        return not is_regression_task(self.task)

    @property
    def is_single_output(self) -> bool:
        """Whether a candidate has one value per row."""
        return self.task in ("binary", "regression")
