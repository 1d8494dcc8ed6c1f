"""Timing in new processes, so that nothing is compiled or cached beforehand."""

import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import entry_points
from multiprocessing import get_context
from pathlib import Path


def run_in_new_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments, **options).result()


def preload_function(name):
    """Returns `ensembler.<name>` after importing its lazy dependencies and plugins, so that timings exclude imports."""
    for library in ("jax.numpy", "scipy.special"):
        import_module(library)
    for entry_point in entry_points(group="ensembler"):
        entry_point.load()
    return getattr(import_module("ensembler"), name)


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    value = function(*arguments, **options)
    return time.perf_counter() - start_time, value


def get_peak_rss():
    """Peak resident memory in bytes. Unlike `ru_maxrss`, it is not inherited from the parent process."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def time_command(command, **variables):
    """A command's wall time, peak memory in MB and stdout. The peak includes the caller's, so keep that small."""
    start_time, environment = time.perf_counter(), os.environ | {key: str(value) for key, value in variables.items()}
    child = subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True)
    output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024, output


def get_checkout_environment(checkout: Path) -> dict[str, str]:
    """The environment variables under which `import ensembler` loads the code in `checkout`."""
    if not (checkout / "ensembler").is_dir():
        raise SystemExit(f"{checkout} is not a checkout of Ensembler: it has no `ensembler` directory.")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in (checkout, checkout / "plugins"))
    }
