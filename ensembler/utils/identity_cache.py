"""A cache keyed by the identity of unhashable objects, such as arrays."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class IdentityCache(Generic[K, V]):
    """An entry is removed when its key is garbage collected. Keys must not be mutated, or be referenced by values."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def get_value(self, key: K) -> V | None:
        return self._entries[id(key)][1] if id(key) in self._entries else None

    def get_values(self, keys: Sequence[K], compute_values: Callable[[list[K]], Sequence[V]]) -> list[V]:
        """Return the value of each key, with one call of `compute_values` for all the missing keys."""
        entries = self._entries
        if missing_keys := list({id(key): key for key in keys if id(key) not in entries}.values()):
            for key, value in zip(missing_keys, compute_values(missing_keys), strict=True):
                # The callback passes the reference, which `pop` takes as its default.
                entries[id(key)] = (weakref.ref(key, partial(entries.pop, id(key))), value)
        return [entries[id(key)][1] for key in keys]
