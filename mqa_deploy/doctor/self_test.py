"""`doctor --test`: builds engines of the bundled model on this machine, and checks and times them."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import install_command
from mqa_deploy.core.isolated import call_isolated
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.core.targets import engine_targets, target_of
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import write_dataset
from mqa_deploy.doctor import checks, toy_network
from mqa_deploy.doctor.abilities import BUILD_MODULES
from mqa_deploy.doctor.checks import Opener, Subject
from mqa_deploy.doctor.results import FAILED, NOT_RUN, PASSED, CheckResult
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend
from mqa_deploy.runtime.backends.cuda.driver import find_gpu

CALIBRATION_IMAGES = 96
# A check takes seconds and a Jetson's build some minutes. These only end a hang.
CHECK_SECONDS, BUILD_SECONDS = 600, 3600

Check = Callable[[Subject], str]
CPU_CHECKS: dict[str, Check] = {
    "boxes": checks.matches_reference,
    "threads": checks.threads,
    "stream": checks.stream,
    "time": checks.timing,
}
GPU_CHECKS: dict[str, Check] = {**CPU_CHECKS, "GPU frames": checks.gpu_frames}


def self_test(device: str | None = None, progress: Progress = silent) -> Iterator[CheckResult]:
    """Tests the GPU if there is one, and otherwise the CPU. `device`, "cuda" or "cpu", insists on one of them.

    Every check runs in a process of its own, so that a crash or a broken CUDA context cannot stop the next.
    """
    if device not in (None, "cpu", "cuda"):
        raise DeployError(f"Got --device {device}; expected cpu or cuda. CUDA_VISIBLE_DEVICES chooses among GPUs.")
    gpu, why_no_gpu = find_gpu()
    on_gpu = device == "cuda" or (device is None and gpu is not None)
    if on_gpu and gpu is None:
        yield CheckResult("GPU", "", FAILED, f"{why_no_gpu}.")
        return
    if on_gpu:
        yield from check_on_gpu("CUDA layer", toy_network.open_on_gpu, progress, toy_network.NumpyBackend)
    elif device is None:
        yield CheckResult("GPU", "", NOT_RUN, f"{why_no_gpu}. Only cpu engines are tested.")
    for target in engine_targets():
        if target.needs_gpu == on_gpu:
            with tempfile.TemporaryDirectory() as folder:
                yield from target.module("doctor").self_test(Path(folder), progress)


def cannot_build(name: str, needs: str, extra: str) -> CheckResult | None:
    """`needs` is the module that a target's builder imports, besides those that every build does."""
    missing = [module for module in (*BUILD_MODULES, needs) if find_spec(module) is None]
    if not missing:
        return None
    advice = f"To test engines too, run: {install_command(extra)}"
    return CheckResult(name, "", NOT_RUN, f"Building needs {', '.join(missing)}. {advice}")


def check_build(
    name: str, engine: Path, precision: str | None, progress: Progress, timing_cache: Path | None = None
) -> Iterator[CheckResult]:
    """Builds the bundled model for the target that `engine` is named for."""
    yield _run(name, "build", progress, BUILD_SECONDS, _build, engine, precision, timing_cache)
    if not engine.exists():
        yield CheckResult(name, "all others", NOT_RUN, "There is no engine to check.")


def check_on_cpu(name: str, engine: Path, progress: Progress) -> Iterator[CheckResult]:
    subject = Subject(partial(open_backend, engine, DeviceOptions()), _open_bundled_onnx)
    for title, check in CPU_CHECKS.items():
        yield _run(name, title, progress, CHECK_SECONDS, check, subject)


def check_on_gpu(
    name: str, open_on_gpu: Callable[..., Backend], progress: Progress, open_reference: Opener | None = None
) -> Iterator[CheckResult]:
    """By the plain path and then by the fast one. `open_on_gpu` takes the device options and `fast`."""
    open_plain, open_fast = (partial(open_on_gpu, DeviceOptions(), fast=fast) for fast in (False, True))
    plain = Subject(open_plain, open_reference or _open_bundled_onnx)
    for title, check in GPU_CHECKS.items():
        yield _run(f"{name}, plain", title, progress, CHECK_SECONDS, check, plain)
    fast = replace(plain, open_backend=open_fast)
    for title, check in GPU_CHECKS.items():
        yield _run(f"{name}, fast", title, progress, CHECK_SECONDS, check, fast)
    beside_plain = Subject(open_fast, open_reference=open_plain)
    yield _run(f"{name}, fast", "same as plain", progress, CHECK_SECONDS, checks.equals_reference, beside_plain)


def _open_bundled_onnx() -> Backend:
    return open_backend(ONNX, DeviceOptions())


def _run(
    name: str, title: str, progress: Progress, seconds: int, check: Callable[..., str], *inputs: Any
) -> CheckResult:
    progress(f"Testing {name}: {title}")
    try:
        return CheckResult(name, title, PASSED, call_isolated(check, *inputs, timeout=seconds))
    except DeployError as error:
        return CheckResult(name, title, FAILED, str(error))


def _build(engine: Path, precision: str | None, timing_cache: Path | None) -> str:
    from mqa_deploy.build import TensorRTOptions, build_engine  # a machine that only runs engines lacks its libraries

    data = write_dataset(engine.with_name("data"), CALIBRATION_IMAGES, 0) if precision == "int8" else None
    options, start = TensorRTOptions(timing_cache=timing_cache), time.perf_counter()
    built = build_engine(ONNX, engine, target=target_of(engine).name, precision=precision, data=data, tensorrt=options)
    return f"{time.perf_counter() - start:.0f} s, {built.summary()}"
