"""A thread-safe cache that computes each value once."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class OnceCache(Generic[K, V]):
    """Threads that request one key wait for each other. Different keys are computed concurrently."""

    def __init__(self) -> None:
        self._values: dict[K, V] = {}
        self._locks: dict[K, threading.Lock] = {}

    def get_value(self, key: K, compute_value: Callable[[], V]) -> V:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = compute_value()
            return self._values[key]

    def remove_keys(self, should_remove: Callable[[K], bool]) -> None:
        self._values = {key: value for key, value in self._values.items() if not should_remove(key)}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy or a pickle is empty."""
        return type(self), ()
