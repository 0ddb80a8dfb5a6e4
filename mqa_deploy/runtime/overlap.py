"""Running a job for each item on several threads, with results in order and a bounded look-ahead."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(
    job: Callable[[Item, Callable[[], None]], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Yield `job(item, release)` for each item.

    The next item is not fetched until the job calls `release` or ends, since a source may refill one buffer.
    Items are fetched on a thread of their own, so a finished result never waits for a slow source.
    """
    pending: queue.SimpleQueue[Future[Result] | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(2 * workers)
    stopped = threading.Event()
    pool = ThreadPoolExecutor(workers, "mqa-deploy")

    def submit(item: Item) -> None:
        released = threading.Event()
        future = pool.submit(job, item, released.set)
        future.add_done_callback(lambda _: released.set())
        pending.put(future)
        released.wait()

    def feed() -> None:
        try:
            for item in items:
                submit(item)
                room.acquire()
                if stopped.is_set():
                    break
            pending.put(None)
        except BaseException as error:  # raised again in the caller's thread
            pending.put(error)

    feeder = threading.Thread(target=feed, name="mqa-deploy-feeder", daemon=True)
    feeder.start()
    try:
        while (entry := pending.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            yield entry.result()
            room.release()
    finally:
        stopped.set()
        room.release()
        pool.shutdown(cancel_futures=True)
        feeder.join(timeout=1)  # it may be blocked in a live source
