"""Conversion of pandas and Polars objects to tables, without importing pandas."""

from typing import Any

import numpy as np
import polars as pl

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.formats.table import Table


def normalize_dtype(column: pl.Series) -> pl.Series:
    """Convert `column` to a dtype that can be cast to numbers or text."""
    if column.dtype == pl.Duration:
        return column.dt.total_nanoseconds()
    if column.dtype == pl.Datetime and not (column.dt.nanosecond() % 1000).max():
        return column.dt.cast_time_unit("us")  # Equal timestamps must have equal text, since ids are matched as text.
    if column.dtype == pl.Object:
        return pl.Series([None if cell is None else str(cell) for cell in column])
    if column.dtype == pl.Binary:
        try:
            return column.cast(str)
        except pl.exceptions.ComputeError:
            return column.bin.encode("hex")
    return column


def convert_array(values: Array) -> pl.Series:
    """Return `values` as a column, converting the dtypes that Polars rejects."""
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    elif values.dtype.kind in "mM" and values.dtype != "datetime64[D]" and np.datetime_data(values.dtype)[0] != "ns":
        values = values.astype(f"{values.dtype.kind}8[us]")
    return normalize_dtype(pl.Series(values))


def from_polars(frame: pl.DataFrame, origin: str) -> Table:
    if frame.is_empty():
        raise InputError(f"{origin} has no rows.")
    names = tuple(name.strip() for name in frame.columns)
    # These are the names that Polars gives to the columns of a bare array.
    has_header = names != tuple(f"column_{column_index}" for column_index in range(frame.width))
    return Table(origin, names, [normalize_dtype(column.alias("")) for column in frame.iter_columns()], has_header)


def _from_pandas_series(column: Any) -> pl.Series:
    """Convert a pandas series or index without PyArrow."""
    values = column.to_numpy()
    if values.dtype.kind in "biufmM":
        return convert_array(values)
    cells = [None if is_missing else cell for cell, is_missing in zip(values.tolist(), column.isna(), strict=True)]
    if not all(isinstance(cell, bool | int | float | list | None) or hasattr(cell, "shape") for cell in cells):
        cells = [cell if cell is None else str(cell) for cell in cells]
    return normalize_dtype(pl.Series(cells, strict=False))


def _from_pandas(frame: Any, origin: str) -> Table:
    if frame.empty:
        raise InputError(f"{origin} has no rows.")
    column_labels = list(frame.columns)
    has_header = type(frame.columns).__name__ != "RangeIndex" or column_labels != list(range(len(column_labels)))
    names = ["_".join(map(str, name)) if isinstance(name, tuple) else str(name).strip() for name in column_labels]
    columns = [_from_pandas_series(frame.iloc[:, column_index]) for column_index in range(len(names))]
    level_names = list(frame.index.names)
    if len(level_names) > 1 and not (None in level_names or set(level_names) & set(column_labels)):
        level_indices = tuple(range(len(names), len(names) + len(level_names)))
        columns += [_from_pandas_series(frame.index.get_level_values(name)) for name in level_names]
        return Table(origin, (*names, *map(str, level_names)), columns, has_header, index_levels=level_indices)
    index_name = "" if frame.index.name is None or frame.index.name in column_labels else str(frame.index.name)
    index = _from_pandas_series(frame.index.to_flat_index())
    return Table(origin, (*names, index_name), [*columns, index], has_header, index=len(names))


def as_table(data: Any, origin: str) -> Table:
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if isinstance(data, pl.Series):
        return from_polars(data.to_frame(data.name or "column_0"), origin)
    if isinstance(data, pl.DataFrame):
        return from_polars(data, origin)
    return _from_pandas(data.to_frame() if data.ndim == 1 else data, origin)
