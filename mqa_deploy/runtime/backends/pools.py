"""Sharing costly objects, such as runners and compiled models, between threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Pool(Generic[T]):
    """Up to `size` things, made on demand and lent to one thread at a time."""

    def __init__(self, make: Callable[..., T], size: int) -> None:
        self._make, self._size = make, size
        self._idle: list[T] = []
        self._slots = threading.Semaphore(size)

    @contextmanager
    def borrow(self, *arguments: Any) -> Iterator[T]:
        """`arguments` are for `make`, if a new one is needed."""
        with self._slots:
            try:
                item = self._idle.pop()
            except IndexError:
                item = self._make(*arguments)
            try:
                yield item
            finally:
                self._idle.append(item)

    def drain(self) -> list[T]:
        """Wait for everything on loan, and hand it all over."""
        for _ in range(self._size):
            self._slots.acquire()
        items, self._idle = self._idle, []
        self._slots.release(self._size)
        return items


class RecentCache(Generic[T]):
    """Keeps the most recently used values. Each is made once, and making one holds up no other key."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[threading.Lock, list[T]]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            making, slot = self._entries.setdefault(key, (threading.Lock(), []))
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        with making:
            if not slot:
                slot.append(make())
            return slot[0]
