"""Whether TensorRT engines can be built and run here. Libraries are imported late, since any may be missing."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import install_command
from mqa_deploy.core.progress import Progress
from mqa_deploy.doctor.abilities import ON_A_JETSON, Ability, describe_gpu, versions
from mqa_deploy.doctor.results import FAILED, NOT_RUN, CheckResult
from mqa_deploy.targets.tensorrt.library import NATIVE, RTX, TITLES, find_library, import_problem


def abilities() -> list[Ability]:
    return [
        Ability("Build and run TensorRT engines here", _tensorrt, ON_A_JETSON + install_command("tensorrt")),
        Ability("Build RTX engines ahead of time", partial(versions, RTX), install_command("tensorrt-rtx")),
    ]


def self_test(folder: Path, progress: Progress) -> Iterator[CheckResult]:
    from mqa_deploy.doctor.self_test import cannot_build, check_build, check_on_gpu
    from mqa_deploy.targets.tensorrt.run import open_backend

    if reason := _not_installed() or cannot_build("TensorRT", needs="polygraphy", extra="tensorrt"):
        yield reason
        return
    timing_cache = folder / "timings" if find_library(NATIVE) else None
    for precision in ("fp16", "int8"):
        name, engine = f"TensorRT {precision}", folder / f"{precision}.engine"
        yield from check_build(name, engine, precision, progress, timing_cache)
        if engine.exists():
            yield from check_on_gpu(name, partial(open_backend, engine), progress)


def _not_installed() -> CheckResult | None:
    if any(map(find_library, TITLES)):
        return None
    if problem := _import_problem():
        return CheckResult("TensorRT", "", FAILED, f"Found {problem}.")
    return CheckResult("TensorRT", "", NOT_RUN, "Found no TensorRT. Only the CUDA layer is tested.")


def _import_problem() -> str | None:
    return next(filter(None, map(import_problem, TITLES)), None)


def _tensorrt() -> str:
    titles = [library.title for name in TITLES if (library := find_library(name))]
    if not titles:
        raise DeployError(f"Found {_import_problem() or 'no TensorRT'}")
    return f"{' and '.join(titles)} on {describe_gpu()}"
