import operator
import os

import psutil
import pytest

from ensembler.errors import ResourceError
from ensembler.runtime import subprocesses


@pytest.fixture(autouse=True)
def use_subprocesses(monkeypatch):
    monkeypatch.setattr(subprocesses, "MIN_SUBPROCESS_CPUS", 0)
    monkeypatch.setattr(subprocesses, "MIN_SUBPROCESS_ITEMS", 0)


def test_invoker_reuses_worker_after_error_and_ends_it():
    with subprocesses.open_invoker(1) as invoke:
        worker_id = invoke(os.getpid)
        with pytest.raises(ZeroDivisionError):
            invoke(operator.truediv, 1, 0)
        assert invoke(os.getpid) == worker_id != os.getpid()
    assert not psutil.pid_exists(worker_id)


def test_invoker_reports_worker_exit():
    with subprocesses.open_invoker(1) as invoke, pytest.raises(ResourceError, match="status 3"):
        invoke(os._exit, 3)
