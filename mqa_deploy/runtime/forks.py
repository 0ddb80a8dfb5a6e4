"""Keeping Detectors usable across os.fork, which multiprocessing and preloading web servers call.

A child gets none of its parent's threads, so a library that had started some would wait for them for ever. A fork
therefore waits for the frames in progress and then frees whatever owns threads. Both processes reopen it on next use.
"""

import ctypes
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar
from weakref import WeakSet

from mqa_deploy.core.errors import DeployError, DeviceError

T = TypeVar("T")


class DetectorClosed(DeployError):
    def __init__(self, message: str = "This Detector is closed. Use it inside its `with` block, or open a new one."):
        super().__init__(message)


class _ForkLock:
    """Lets any number of threads work, or one thread fork."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._depths: Counter[int] = Counter()
        self._forks_waiting = 0

    def enter(self) -> None:
        me = threading.get_ident()
        with self._changed:
            while self._forks_waiting and me not in self._depths:
                self._changed.wait()
            self._depths[me] += 1

    def leave(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._depths[me] -= 1
            if self._depths[me] <= 0:
                del self._depths[me]
                self._changed.notify_all()

    def shut(self) -> None:
        """Wait until no other thread works. The lock stays held until `reopen`."""
        self._changed.acquire()
        self._forks_waiting += 1
        self._changed.wait_for(lambda: set(self._depths) <= {threading.get_ident()})

    def reopen(self) -> None:
        self._forks_waiting -= 1
        self._changed.notify_all()
        self._changed.release()


_fork_lock = _ForkLock()
_thread_owners: "WeakSet[Reopened]" = WeakSet()
_last_steps: set[Callable[[], None]] = set()
_gpu_owners: WeakSet[object] = WeakSet()
_gpu_process: int | None = None


@contextmanager
def between_forks() -> Iterator[None]:
    """No other thread forks while the block runs. Blocks may nest, and must not wait for the caller's code."""
    _fork_lock.enter()
    try:
        yield
    finally:
        _fork_lock.leave()


class Reopened(Generic[T]):
    """Holds an object that owns a library's threads: it is freed before a fork, and opened again when next needed."""

    def __init__(self, open_it: Callable[[], T], survives_forks: bool = True) -> None:
        self._open: Callable[[], T] | None = open_it
        self._value: T | None = None
        self._lock = threading.Lock()
        if survives_forks:
            with between_forks():
                _thread_owners.add(self)

    def get(self) -> T:
        """Keep the result only inside `between_forks`."""
        with between_forks(), self._lock:
            if self._open is None:
                raise DetectorClosed()
            if self._value is None:
                self._value = self._open()
            return self._value

    def free(self) -> None:
        self._value = None

    def close(self) -> None:
        with between_forks(), self._lock:
            self._open = self._value = None


def before_next_fork(step: Callable[[], None]) -> None:
    """Run `step` once, after every `Reopened` object has been freed."""
    _last_steps.add(step)


def note_gpu_owner(owner: object) -> None:
    global _gpu_process
    with between_forks():
        _gpu_owners.add(owner)
        _gpu_process = _gpu_process or os.getpid()


def gpu_is_inherited() -> bool:
    return _gpu_process not in (None, os.getpid())


def check_gpu_is_ours() -> None:
    if gpu_is_inherited():
        raise DeviceError(
            "This process was forked from one that had opened a Detector on a GPU, and CUDA cannot be used after that. "
            "Open the Detector only in the workers (no --preload in gunicorn), or use multiprocessing's 'spawn' method."
        )


def _before_fork() -> None:
    _fork_lock.shut()
    for owner in list(_thread_owners):
        owner.free()
    while _last_steps:
        _last_steps.pop()()


def _in_child() -> None:
    _fork_lock.reset()
    for owner in _gpu_owners:
        # Freeing it would call CUDA, even at exit. One reference that is never given up prevents that.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_fork_lock.reopen, after_in_child=_in_child)
