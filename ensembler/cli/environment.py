"""Process-wide settings, which the command applies and the library must not."""

import atexit
import gc
import os

from ensembler.cache.directory import MAX_COMPILATION_CACHE_BYTES, get_private_cache_directory

_COMPUTE_COMMANDS = ("fit", "run", "blend", "concat", "embed", "predict", "inspect", "export")


def configure_process(command: str) -> None:
    """JAX reads these variables when it is imported. The user's own values take precedence."""
    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    atexit.register(gc.freeze)  # Skips the final garbage collection.
    if command not in _COMPUTE_COMMANDS:
        return
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # Otherwise JAX reserves most of the GPU's memory.
    settings["DASK_LOGGING__DISTRIBUTED"] = "critical"  # We report a lost scheduler ourselves.
    if directory := get_private_cache_directory("compiled"):
        settings |= {
            "JAX_COMPILATION_CACHE_DIR": str(directory),
            "JAX_COMPILATION_CACHE_MAX_SIZE": str(MAX_COMPILATION_CACHE_BYTES),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
    for name, value in settings.items():
        os.environ.setdefault(name, value)
