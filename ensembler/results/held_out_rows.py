"""The per-row results of nested cross-validation, from which comparisons and conformal predictions are computed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import IO, TYPE_CHECKING

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array, Labels
from ensembler.errors import InputError
from ensembler.io.dataset import FileWriter
from ensembler.io.output_directory import HELD_OUT_ROWS_FILE
from ensembler.results.record import RunRecord
from ensembler.scoring.metric import Metric

if TYPE_CHECKING:
    import polars as pl

_COLUMN_PREFIX = "columns."


@dataclass(frozen=True)
class HeldOutRows:
    """The rows of a run, with each one's prediction from its outer fold.

    Attributes:
        predictions: Shaped as in `Pool`, with NaN for a row that no fold predicts.
        metric: The run's metric. It is not saved.
        has_metadata: False for format 1, which stored only the predicted rows, without weights, groups or times.
    """

    labels: Labels
    ids: pl.Series | None
    predictions: Array
    metric: Metric | None = None
    has_metadata: bool = True

    @property
    def is_predicted(self) -> Array:
        return ~np.isnan(self.predictions.reshape(len(self.labels), -1)[:, 0])

    @property
    def sample_weights(self) -> Array:
        """The sample weights `(rows,)`, with 0 for a row that has no prediction."""
        return self.is_predicted * (1.0 if self.labels.weights is None else self.labels.weights)

    def write_parquet(self, file: IO[bytes]) -> None:
        import polars as pl

        columns = {name: values for name, values in vars(self.labels).items() if isinstance(values, np.ndarray)}
        columns |= {_COLUMN_PREFIX + name: values for name, values in self.labels.columns.items()}
        table = pl.DataFrame({**({} if self.ids is None else {"id": self.ids}), **columns, "pred": self.predictions})
        table.write_parquet(file, metadata={"quantiles": json.dumps(self.labels.quantiles)})


def read_file_content(write: FileWriter) -> bytes:
    write(buffer := BytesIO())
    return buffer.getvalue()


def read_held_out_rows(record: RunRecord, files: Mapping[str, FileWriter], origin: str) -> HeldOutRows:
    """Restore the rows from the `files` of a loaded or unpickled run. Errors call the run `origin`."""
    import polars as pl

    if record.held_out is None:
        raise InputError(
            f"{origin} has no held-out predictions, because its nested cross-validation was "
            f"{'interrupted' if record.interrupted else 'skipped'}. Repeat it with a holdout of 2 or more."
        )
    for name, parse in ((HELD_OUT_ROWS_FILE, _parse_parquet), ("held_out.csv", _parse_format_1_csv)):
        if name in files:
            try:
                return parse(read_file_content(files[name]), record)
            except (pl.exceptions.PolarsError, ValueError, IndexError) as error:
                raise InputError(f"{origin} has a damaged {name}. Restore the file, or repeat the run.") from error
    raise InputError(f"{origin} has neither {HELD_OUT_ROWS_FILE} nor held_out.csv. Restore one, or repeat the run.")


def _parse_parquet(content: bytes, record: RunRecord) -> HeldOutRows:
    import polars as pl

    columns = pl.read_parquet(content).to_dict()
    ids = columns.pop("id", None)
    arrays = {name: column.to_numpy() for name, column in columns.items()}
    predictions, other_names = arrays.pop("pred"), [name for name in arrays if name.startswith(_COLUMN_PREFIX)]
    other_columns = {name.removeprefix(_COLUMN_PREFIX): arrays.pop(name) for name in other_names}
    quantiles = tuple(json.loads(pl.read_parquet_metadata(BytesIO(content))["quantiles"]))
    labels = Labels(
        record.layout.task, classes=record.layout.classes, columns=other_columns, quantiles=quantiles, **arrays
    )
    return HeldOutRows(labels, ids, predictions)


def _parse_format_1_csv(content: bytes, record: RunRecord) -> HeldOutRows:
    """The columns are any ids, the labels, the predictions and `held_out_fold`."""
    import polars as pl

    layout, table = record.layout, pl.read_csv(content, infer_schema=False).drop("held_out_fold")
    if record.held_out is None or len(table) != record.held_out.rows:
        raise ValueError("the row count differs from that of result.json")
    prediction_start = table.width - (1 if layout.is_single_output else len(layout.classes))
    label_start = prediction_start - (len(layout.classes) if layout.task in ("multilabel", "multitarget") else 1)
    id_table = table[:, :label_start]
    ids = None if not label_start else id_table.to_series() if label_start == 1 else id_table.to_struct()
    predictions = table[:, prediction_start:].cast(pl.Float64).to_numpy()
    labels = Labels(layout.task, _encode_labels(table[:, label_start:prediction_start], layout), layout.classes)
    return HeldOutRows(labels, ids, predictions[:, 0] if layout.is_single_output else predictions, has_metadata=False)


def _encode_labels(table: pl.DataFrame, layout: Layout) -> Array:
    import polars as pl

    if layout.task in ("binary", "multiclass"):
        return table.to_series().cast(pl.Enum(layout.classes)).to_physical().to_numpy().astype(np.int32)
    y = table.cast(pl.Int32 if layout.is_classification else pl.Float64).to_numpy()
    return y[:, 0] if layout.is_single_output else y
