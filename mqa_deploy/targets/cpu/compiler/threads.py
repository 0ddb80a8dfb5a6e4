"""Running kernels on the caller's thread, with helper threads that join in when they can."""

import threading
import weakref
from queue import SimpleQueue

import numpy as np

from mqa_deploy.targets.cpu.compiler.layout import CACHE_LINE
from mqa_deploy.targets.cpu.compiler.machine_code import aligned_bytes
from mqa_deploy.targets.cpu.compiler.plan import Plan


class Job:
    """One run of some kernels. It has counters of its own, so a helper that comes late only finds the work done."""

    def __init__(self, plan: Plan, steps: range, block: np.ndarray, scratch: np.ndarray, threads: int) -> None:
        """`scratch` has a row for each thread."""
        self._plan, self._block, self._scratch, self.threads = plan, block, scratch, threads
        self._calls = plan.calls[steps.start : steps.stop]
        self._counters = aligned_bytes(len(steps) * (threads + 1) * CACHE_LINE)

    def work(self, me: int) -> None:
        """Returns when every step has ended."""
        calls, block, scratch, counters = (
            array.ctypes.data for array in (self._calls, self._block, self._scratch[me], self._counters)
        )
        self._plan.code.run(calls, len(self._calls), block, scratch, counters, me, self.threads)


Requests = SimpleQueue[tuple[Job, int] | None]


class Helpers:
    """Threads that sleep between jobs, and end with this object."""

    def __init__(self, count: int) -> None:
        self._requests: Requests = SimpleQueue()
        threads = [
            threading.Thread(target=_help, args=[self._requests], name="mqa-deploy-kernels", daemon=True)
            for _ in range(count)
        ]
        for thread in threads:
            thread.start()
        weakref.finalize(self, _end, self._requests, threads)

    def run(self, job: Job) -> None:
        for helper in range(1, job.threads):
            self._requests.put((job, helper))
        job.work(0)


def _help(requests: Requests) -> None:
    while request := requests.get():
        request[0].work(request[1])
        del request  # so that a sleeping thread keeps no memory alive


def _end(requests: Requests, threads: list[threading.Thread]) -> None:
    for _ in threads:
        requests.put(None)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()
