"""Stores compiled XLA programs on disk, so that a later process runs them without Keras, tracing or compilation."""

import os
import platform
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from ensembler.cache import private_objects
from ensembler.runtime.device import get_current_device
from ensembler.runtime.threads import count_cpus
from ensembler.utils import hashing
from ensembler.vision.base import View
from ensembler.vision.candidates import ImageCandidate


@cache
def _hash_software() -> str:
    """This package's source is included, because it defines both the programs and the layout of their weights."""
    sources = [hashing.hash_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashing.hash_json(sources, [version(name) for name in ("jax", "jaxlib", "keras", "keras-ensembler")])


def _compute_program_key(*parts: object) -> str:
    """Hash `parts` with everything else that machine code depends on: the software, the device and XLA's settings."""
    device = get_current_device()
    hardware = (str(device), device.device_kind, device.client.platform_version, platform.machine(), __cpu_features__)
    settings = (os.environ.get("XLA_FLAGS"), jax.config.jax_enable_x64, count_cpus())  # type: ignore[attr-defined]
    return hashing.hash_json(_hash_software(), hardware, settings, *parts)


def compute_network_key(candidate: ImageCandidate) -> str:
    """Identify the candidate's network with its initial weights. Views and checkpoints are not part of the key."""
    backbone, output = candidate.backbone, candidate.output
    head = output and (output.width, output.link, backbone.get_training_size())
    trained_layers = backbone.train and candidate.epoch and [backbone.train.layers]
    return _compute_program_key(backbone.fingerprint(), candidate.size, head, trained_layers)


def compute_view_key(views: Sequence[View]) -> str:
    return _compute_program_key([view.fingerprint() for view in views])


def load_executable(key: str, input_shape: tuple[int, ...]) -> Any:
    """Return the cached executable of the program `key` for images of `input_shape`, or None."""
    if (serialized := private_objects.read_object(hashing.hash_json(key, input_shape))) is None:
        return None
    device = get_current_device()
    payload, input_tree, output_tree = serialized
    return serialize_executable.deserialize_and_load(payload, input_tree, output_tree, device.client, [device])


def load_or_compile(
    key: str, input_shape: tuple[int, ...], function: Callable[..., Any], compile_function: Callable[[Any], Any]
) -> Any:
    """Return the cached executable, or else cache and return `compile_function(jax.jit(function))`."""
    if executable := load_executable(key, input_shape):
        return executable

    def run_program(*args: Any) -> Any:
        return function(*args)

    # An executable from JAX's own persistent cache is serialized without its kernels. A new name misses that cache.
    run_program.__name__ = f"program_{secrets.token_hex(8)}"
    executable = compile_function(jax.jit(run_program))
    with suppress(Exception):  # A program with a Python callback cannot be pickled, which raises many error types.
        private_objects.write_object(hashing.hash_json(key, input_shape), serialize_executable.serialize(executable))
    return executable
