"""Latency, throughput, memory and start-up of models, from frame to boxes."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mqa_deploy.checking.timing import interleave
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Canvas
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend
from mqa_deploy.runtime.backends.base import Runner

ROUNDS = 10
FIRST_RESULT = """
import json, sys, numpy
from mqa_deploy import Detector
model, size, options = json.loads(sys.argv[1])
Detector(model, **options)(numpy.zeros((*size, 3), "uint8"))
"""
# Linux starts a child's ru_maxrss at its parent's size, so the peak is read from /proc.
REPORT_PEAK = """
import pathlib
status = pathlib.Path("/proc/self/status")
print("peak", status.read_text().split("VmHWM:")[1].split()[0] if status.exists() else "nan", flush=True)
"""


@dataclass(frozen=True)
class Benchmark:
    model: str
    runs_on: str
    latency_ms: dict[str, dict[str, float]]
    """p50, p95 and p99 of "total", "pre", "network" and "post"."""
    frames_per_second: float
    start_seconds: float
    peak_mib: float | None


class StageClock(Backend):
    """Wraps a backend, and notes how long each frame spends being loaded and in the network."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.manifest, self.description = backend, backend.manifest, backend.description
        self.stages: list[dict[str, float]] = []

    def timed_call(self, detect: Detector, frame: np.ndarray) -> None:
        self.stages.append(stage := {"pre": 0.0, "network": 0.0})
        self._start = time.perf_counter()
        detect(frame)
        stage["total"] = 1000 * (time.perf_counter() - self._start)
        stage["post"] = stage["total"] - stage["pre"] - stage["network"]

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[Runner]:
        with self._backend.runner(batch, canvas, overlapped) as runner:
            run = runner.run

            def timed_run() -> None:
                loaded = time.perf_counter()
                run()
                self.stages[-1].update(pre=1000 * (loaded - self._start), network=1000 * (time.perf_counter() - loaded))

            vars(runner)["run"] = timed_run
            try:
                yield runner
            finally:
                del vars(runner)["run"]

    def close(self) -> None:
        self._backend.close()


def first_result(script: str, *arguments: str) -> tuple[float, float | None]:
    """Seconds from starting Python until `script` is done, and the process's peak memory in MiB."""
    start = time.perf_counter()
    command = [sys.executable, "-c", script + REPORT_PEAK, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        line = ""
        for line in process.stdout or ():
            if line.startswith("peak "):
                peak = float(line.split()[1]) / 1024
                return time.perf_counter() - start, None if np.isnan(peak) else peak
    raise DeployError(f"A fresh process could not run the model: {line.strip()}")


def bench(
    models: Sequence[Path],
    frame: np.ndarray,
    device_options: DeviceOptions,
    frames: int = 200,
    progress: Progress = silent,
) -> list[Benchmark]:
    """The models take turns, so their latencies can be compared with one another."""
    if frames < ROUNDS:
        raise DeployError(f"Got --frames {frames}; expected {ROUNDS} or more.")
    backends = [open_backend(model, device_options) for model in models]
    clocks, options = [StageClock(backend) for backend in backends], vars(device_options)
    try:
        progress("Warming up")
        for backend in backends:
            Detector(backend).warmup(frame.shape[:2])
        progress("Timing single frames")
        calls = {str(i): partial(clock.timed_call, Detector(clock), frame) for i, clock in enumerate(clocks)}
        interleave(calls, ROUNDS, per_round := frames // ROUNDS)
        results = []
        for model, backend, clock in zip(models, backends, clocks, strict=True):
            progress(f"Timing a stream and a fresh start of {model.name}")
            start = time.perf_counter()
            count = sum(1 for _ in Detector(backend).stream([frame] * frames))
            rate = count / (time.perf_counter() - start)
            counted = [stage for index, stage in enumerate(clock.stages) if index % (per_round + 1)]
            latency = {
                key: _percentiles([stage[key] for stage in counted]) for key in ("total", "pre", "network", "post")
            }
            fresh = first_result(FIRST_RESULT, json.dumps([str(model), frame.shape[:2], options]))
            results.append(Benchmark(str(model), backend.description, latency, rate, *fresh))
        return results
    finally:
        for backend in backends:
            backend.close()


def _percentiles(values: Any) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 95, 99)}
