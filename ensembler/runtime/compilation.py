"""Per-program XLA compiler options for CPUs, which leave the host application's settings unchanged."""

from functools import cache
from typing import Any

import jax

_DEFAULT_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # Used only if the CPU supports it.
    # Eigen multiplies thin matrices faster, and YNN holds gigabytes of memory until a long loop ends.
    "xla_cpu_experimental_ynn_fusion_type": "",
}


@cache
def _is_supported_option(option: str, value: Any) -> bool:
    """The set of options varies between JAX releases."""
    try:
        jax.jit(lambda x: x).lower(0).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def get_cpu_compiler_options(*extra_options: tuple[str, Any]) -> dict[str, Any]:
    """Return the default options and `extra_options`, without those that this JAX release does not support."""
    options = (*_DEFAULT_CPU_OPTIONS.items(), *extra_options)
    return {name: value for name, value in options if _is_supported_option(name, value)}
