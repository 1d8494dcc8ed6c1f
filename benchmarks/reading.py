"""Reading and aligning CSV files, against Polars alone.

Usage: reading.py DIR [CANDIDATES] for many files, or reading.py DIR keys [ROWS] for long format and compound keys.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from unittest.mock import patch

import numpy as np
import polars as pl

from ensembler.data.options import FileOptions, LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler.io import file_loader
from pools import make_paper_pool

REPEAT_COUNT = 2
ACCURACY = MetricRequirements("accuracy", frozenset({"binary", "multiclass"}), "decisions")
RMSE = MetricRequirements("rmse", frozenset({"regression"}), "probabilities")
KEY = ["store", "date"]
DAY_COUNT, LONG_MODEL_COUNT, KEYED_FILE_COUNT = 1000, 5, 2


def write_files(directory, candidate_count, shuffled):
    """The predictions share a row order, as when saved fold by fold, or each has its own. The labels have another."""
    pool, y = make_paper_pool(candidate_count)
    rng = np.random.default_rng(0)
    ids = pl.Series([f"{number}.jpg" for number in rng.choice(2**32, len(y), replace=False)])
    (directory / "oof").mkdir(parents=True, exist_ok=True)
    for index, y_pred in enumerate(pool):
        table = pl.DataFrame(
            {"image_id": ids, **{f"c{class_index}": column for class_index, column in enumerate(y_pred.T)}}
        )
        table = table[rng.permutation(len(y))] if shuffled else table
        table.write_csv(directory / "oof" / f"model_{index:04}.csv")
    pl.DataFrame({"image_id": ids, "label": y}).sort("image_id").write_csv(directory / "train.csv")


def _time_call(function):
    start = perf_counter()
    function()
    return perf_counter() - start


def measure_reading(directory, candidate_count=1700, shuffled=False):
    """Seconds for Polars alone, and for Ensembler with an empty cache and then again. Files are kept for reuse.

    Each figure is the best of `REPEAT_COUNT` runs. Polars gets the faster of one call for all files and one for each.
    """
    directory = Path(directory).resolve() / f"csv_{candidate_count}{'_shuffled' if shuffled else ''}"
    if not (directory / "train.csv").exists():
        write_files(directory, candidate_count, shuffled)
    files = sorted((directory / "oof").iterdir())
    for file in files:  # Both sides then read from the operating system's cache.
        file.read_bytes()

    def load_pool():
        labels = LabelOptions(path=str(directory / "train.csv"))
        inspection = file_loader.inspect_files(
            FileOptions(files=str(directory / "oof")), labels, SubmissionOptions(), ACCURACY
        )
        assert not inspection.errors and len(inspection.dataset.pool) == candidate_count, inspection.errors

    per_file_seconds, timings = _time_call(lambda: [pl.read_csv(file) for file in files]), []
    for _ in range(REPEAT_COUNT):
        with (
            TemporaryDirectory(dir=directory) as cache_directory,
            patch.dict(os.environ, XDG_CACHE_HOME=cache_directory),
        ):
            timings.append((_time_call(lambda: pl.read_csv(files)), _time_call(load_pool), _time_call(load_pool)))
    single_call_seconds, cold, warm = map(min, zip(*timings, strict=True))
    polars = min(per_file_seconds, single_call_seconds)
    return {
        "files": candidate_count,
        "polars_seconds": polars,
        "cold_seconds": cold,
        "warm_seconds": warm,
        "cold_over_polars": cold / polars,
        "cold_over_warm": cold / warm,
    }


def write_keyed_files(directory, row_count, is_long):
    """One long table of `row_count` rows, or files of that many rows each. Every table has its own row order."""
    rng = np.random.default_rng(0)
    rows = np.arange(row_count // LONG_MODEL_COUNT if is_long else row_count)
    dates = np.datetime64("2020-01-01") + rows % DAY_COUNT
    labels = pl.DataFrame({"store": rows // DAY_COUNT, "date": dates, "sales": rng.normal(100, 20, len(rows)).round(2)})
    tables = [
        labels.select(KEY).with_columns(pred=(labels["sales"] + rng.normal(0, 5, len(rows))).round(4))
        for _ in range(LONG_MODEL_COUNT if is_long else KEYED_FILE_COUNT)
    ]
    if is_long:
        tables = [pl.concat(table.with_columns(model=pl.lit(f"m{index}")) for index, table in enumerate(tables))]
    (directory / "oof").mkdir(parents=True, exist_ok=True)
    for index, table in enumerate(tables):
        table[rng.permutation(len(table))].write_csv(directory / "oof" / f"oof_{index}.csv")
    labels.write_csv(directory / "train.csv")


def measure_keyed_reading(directory, row_count=5_000_000, is_long=False):
    """Polars is told the key, and makes one join for each file. Ensembler infers it, with an empty cache."""
    directory = Path(directory).resolve() / f"{'long' if is_long else 'compound'}_{row_count}"
    if not (directory / "train.csv").exists():
        write_keyed_files(directory, row_count, is_long)

    def join_with_polars():
        """The fastest form found: dates are parsed, and the streaming engine joins in any order."""
        labels = pl.read_csv(directory / "train.csv", try_parse_dates=True).lazy()
        for file in sorted((directory / "oof").iterdir()):
            labels.join(pl.scan_csv(file, try_parse_dates=True), on=KEY).collect(engine="streaming")

    def load_pool():
        with TemporaryDirectory(dir=directory) as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
            labels = LabelOptions(path=str(directory / "train.csv"), target="sales")
            files = FileOptions(files=str(directory / "oof"))
            inspection = file_loader.inspect_files(files, labels, SubmissionOptions(), RMSE)
            assert not inspection.errors, inspection.errors
            assert len(inspection.dataset.pool) == (LONG_MODEL_COUNT if is_long else KEYED_FILE_COUNT)

    def time_call(function):
        start = process_time()
        return _time_call(function), process_time() - start

    timings = [(time_call(join_with_polars), time_call(load_pool)) for _ in range(REPEAT_COUNT)]
    (polars, polars_cpu), (cold, cold_cpu) = np.min(timings, axis=0)
    return {
        "polars_seconds": polars,
        "cold_seconds": cold,
        "cold_over_polars": cold / polars,
        "polars_cpu_seconds": polars_cpu,
        "cpu_over_polars": cold_cpu / polars_cpu,
    }


def print_figures(title, figures):
    print(title)
    for name, value in figures.items():
        print(f"  {name:18} {value:.4g}")


if __name__ == "__main__":
    if sys.argv[2:3] == ["keys"]:
        for title, is_long in (("Compound keys", False), ("Long format", True)):
            print_figures(title, measure_keyed_reading(sys.argv[1], *map(int, sys.argv[3:]), is_long=is_long))
    else:
        for title, shuffled in (("All files in one row order", False), ("Each file in its own row order", True)):
            print_figures(title, measure_reading(sys.argv[1], *map(int, sys.argv[2:]), shuffled=shuffled))
