"""`doctor --test`: builds engines of the bundled model on this machine, and checks and times them."""

import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import install_command
from mqa_deploy.core.isolated import call_isolated
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import write_dataset
from mqa_deploy.doctor import checks
from mqa_deploy.doctor.checks import Subject
from mqa_deploy.runtime.backends.cuda.driver import find_gpu
from mqa_deploy.targets.tensorrt.library import NATIVE, TITLES, find_library, import_problem

PASSED, FAILED, NOT_RUN = "pass", "FAIL", "not run"
CALIBRATION_IMAGES = 96
BUILD_MODULES = ("onnx", "onnx_ir", "onnxsim", "onnxruntime")
# A check takes seconds and a Jetson's build some minutes. These only end a hang.
CHECK_SECONDS, BUILD_SECONDS = 600, 3600

Check = Callable[[Subject], str]
CPU_CHECKS: dict[str, Check] = {
    "boxes": checks.matches_reference,
    "threads": checks.threads,
    "stream": checks.stream,
    "time": checks.timing,
}
PLAIN_CHECKS: dict[str, Check] = {**CPU_CHECKS, "GPU frames": checks.gpu_frames}
FAST_CHECKS: dict[str, Check] = {**PLAIN_CHECKS, "same as plain": checks.matches_plain_path}


class CheckResult(NamedTuple):
    subject: str
    check: str
    outcome: str
    detail: str


def self_test(device: str | None = None, progress: Progress = silent) -> Iterator[CheckResult]:
    """Tests the GPU if there is one, and otherwise the CPU. `device`, "cuda" or "cpu", insists on one of them.

    Every check runs in a process of its own, so that a crash or a broken CUDA context cannot stop the next.
    """
    if device not in (None, "cpu", "cuda"):
        raise DeployError(f"Got --device {device}; expected cpu or cuda. CUDA_VISIBLE_DEVICES chooses among GPUs.")
    gpu, why_no_gpu = find_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if device == "cpu" or (device is None and gpu is None):
            if device is None:
                yield CheckResult("GPU", "", NOT_RUN, f"{why_no_gpu}. Only cpu engines are tested.")
            yield from _test_engines(folder, "cpu", progress)
        elif gpu is None:
            yield CheckResult("GPU", "", FAILED, f"{why_no_gpu}.")
        else:
            yield from _test_both_paths("CUDA layer", None, progress)
            problems = [problem for name in TITLES if (problem := import_problem(name))]
            if any(map(find_library, TITLES)):
                yield from _test_engines(folder, "tensorrt", progress)
            elif problems:
                yield CheckResult("TensorRT", "", FAILED, f"Found {problems[0]}.")
            else:
                yield CheckResult("TensorRT", "", NOT_RUN, "Found no TensorRT. Only the CUDA layer is tested.")


def _test_engines(folder: Path, target: str, progress: Progress) -> Iterator[CheckResult]:
    on_gpu = target == "tensorrt"
    needed = (*BUILD_MODULES, "polygraphy" if on_gpu else "openvino")
    if missing := [name for name in needed if find_spec(name) is None]:
        advice = f"To test engines too, run: {install_command('tensorrt' if on_gpu else 'cpu')}"
        yield CheckResult(
            "TensorRT" if on_gpu else "cpu", "", NOT_RUN, f"Building needs {', '.join(missing)}. {advice}"
        )
        return
    for precision in ("fp16" if on_gpu else None, "int8"):
        name = f"{'TensorRT' if on_gpu else 'cpu'} {precision or 'float'}"
        engine = folder / f"{precision or 'float'}{'.engine' if on_gpu else '.cpu'}"
        yield _run(name, "build", progress, BUILD_SECONDS, _build, engine, target, precision)
        if not engine.exists():
            yield CheckResult(name, "all others", NOT_RUN, "There is no engine to check.")
        elif on_gpu:
            yield from _test_both_paths(name, engine, progress)
        else:
            for title, check in CPU_CHECKS.items():
                yield _run(name, title, progress, CHECK_SECONDS, check, Subject(engine))


def _test_both_paths(name: str, engine: Path | None, progress: Progress) -> Iterator[CheckResult]:
    for title, check in PLAIN_CHECKS.items():
        yield _run(f"{name}, plain", title, progress, CHECK_SECONDS, check, Subject(engine, fast=False))
    for title, check in FAST_CHECKS.items():
        yield _run(f"{name}, fast", title, progress, CHECK_SECONDS, check, Subject(engine, fast=True))


def _run(
    name: str, title: str, progress: Progress, seconds: int, check: Callable[..., str], *inputs: Any
) -> CheckResult:
    progress(f"Testing {name}: {title}")
    try:
        return CheckResult(name, title, PASSED, call_isolated(check, *inputs, timeout=seconds))
    except DeployError as error:
        return CheckResult(name, title, FAILED, str(error))


def _build(engine: Path, target: str, precision: str | None) -> str:
    from mqa_deploy.build import TensorRTOptions, build_engine  # a machine that only runs engines lacks its libraries

    data = write_dataset(engine.with_name("data"), CALIBRATION_IMAGES, 0) if precision == "int8" else None
    has_timing_cache = target == "tensorrt" and find_library(NATIVE) is not None
    options = TensorRTOptions(timing_cache=engine.with_name("timings") if has_timing_cache else None)
    start = time.perf_counter()
    built = build_engine(ONNX, engine, target=target, precision=precision, data=data, tensorrt=options)
    record = built.manifest.build
    facts = [f"{time.perf_counter() - start:.0f} s", f"{built.manifest.precision} with {record['library']}"]
    if built.kernels:
        facts.append(f"{record['kernels'][0]} kernels, {record['fused_attentions']} fused attentions")
    return ", ".join(facts)
