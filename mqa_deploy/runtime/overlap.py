"""Running a job for each item on several threads, with results in order and a bounded look-ahead."""

import atexit
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

from mqa_deploy.core.errors import DeployError

Item = TypeVar("Item")
Result = TypeVar("Result")

# The caller's own source may wait for ever for its next item.
BLOCKED_SOURCE_SECONDS = 1


def overlapped(
    job: Callable[[Item, Callable[[], None]], Result], items: Iterable[Item], workers: int, may_block: bool = True
) -> Generator[Result, None, None]:
    """Yield `job(item, release)` for each item.

    The next item is not fetched until the job calls `release` or ends, since a source may refill one buffer.
    Items are fetched on a thread of their own, so a finished result never waits for a slow source.
    """
    pipeline = _Pipeline(job, items, workers, may_block)
    try:
        pipeline.start()
        yield from pipeline.results()
    finally:
        pipeline.stop()


class _Pipeline(Generic[Item, Result]):
    """A feeder thread and its workers. A ThreadPoolExecutor would refuse work once the main thread has ended."""

    def __init__(
        self, job: Callable[[Item, Callable[[], None]], Result], items: Iterable[Item], workers: int, may_block: bool
    ) -> None:
        self._job, self._items, self._may_block, self._process = job, items, may_block, os.getpid()
        self._tasks: SimpleQueue[tuple[Item, Future[Result], threading.Event] | None] = SimpleQueue()
        self._pending: SimpleQueue[Future[Result] | BaseException | None] = SimpleQueue()
        self._room, self._stopped = threading.Semaphore(2 * workers), threading.Event()
        self._released = threading.Event()
        self._feeder = threading.Thread(target=self._feed, name="mqa-deploy-feeder", daemon=True)
        self._workers = [threading.Thread(target=self._work, name="mqa-deploy", daemon=True) for _ in range(workers)]

    def start(self) -> None:
        _running.add(self)
        for thread in (*self._workers, self._feeder):
            thread.start()

    def results(self) -> Iterator[Result]:
        while (entry := self._pending.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            yield entry.result()
            if os.getpid() != self._process:
                raise DeployError("This stream was started before a fork, so it is the parent's. Start a new one here.")
            if self._stopped.is_set():
                raise SystemExit  # Python is exiting, and nothing more will come
            self._room.release()

    def stop(self) -> None:
        """Wait for the jobs in progress, and start no more."""
        _running.discard(self)
        if os.getpid() != self._process or self._stopped.is_set():
            return
        self._stopped.set()
        self._room.release()
        self._released.set()
        for _ in self._workers:
            self._tasks.put(None)
        for worker in self._workers:
            _join(worker, None)
        _join(self._feeder, BLOCKED_SOURCE_SECONDS if self._may_block else None)

    def _feed(self) -> None:
        try:
            for item in self._items:
                if not self._hand_over(item):
                    return
            self._pending.put(None)
        except BaseException as error:  # raised again in the caller's thread
            self._pending.put(error)

    def _hand_over(self, item: Item) -> bool:
        """Whether to fetch another item, once that is safe and there is room for it."""
        future: Future[Result] = Future()
        self._released = threading.Event()
        if self._stopped.is_set():
            return False
        self._tasks.put((item, future, self._released))
        self._pending.put(future)
        self._released.wait()
        self._room.acquire()
        return not self._stopped.is_set()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None and not self._stopped.is_set():
            item, future, released = task
            try:
                future.set_result(self._job(item, released.set))
            except BaseException as error:  # raised again in the caller's thread
                future.set_exception(error)
            released.set()


def _join(thread: threading.Thread, timeout: float | None) -> None:
    # The garbage collector may close a dropped stream on one of that stream's own threads.
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(timeout)


_running: set[_Pipeline] = set()


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside OpenCV or a backend when Python exits aborts the process."""
    for pipeline in list(_running):
        pipeline.stop()
