"""The checks of `doctor --test`. Each returns what it found, or raises DeployError."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.measure.bench import StageClock
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.backends import Backend
from mqa_deploy.runtime.backends.cuda.backend import CudaBackend, FastPathOff
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, Stream
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.runtime.tasks.agreement import tolerance_name

# Runs of one size are replayed as a CUDA graph, and a change of size must end that.
SIZES = ((1080, 1920),) * 4 + ((720, 1280), (640, 480), (333, 517), (512, 512), (1080, 1920)) + ((360, 640),) * 7
LOW_CONF = 0.05
THREADS = 8
TIMED_CALLS, WARM_UP_CALLS = 100, 20


Opener = Callable[[], Backend]


@dataclass(frozen=True)
class Subject:
    """What is under test, and what it must agree with. Both are opened in the check's own process."""

    open_backend: Opener
    open_reference: Opener

    def open(self) -> Backend:
        warnings.simplefilter("error", FastPathOff)
        return self.open_backend()


def matches_reference(subject: Subject) -> str:
    reference, backend = subject.open_reference(), subject.open()
    agreement = _require_agreement(_one_by_one(reference), _one_by_one(backend), backend)
    return f"{agreement} from {reference.description}"


def equals_reference(subject: Subject) -> str:
    _require_identical(_one_by_one(subject.open_reference()), _one_by_one(subject.open()))
    return "identical results"


def threads(subject: Subject) -> str:
    backend = subject.open()
    with ThreadPoolExecutor(THREADS) as pool:  # first, so that the threads also race to open and to capture
        found = list(pool.map(lambda frame: _detect(backend, frame), _frames() * 3))
    _require_identical(_one_by_one(backend) * 3, found)
    return f"{THREADS} threads get the serial results"


def stream(subject: Subject) -> str:
    backend, buffer = subject.open(), np.empty(max(frame.size for frame in _frames()), np.uint8)

    def refilled() -> Iterator[np.ndarray]:
        for frame in _frames():
            buffer[: frame.size] = frame.ravel()
            yield buffer[: frame.size].reshape(frame.shape)

    # A batch may be computed by other kernels than a single frame, so the results are close rather than identical.
    found = list(Detector(backend, LOW_CONF).stream(refilled()))
    return f"{_require_agreement(_one_by_one(backend), found, backend)} from single calls"


def gpu_frames(subject: Subject) -> str:
    backend = subject.open()
    assert isinstance(backend, CudaBackend)
    buffer = _GpuBuffer(backend.gpu, max(frame.size for frame in _frames()))
    found = list(Detector(backend, LOW_CONF).stream(buffer.holding(frame) for frame in _frames()))
    _require_identical(_one_by_one(backend), found)
    return "one refilled buffer gives the host frames' results"


def timing(subject: Subject) -> str:
    clock = StageClock(subject.open())
    detect = Detector(clock)
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        clock.timed_call(detect, _frames()[0])
    ms = {name: np.median([one[name] for one in clock.stages[WARM_UP_CALLS:]]) for name in clock.stages[0]}
    return f"1080p: letterbox {ms['pre']:.2f} ms, network {ms['network']:.2f} ms, boxes {ms['post']:.2f} ms"


class _GpuBuffer:
    """Device memory that shows itself as CuPy's and Numba's arrays do."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.current():
            self._gpu, self._memory, self._stream = gpu, DeviceMemory(gpu, size), Stream(gpu)

    def holding(self, frame: np.ndarray) -> "_GpuBuffer":
        """The copy is only started. Whoever reads the frame has to wait for the stream that it names."""
        with self._gpu.current():
            self._stream.upload(self._memory.address, frame.ctypes.data, frame.nbytes)
        self.__cuda_array_interface__ = {
            "data": (self._memory.address, False),
            "shape": frame.shape,
            "typestr": "|u1",
            "stream": int(self._stream.handle),
            "version": 3,
        }
        return self


@cache
def _frames() -> list[np.ndarray]:
    return [draw_scene(np.random.default_rng(index), *size).image for index, size in enumerate(SIZES)]


def _detect(backend: Backend, frame: np.ndarray) -> Detections:
    (found,) = Detector(backend, LOW_CONF)([frame])
    return found


def _one_by_one(backend: Backend) -> list[Detections]:
    return [_detect(backend, frame) for frame in _frames()]


def _require_agreement(expected: Sequence[Detections], found: Sequence[Detections], backend: Backend) -> str:
    precision = tolerance_name(backend.manifest.precision)
    agreement, failures = task_of(backend.manifest).compare(expected, found, precision)
    if not agreement.expected:
        raise DeployError("Nothing was detected, so there was nothing to compare.")
    if failures:
        raise DeployError(f"{'; '.join(failures)}.")
    return f"{agreement.recall:.0%} of {agreement.expected} boxes"


def _require_identical(expected: Sequence[Detections], found: Sequence[Detections]) -> None:
    if not any(map(len, expected)):
        raise DeployError("Nothing was detected, so there was nothing to compare.")
    different = sum(
        not all(np.array_equal(getattr(one, name), getattr(other, name)) for name in ("xyxy", "confidence", "class_id"))
        for one, other in zip(expected, found, strict=True)
    )
    if different:
        raise DeployError(f"{different} of {len(expected)} frames got other results.")
