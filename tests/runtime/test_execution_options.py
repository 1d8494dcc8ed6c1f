"""Ensembler embedded in a host application."""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import ensembler
from ensembler import errors
from samples import make_embeddings, make_predictions


def blend(seed=0, **options):
    return ensembler.blend(*make_predictions("multiclass", seed), metric="accuracy", holdout=2, **options)


def concat(seed=0, **options):
    return ensembler.concat(*make_embeddings("binary", seed), metric="accuracy", holdout=2, **options)


@pytest.mark.parametrize("job", [blend, concat])
def test_cancelled_run_reports_progress_and_writes_nothing(job):
    reports, cancel = [], threading.Event()

    def record_progress(report):
        reports.append(report)
        if report.done == 1:
            cancel.set()

    with pytest.raises(ensembler.Cancelled):
        job(progress=record_progress, cancel=cancel, out="run")
    assert [(report.stage, report.total, report.steps) for report in reports] == [
        ("searching", 3, index + 1) for index in range(len(reports))
    ]
    assert [report.done for report in reports].count(1) == 1 and not Path("run").exists()


def test_concurrent_runs_match_sequential_runs():
    jobs = [(blend, 0), (blend, 1), (concat, 0), (concat, 1)]

    def run_job(job):
        reports = []
        result = job[0](job[1], progress=reports.append)
        return result.weights, result.held_out, reports

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run_job, jobs)) == list(map(run_job, jobs))


def test_run_logs_without_printing_or_changing_settings(capfd, caplog):
    before = dict(jax.config.values), dict(os.environ), list(logging.root.handlers)
    with caplog.at_level(logging.INFO, "ensembler"):
        blend(out="run")
    assert "Verdict" in caplog.text and capfd.readouterr() == ("", "")
    assert (dict(jax.config.values), dict(os.environ), list(logging.root.handlers)) == before


def test_errors_share_base_class():
    error_classes = [
        error_class
        for error_class in vars(errors).values()
        if isinstance(error_class, type) and issubclass(error_class, BaseException)
    ]
    assert len(error_classes) > 5 and all(
        issubclass(error_class, ensembler.EnsemblerError) for error_class in error_classes
    )


def test_device_recorded_or_rejected_if_unavailable():
    assert blend(device="cpu").record.device == "cpu"
    with pytest.raises(errors.RecipeError, match="gpu:99 was requested, but JAX finds only"):
        blend(device="gpu:99")
    with pytest.raises(errors.RecipeError, match="device: expected the device auto, cpu"):
        blend(device="quantum")


def test_selected_device_propagates_to_threads():
    script = (
        "from ensembler.runtime import device, threads; import jax\n"
        "with jax.default_device(jax.devices('cpu')[1]), device.use_device('auto'):\n"
        "    get_id = lambda _: jax.numpy.ones(1).device.id\n"
        "    print(threads.map_in_threads(get_id, range(2)), list(threads.map_with_prefetch(get_id, range(2))))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})
    assert output.strip() == b"[1, 1] [1, 1]"
