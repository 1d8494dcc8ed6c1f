"""The time of the table of candidates, relative to the default run's. Usage: candidate_table.py [paper]

The table's time includes the copy of a small pool, and excludes the other files of a saved run.
"""

import sys
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np

import ensembler
import pools
from ensembler.results import builder

USUAL_JOBS = [
    ("rmse", pools.make_regression_pool, (42, 4953)),
    ("rmse", pools.make_regression_pool, (41, 37_063)),
    ("roc_auc", pools.make_binary_pool, (14, 26_741)),
    ("log_loss", pools.make_paper_pool, (18, 10_728, 6)),
    ("accuracy", pools.make_paper_pool, (16, 9552, 6)),
]
PAPER_JOB = ("accuracy", pools.make_paper_pool, (1700, 21_418, 5))


def read_clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def time_run(pool: np.ndarray, y: np.ndarray, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the wall and CPU seconds of the run without the table, and of the table."""
    prepare_summaries, table_seconds = builder.prepare_candidate_summaries, np.zeros(2)

    def compute_table(*arguments: Any) -> Callable[[], Any]:
        start = read_clocks()
        (get_summaries := prepare_summaries(*arguments[:-1], is_saved=True))()
        table_seconds[:] = read_clocks() - start
        return get_summaries

    start = read_clocks()
    with patch.object(builder, "prepare_candidate_summaries", compute_table):
        ensembler.blend(pool, y, metric=metric)
    return read_clocks() - start - table_seconds, table_seconds


if __name__ == "__main__":
    is_paper = sys.argv[1:] == ["paper"]
    for metric, make_pool, shape in [PAPER_JOB] if is_paper else USUAL_JOBS:
        job = make_pool(*shape)
        run, table = np.min([time_run(*job, metric) for _ in range(1 if is_paper else 2)], axis=0)
        figures = (
            f"{clock}: run {run[index]:.2f} s, table {table[index]:.3f} s ({table[index] / run[index]:+.0%})"
            for index, clock in enumerate(("wall", "CPU"))
        )
        print(f"{shape!s:17} {metric:9}", *figures, sep="  ", flush=True)
