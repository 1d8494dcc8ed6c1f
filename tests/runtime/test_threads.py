from threading import Event, get_ident

import numpy as np
import pytest
from hypothesis import given, strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from ensembler.runtime import threads
from ensembler.runtime.threads import map_row_chunks


@given(st.integers(0, 9000), st.sampled_from([1, 100, 300]))
def test_map_row_chunks_equals_direct_call(row_count, column_count):
    y_pred, y_true = np.random.default_rng(0).random((row_count, column_count), np.float32), np.arange(row_count)

    def compute_row_scores(y_pred, y_true):
        return np.log(y_pred + 1).max(axis=1) + y_true

    np.testing.assert_array_equal(
        map_row_chunks(compute_row_scores, y_pred, y_true), compute_row_scores(y_pred, y_true), strict=True
    )


def get_blas_thread_counts():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def test_map_in_threads_limits_blas_until_it_returns(monkeypatch):
    monkeypatch.setattr(threads, "count_cpus", lambda: 2)
    monkeypatch.setattr(threads, "single_threaded_blas", threads._BlasLimit())
    with threadpool_limits(2, "blas"):
        inside = threads.map_in_threads(lambda _: max(get_blas_thread_counts()), range(2))
        assert inside == [1, 1] and min(get_blas_thread_counts()) == 2


def test_map_in_threads_runs_nested_call_in_calling_thread(monkeypatch):
    monkeypatch.setattr(threads, "count_cpus", lambda: 2)

    def list_thread_ids(_):
        return {get_ident(), *threads.map_in_threads(lambda _: get_ident(), range(4))}

    assert [len(ids) for ids in threads.map_in_threads(list_thread_ids, range(2))] == [1, 1]


def test_background_runner_finishes_tasks_in_order():
    finished, release = [], Event()
    with threads.open_background_runner() as run_in_background:
        run_in_background(lambda: finished.append(release.wait(10)))
        assert not finished
        release.set()
        run_in_background(lambda: finished.append("second"))
    assert finished == [True, "second"]


@pytest.mark.parametrize("later_task_count", [0, 1])
def test_background_runner_raises_task_error(later_task_count):
    finished = []
    with pytest.raises(ZeroDivisionError), threads.open_background_runner() as run_in_background:
        for task in [lambda: 1 / 0, *[lambda: finished.append(1)] * later_task_count]:
            run_in_background(task)
    assert not finished
