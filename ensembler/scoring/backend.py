"""The choice between NumPy and JAX, and the interfaces that both backends implement.

NumPy finishes a small pool before JAX could import and compile, so JAX is imported only once it is selected.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ensembler.data.pool import Array
from ensembler.runtime import device
from ensembler.scoring.metric import Metric
from ensembler.scoring.numpy_batches import NumpyCandidateBatches
from ensembler.scoring.sweep import Sweep
from ensembler.utils.identity_cache import IdentityCache

if TYPE_CHECKING:
    from ensembler.scoring.device_pool import DevicePool

MAX_NUMPY_POOL_VALUES = 2_000_000
CPU_BATCH_VALUES = 2**22
"""The size of a JAX batch of flattened candidates on a CPU."""
DEVICE_LOOP_MEMORY_FACTOR = 8
"""The compiled loop needs up to this multiple of the pool's bytes. A larger pool is streamed in batches."""

_device_pools: IdentityCache[Sweep, DevicePool | None] = IdentityCache()


class CandidateMapper(Protocol):
    """A float32 pool that maps a function over its candidates."""

    def map_candidates(self, function: Callable[..., Any], *shared_args: Array, among: Array | None = None) -> Array:
        """Return `function(candidate, *shared_args)` in float64 for all candidates, or for the indices `among`.

        `function` must accept NumPy and JAX arrays, and an optional leading axis of candidates.
        """


def should_use_numpy(values: Sequence[Array]) -> bool:
    """Whether the pool `values` is small and the run did not request an accelerator. It does not import JAX."""
    return len(values) * values[0].size <= MAX_NUMPY_POOL_VALUES and device.requested_device.get() in ("auto", "cpu")


def should_multiply_in_numpy(values: Sequence[Array]) -> bool:
    """The choice for tall-and-skinny matrix products, which on a CPU are faster in NumPy at any size."""
    return should_use_numpy(values) or device.is_cpu_device()


def make_candidate_batches(values: Sequence[Array], flatten: Callable[[Array], Array]) -> CandidateMapper:
    """Load `values` into the selected backend. `flatten` converts a candidate to the vector that functions receive."""
    if should_use_numpy(values):
        return NumpyCandidateBatches(values, flatten)
    from ensembler.scoring.jax_batches import CandidateBatches, choose_batch_width

    return CandidateBatches(values, choose_batch_width(values, CPU_BATCH_VALUES), flatten)


def get_device_pool(sweep: Sweep) -> DevicePool | None:
    """Return the pool that `load_device_pool` has put on the accelerator, if any."""
    return _device_pools.get_value(sweep)


def load_device_pool(sweep: Sweep, metric: Metric, values: Sequence[Array], y_true: Array) -> DevicePool | None:
    """Return the pool on the accelerator, or None if there is none, the pool is too large or `sweep` has no kernel."""

    def create_pool() -> DevicePool | None:
        if should_use_numpy(values) or not (kernel := sweep.make_device_kernel()):
            return None
        if DEVICE_LOOP_MEMORY_FACTOR * len(values) * values[0].nbytes > device.get_device_memory():
            return None
        from ensembler.scoring.device_pool import DevicePool

        sweep.is_on_host = False
        return DevicePool(kernel, metric, values, y_true)

    return _device_pools.get_values([sweep], lambda _: [create_pool()])[0]
