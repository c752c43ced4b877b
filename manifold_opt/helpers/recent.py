"""A bounded cache that threads may share, and that survives a fork."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import RLock
from typing import Generic, TypeVar

V = TypeVar("V")


class Key:
    """Hashes a large tuple once."""

    __slots__ = ("_hash", "parts")

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.parts == other.parts


class Recent(Generic[V]):
    """Keeps the values that were used last, up to a total weight, and always the newest."""

    def __init__(self, capacity: float, weight: Callable[[V], float] = lambda _: 1) -> None:
        self._capacity, self._weight = capacity, weight
        self._items: OrderedDict[Hashable, tuple[Hashable, V]] = OrderedDict()
        self._lock = RLock()
        if hasattr(os, "register_at_fork"):
            # The child of a fork has no thread that would release the lock.
            os.register_at_fork(
                before=self._lock.acquire,
                after_in_parent=self._lock.release,
                after_in_child=self._lock.release,
            )

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if (item := self._items.get(key)) is None:
                return None
            self._items.move_to_end(item[0])  # the stored key, which needs no comparing
            return item[1]

    def put(self, key: Hashable, value: V) -> None:
        with self._lock:
            self._items.pop(key, None)
            self._items[key] = key, value
            total = sum(self._weight(kept) for _, kept in self._items.values())
            while total > self._capacity and len(self._items) > 1:
                total -= self._weight(self._items.popitem(last=False)[1][1])

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
