import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from ensembler.cli import environment as process, main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full and a POSIX shell")


def run_command(arguments, **options):
    command = ["sh", "-c", f'"$0" -m ensembler {arguments}', sys.executable]
    return subprocess.run(command, **{"stdout": subprocess.PIPE, **options}, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("arguments", ["cache", "cache --json"])
class TestStandardOutput:
    def test_closed_stream_is_ignored(self, arguments):
        completed = run_command(f"{arguments} >&-")
        assert (completed.returncode, completed.stderr) == (0, "")

    def test_full_device_gives_one_message(self, arguments):
        completed = run_command(f"{arguments} >/dev/full")
        expected = "error: The command finished, but standard output cannot be written: No space left on device.\n"
        assert (completed.returncode, completed.stderr) == (2, expected)

    def test_broken_pipe_is_ignored(self, arguments):
        read_descriptor, write_descriptor = os.pipe()
        os.close(read_descriptor)
        with os.fdopen(write_descriptor, "w") as pipe:
            completed = run_command(arguments, stdout=pipe)
        assert (completed.returncode, completed.stderr) == (0, "")


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_unwritable_stderr_preserves_json_error(redirection):
    completed = run_command(f"validate missing.yaml --json {redirection}")
    assert (completed.returncode, json.loads(completed.stdout)["error"]) == (2, "RecipeError")


def test_thread_start_failure_gives_one_message(monkeypatch, capsys):
    def raise_thread_error(thread):
        raise RuntimeError("can't start new thread")

    np.save("labels.npy", np.arange(20.0))
    np.save("a.npy", np.arange(20.0) + 0.5)
    monkeypatch.setattr(threading.Thread, "start", raise_thread_error)
    assert main(["inspect", "a.npy", "--labels", "labels.npy"]) == 2
    assert capsys.readouterr().err.startswith("error: A thread cannot be started.")


@pytest.mark.parametrize(("limit", "expected"), [("0", False), ("0.0", False), (" 0e0", False), ("0.5", True)])
def test_compilation_cache_follows_cache_limit(monkeypatch, limit, expected):
    environment = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"], "ENSEMBLER_CACHE_GB": limit}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(process.gc, "set_threshold", lambda threshold: None)
    process.configure_process("blend")
    assert ("JAX_COMPILATION_CACHE_DIR" in environment) == expected
