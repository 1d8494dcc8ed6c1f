"""Reads one file as a table or an array, never by unpickling."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
from isal.igzip_lib import IsalError

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.formats import limits, name_keywords
from ensembler.io.formats.compression import DECOMPRESSORS, check_archive_size
from ensembler.io.formats.csv_reader import CsvReader
from ensembler.io.formats.dataframes import convert_array, from_polars
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.input_errors import NotAPredictionFileError

TEXT_SUFFIXES = (*(table + compression for compression in ("", *DECOMPRESSORS) for table in (".csv", ".tsv")), ".txt")
SUPPORTED_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".pq", ".feather", ".xlsx", ".npy", ".npz")
UNSUPPORTED_SUFFIXES = (
    *(".pkl", ".pickle", ".joblib", ".pt", ".pth", ".xls", ".h5", ".json", ".jsonl", ".rds"),
    *(".zip", ".bz2", ".xz", ".zst", ".7z"),
)
"""Unsupported formats that commonly hold predictions."""
_MAX_PREVIEW_COUNT = 2
_CLASS_NAME_KEYS = ("classes", "classnames", "columns")


def is_unsupported_format(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(UNSUPPORTED_SUFFIXES) and not name.endswith(SUPPORTED_SUFFIXES)


def _make_numpy_error(path: Path, error: ValueError) -> InputError:
    if "pickle" in str(error) or "Python objects" in str(error):
        return InputError(
            f"{path} holds pickled objects or is not a NumPy file. Loading a pickle could run code, so save "
            "a plain array of numbers or text."
        )
    return InputError(f"{path} is cut off or is not a NumPy file: {error}.")


def select_array_keys(keys: list[str], is_inference: bool) -> list[str]:
    """Return the keys of an archive's test arrays if `is_inference`, or else of its training arrays."""
    test_keys = [key for key in keys if name_keywords.has_word(key, name_keywords.TEST)]
    oof_keys = [key for key in keys if name_keywords.has_word(key, name_keywords.OUT_OF_FOLD)]
    if not is_inference:
        return [key for key in keys if key not in test_keys] or keys
    return (
        test_keys
        or [
            key
            for key in keys
            if key not in oof_keys and name_keywords.has_word(key, name_keywords.PREDICTION) and oof_keys
        ]
        or keys
    )


def _read_npz(path: Path, is_inference: bool) -> TableOrArray:
    """Each array of an `.npz` file is a column. An array named `classes` names the columns of a matrix."""
    with np.load(path, allow_pickle=False) as archive:
        check_archive_size(archive.zip, path)
        classes_key = next(
            (key for key in archive.files if name_keywords.normalize_name(key) in _CLASS_NAME_KEYS), None
        )
        classes = np.ravel(archive[classes_key]).astype(str).tolist() if classes_key else []
        keys = select_array_keys([key for key in archive.files if key != classes_key], is_inference)
        arrays: dict[str, Array] = {key: np.asarray(archive[key]) for key in keys}
    if len(arrays) == 1 and not classes:
        return arrays[keys[0]]
    row_arrays = {key: array for key, array in arrays.items() if array.ndim in (1, 2) and array.size}
    if not row_arrays:
        raise InputError(f"{path} has no non-empty array of 1 or 2 dimensions. Save one row per prediction.")
    main_key = max(
        row_arrays, key=lambda key: (name_keywords.has_word(key, name_keywords.OUT_OF_FOLD), len(row_arrays[key]))
    )
    columns: dict[str, Array] = {}
    for key, array in row_arrays.items():
        if len(array) == len(row_arrays[main_key]):
            if array.shape[1:] == (len(classes),):
                columns |= {f"{key}_{name}": column for name, column in zip(classes, array.T, strict=True)}
            else:
                columns[key] = array
    return Table(str(path), tuple(columns), [convert_array(array) for array in columns.values()])


def _read_columnar(path: Path) -> Table:
    with path.open("rb") as file:
        scan = pl.scan_ipc(file) if path.suffix.lower() == ".feather" else pl.scan_parquet(file)
        cell_count = scan.select(pl.len()).collect().item() * len(scan.collect_schema())
        limits.check_limit(limits.MAX_TABLE_BYTES // 4, cell_count, "cells", path)
        return from_polars(scan.collect(), str(path))


def _read_workbook(path: Path) -> Table:
    from fastexcel import FastExcelError

    with zipfile.ZipFile(path) as archive:
        check_archive_size(archive, path)
    try:
        sheets = pl.read_excel(path, sheet_id=0, infer_schema_length=None, raise_if_empty=False)
    except FastExcelError as error:
        raise NotAPredictionFileError(f"{path} {_describe_parse_error(error)}") from None
    if len(names := [name for name, sheet in sheets.items() if not sheet.is_empty()]) != 1:
        raise NotAPredictionFileError(
            f"{path} has {len(names)} sheets with rows, expected one. Save each in its own file."
        )
    return from_polars(sheets[names[0]], str(path))


_TABLE_READERS = {
    ".parquet": _read_columnar,
    ".pq": _read_columnar,
    ".feather": _read_columnar,
    ".xlsx": _read_workbook,
}


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Reject an unsupported or empty file, and convert the errors of reading it to `InputError`."""
    if is_unsupported_format(path):
        raise InputError(f"{path} has the unsupported format {path.suffix.lower()}. Save it as CSV, Parquet or .npy.")
    try:
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty.")
        yield
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it again as CSV in UTF-8."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (  # type: ignore[misc]  # The stub declares IsalError as an instance.
        EOFError,
        zlib.error,
        lzma.LZMAError,
        IsalError,
        zipfile.BadZipFile,
        csv.Error,
        pl.exceptions.PolarsError,
    ) as error:
        raise InputError(f"{path} {_describe_parse_error(error)}") from None


class FileReader:
    """Reads files of any supported format. Thread-safe."""

    def __init__(self) -> None:
        self._text_reader = CsvReader()
        self._previews: dict[tuple[Path, int], Table] = {}

    def preview_file(self, path: Path) -> TableOrArray:
        """Read a file that will be read again. The first few are kept until then, by their modification time."""
        data = self.read_file(path)
        if isinstance(data, Table) and data.has_header and len(self._previews) < _MAX_PREVIEW_COUNT:
            self._previews[path, path.stat().st_mtime_ns] = data
        return data

    def read_file(
        self, path: Path, *, verbatim: bool = False, rows: int | None = None, new: bool = False
    ) -> TableOrArray:
        """See `CsvReader.read_table` for `verbatim` and `rows`. `new` selects the test arrays of an `.npz` file."""
        with _translate_read_errors(path):
            preview = None if verbatim or new else self._previews.pop((path, path.stat().st_mtime_ns), None)
            if preview is not None and rows != len(preview) + 1:  # Otherwise its header may be data.
                return preview
            if (suffix := path.suffix.lower()) in (".npy", ".npz"):
                return self._read_numpy(path, new)
            if suffix in _TABLE_READERS:
                return _TABLE_READERS[suffix](path)
            return self._text_reader.read_table(path, verbatim=verbatim, rows=rows)

    def read_named_columns(self, path: Path, expected_names: Collection[str] = ()) -> Table:
        """Read a table of raw inputs. See `CsvReader.read_named_columns` for `expected_names`."""
        if path.suffix.lower() not in (".npy", ".npz", *_TABLE_READERS):
            with _translate_read_errors(path):
                return self._text_reader.read_named_columns(path, expected_names)
        if not isinstance(table := self.read_file(path), Table):
            raise InputError(f"{path} holds an array, expected a table with named columns.")
        return table

    def _read_numpy(self, path: Path, is_inference: bool) -> TableOrArray:
        try:
            if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
                return _read_npz(path, is_inference)
            # Mapping checks the header against the file's size before anything is allocated.
            array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except InputError:
            raise
        except ValueError as error:
            raise _make_numpy_error(path, error) from None
        if array.dtype.names:
            columns = {name: convert_array(np.array(array[name])) for name in array.dtype.names}
            return from_polars(pl.DataFrame(columns), str(path))
        return array


def _describe_parse_error(error: Exception) -> str:
    cause = str(error).partition("\n")[0][:200]
    if "more fields" in cause or "n_extra" in cause:
        return "has a row with more cells than its header. Quote any cell that contains the separator."
    return f"is corrupt or truncated: {cause}"
