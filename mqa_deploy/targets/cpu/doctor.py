"""Whether cpu engines can be built and run here. Libraries are imported late, since any may be missing."""

from collections.abc import Iterator
from pathlib import Path

from mqa_deploy.core.extras import install_command
from mqa_deploy.core.progress import Progress
from mqa_deploy.doctor.abilities import Ability
from mqa_deploy.doctor.results import CheckResult


def abilities() -> list[Ability]:
    return [Ability("Run .cpu engines", _libraries, install_command("openvino"))]


def self_test(folder: Path, progress: Progress) -> Iterator[CheckResult]:
    from mqa_deploy.doctor.self_test import cannot_build, check_build, check_on_cpu

    if reason := cannot_build("cpu", needs="openvino", extra="cpu"):
        yield reason
        return
    for precision in (None, "int8"):
        name, engine = f"cpu {precision or 'float'}", folder / f"{precision or 'float'}.cpu"
        yield from check_build(name, engine, precision, progress)
        if engine.exists():
            yield from check_on_cpu(name, engine, progress)


def _libraries() -> str:
    from mqa_deploy.targets.cpu.openvino_backend import OPENVINO_RELEASE, has_bf16, int8_saturates, ov
    from mqa_deploy.targets.cpu.run import instruction_set

    isa = instruction_set()
    features = f"bf16: {'yes' if has_bf16(ov.Core()) else 'no'}, INT8 weights: {7 if int8_saturates() else 8} bits"
    return f"openvino {OPENVINO_RELEASE}, {features}, generated kernels: {isa.name if isa else 'none'}"
