"""Reports failed allocations, by Python or by XLA, as a `ResourceError`. Importing this module does not load JAX."""

from collections.abc import Iterator
from contextlib import contextmanager

from ensembler.errors import ResourceError


@contextmanager
def translate_memory_errors(hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        cause = str(error).partition("\n")[0][:200].rstrip(".") or "an array could not be allocated"
        raise ResourceError(f"Out of memory: {cause}. {hint}") from error
