"""Selection of the JAX device. Importing this module does not load JAX."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

from pydantic import AfterValidator

from ensembler.errors import RecipeError


def _normalize_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+)?", name := name.lower().replace("cuda", "gpu")):
        raise RecipeError(f"expected the device auto, cpu, gpu or a numbered one such as gpu:1; found {name!r:.40}.")
    return name


DeviceName = Annotated[str, AfterValidator(_normalize_device_name)]

requested_device: ContextVar[str] = ContextVar("requested_device", default="auto")
"""The requested device name, which each worker resolves on its own machine."""
_selected_device: ContextVar[Any] = ContextVar("selected_device", default=None)


def get_requested_gpu_index() -> int | None:
    """Return the index of the GPU that PyTorch or ONNX Runtime should use if it has one, or None for the CPU."""
    platform, _, device_index = requested_device.get().partition(":")
    return None if platform == "cpu" else int(device_index or 0)


def get_current_device() -> Any:
    """Return JAX's default device for this thread."""
    import jax

    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def is_cpu_device() -> bool:
    return get_current_device().platform == "cpu"


def get_device_memory() -> int:
    """Return the bytes that JAX may use on an accelerator, or 0 on a CPU."""
    return (get_current_device().memory_stats() or {}).get("bytes_limit", 0)


def _find_device(name: str) -> Any:
    import jax

    platform, _, device_index = name.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(device_index or 0)]
    except (RuntimeError, IndexError):
        available = ", ".join(f"{device.platform}:{device.id}" for device in jax.local_devices())
        raise RecipeError(
            f"The device {name} was requested, but JAX finds only {available}. For an NVIDIA GPU, install the extra "
            "`gpu`, as in `pip install '.[gpu]'`. With `auto`, the best available device is used."
        ) from None


@contextmanager
def use_device(name: str) -> Iterator[None]:
    """Select the device `name` within this context. `auto` keeps the default of JAX or the host application."""
    name = _normalize_device_name(name)
    jax_config = getattr(sys.modules.get("jax"), "config", None)
    device = _find_device(name) if name != "auto" else jax_config and jax_config.jax_default_device
    name_token, device_token = requested_device.set(name), _selected_device.set(device)
    try:
        with use_selected_device():
            yield
    finally:
        _selected_device.reset(device_token)
        requested_device.reset(name_token)


@contextmanager
def use_selected_device() -> Iterator[None]:
    """Apply the selected device to this thread, because JAX's default device is thread-local."""
    if (device := _selected_device.get()) is None:
        yield
        return
    import jax

    with jax.default_device(device):
        yield
