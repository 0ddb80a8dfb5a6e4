"""The table of targets. A target is a library that runs models, together with its kind of file.

Everything particular to a target is in its package, in these modules. Each is imported only when it is needed, so that
no target's libraries are needed for another.

    run           `open_backend(path, device_options)`
    passes        `PASSES`, the graph rewrites that pay on it
    doctor        `abilities()` and, for engines, `self_test(folder, progress)`
    build         for engines, `check_options(options)` and `build(request)`
    engine_file   for engines, `read_manifest(path)`

The `quantize` command is for TensorRT alone, and also uses that target's `graph`.
"""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike

CHECKPOINT_SUFFIXES = (".pt", ".pth")
ONNX_SUFFIXES = (".onnx",)


@dataclass(frozen=True)
class Target:
    name: str
    package: str
    suffixes: tuple[str, ...]
    """Of its files. The first is the default."""
    has_engines: bool = True
    """False if it runs the exported graph as it is."""
    needs_gpu: bool = False
    has_sidecar: bool = False
    """Whether the manifest is in a second file beside the engine."""

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")

    def files_of(self, model: Path) -> list[Path]:
        return [model, sidecar_of(model)] if self.has_sidecar else [model]


TARGETS = [
    Target("onnxruntime", "mqa_deploy.targets.onnxruntime", ONNX_SUFFIXES, has_engines=False),
    Target("cpu", "mqa_deploy.targets.cpu", (".cpu",)),
    Target("tensorrt", "mqa_deploy.targets.tensorrt", (".engine", ".plan", ".trt"), needs_gpu=True, has_sidecar=True),
]


def engine_targets() -> list[Target]:
    return [target for target in TARGETS if target.has_engines]


def target_named(name: str, among: list[Target] = TARGETS) -> Target:
    for target in among:
        if target.name == name:
            return target
    raise DeployError(f"Got the target {name!r}; expected one of {', '.join(target.name for target in among)}.")


def is_checkpoint(path: PathLike) -> bool:
    return Path(path).suffix.lower() in CHECKPOINT_SUFFIXES


def target_of(path: PathLike) -> Target:
    """The target that runs this file, by its name."""
    if is_checkpoint(path):
        raise DeployError(
            f"{path} is a training checkpoint; expected an .onnx or an engine. Run: mqa-deploy export {path}"
        )
    for target in TARGETS:
        if Path(path).suffix.lower() in target.suffixes:
            return target
    known = [*CHECKPOINT_SUFFIXES, *(suffix for target in TARGETS for suffix in target.suffixes)]
    raise DeployError(f"Cannot tell what {path} is; expected a name ending in {', '.join(known)}.")


def model_files(model: Path) -> list[Path]:
    """A checkpoint, ONNX file or engine, with any file that belongs to it."""
    return [model] if is_checkpoint(model) else target_of(model).files_of(model)


def sidecar_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def check_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    """Refuse an output name under which the file could not be opened again."""
    if path.suffix.lower() not in suffixes:
        raise DeployError(f"The output is named {path.name}; expected a name ending in {' or '.join(suffixes)}.")
