"""A bounded cache that threads share."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Keeps the `limit` values that were used last. Making a value does not block other threads' hits."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._values: OrderedDict[K, V] = OrderedDict()
        self._access = threading.Lock()
        self._making = threading.RLock()

    def get(self, key: K) -> V | None:
        with self._access:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def __len__(self) -> int:
        return len(self._values)

    def put(self, key: K, value: V) -> V:
        with self._access:
            self._values[key] = value
        self.shrink(self.limit)
        return value

    def pop(self, key: K) -> V | None:
        with self._access:
            return self._values.pop(key, None)

    def shrink(self, size: int) -> list[V]:
        """Keeps at most `size` values, and returns the others, for a caller who must clean up after them."""
        with self._access:
            return [self._values.popitem(last=False)[1] for _ in range(len(self._values) - size)]

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        if (value := self.get(key)) is not None:
            return value
        with self._making:
            value = self.get(key)
            return self.put(key, make()) if value is None else value

    def items(self) -> list[tuple[K, V]]:
        """From the least to the most recently used."""
        with self._access:
            return list(self._values.items())
