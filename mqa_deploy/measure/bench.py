"""Latency, throughput, memory and start-up of models, from frame to boxes."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mqa_deploy.checking.timing import interleave
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Canvas
from mqa_deploy.core.patching import replaced
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.measure.frames import USUAL_FRAME, frame_to_time
from mqa_deploy.measure.reports import check_report, optional_path, write_json
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend
from mqa_deploy.runtime.backends.base import Runner

STAGES = ("total", "pre", "network", "post")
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
        self._backend = backend
        self.manifest = backend.manifest
        self.description = backend.description
        self.stages: list[dict[str, float]] = []
        """The milliseconds of each `timed_call`, by stage."""

    def timed_call(self, detect: Detector, frame: np.ndarray) -> None:
        """`detect` must have this clock as its backend."""
        times = {"pre": 0.0, "network": 0.0}
        self.stages.append(times)
        self._call_start = time.perf_counter()
        detect(frame)
        times["total"] = 1000 * (time.perf_counter() - self._call_start)
        times["post"] = times["total"] - times["pre"] - times["network"]

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[Runner]:
        with self._backend.runner(batch, canvas, overlapped) as runner:
            run = runner.run

            def timed_run() -> None:
                network_start = time.perf_counter()
                run()
                network_end = time.perf_counter()
                self.stages[-1]["pre"] = 1000 * (network_start - self._call_start)
                self.stages[-1]["network"] = 1000 * (network_end - network_start)

            with replaced(runner, "run", timed_run):
                yield runner

    def close(self) -> None:
        self._backend.close()


def first_result(script: str, *arguments: str) -> tuple[float, float | None]:
    """Seconds from starting Python until `script` is done, and the process's peak memory in MiB."""
    start = time.perf_counter()
    command = [sys.executable, "-c", script + REPORT_PEAK, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        line = ""
        for line in process.stdout:
            if line.startswith("peak "):
                seconds = time.perf_counter() - start
                peak_kib = float(line.split()[1])
                return seconds, None if np.isnan(peak_kib) else peak_kib / 1024
    raise DeployError(f"A fresh process could not run the model: {line.strip()}")


def bench(
    models: Sequence[PathLike],
    *,
    image: PathLike | None = None,
    size: tuple[int, int] = USUAL_FRAME,
    frames: int = 200,
    json_file: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> list[Benchmark]:
    """Time each model on `image`, or else on a generated frame of `size`, which is (height, width)."""
    paths = [Path(model).expanduser() for model in models]
    json_file = optional_path(json_file)
    check_report(json_file, paths, [optional_path(image)])
    if frames < ROUNDS:
        raise DeployError(f"Got --frames {frames}; expected {ROUNDS} or more.")
    frame = frame_to_time(image, size)
    device_options = DeviceOptions(device, threads)
    results = []
    with ExitStack() as stack:
        backends = [stack.enter_context(closing(open_backend(path, device_options))) for path in paths]
        progress("Warming up")
        for backend in backends:
            Detector(backend).warmup(frame.shape[:2])
        progress("Timing single frames")
        latencies = _latencies(backends, frame, frames)
        for path, backend, latency in zip(paths, backends, latencies, strict=True):
            progress(f"Timing a stream and a fresh start of {path.name}")
            rate = _frames_per_second(backend, frame, frames)
            arguments = json.dumps([str(path), frame.shape[:2], vars(device_options)])
            start_seconds, peak_mib = first_result(FIRST_RESULT, arguments)
            results.append(Benchmark(str(path), backend.description, latency, rate, start_seconds, peak_mib))
    if json_file:
        write_json(json_file, [asdict(result) for result in results])
    return results


def _latencies(backends: list[Backend], frame: np.ndarray, frames: int) -> list[dict[str, dict[str, float]]]:
    """The models take turns, so that their latencies can be compared with one another."""
    clocks = [StageClock(backend) for backend in backends]
    contenders = {str(index): partial(clock.timed_call, Detector(clock), frame) for index, clock in enumerate(clocks)}
    calls_per_turn = frames // ROUNDS
    interleave(contenders, ROUNDS, calls_per_turn)
    latencies = []
    for clock in clocks:
        # Each turn begins with one more call, which warms the model up and is not counted.
        counted = [times for index, times in enumerate(clock.stages) if index % (calls_per_turn + 1) != 0]
        latencies.append({stage: _percentiles([times[stage] for times in counted]) for stage in STAGES})
    return latencies


def _frames_per_second(backend: Backend, frame: np.ndarray, frames: int) -> float:
    start = time.perf_counter()
    for _ in Detector(backend).stream([frame] * frames):
        pass
    return frames / (time.perf_counter() - start)


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 95, 99)}
