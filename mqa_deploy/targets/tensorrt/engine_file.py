"""The stored form of a TensorRT engine."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, existing_file, sha256, write_files
from mqa_deploy.core.manifest import Manifest, Shape
from mqa_deploy.core.manifest_json import manifest_from_json, manifest_to_json, read_record
from mqa_deploy.core.targets import sidecar_of

ShapeRange = tuple[Shape, Shape, Shape]
"""An optimisation profile: the smallest input, the one to tune for and the largest."""


@dataclass(frozen=True)
class TensorRTRecord:
    module: str
    """The Python module that built it, which is the one to run it."""
    gpu: str
    dla: int | None
    profiles: tuple[ShapeRange, ...]
    kernels: tuple[int, ...]
    """How many each profile has."""
    fused_attentions: int
    was_run: bool
    precision_share: float | None = None
    """Of the convolutions' arithmetic, in kernels of the precision that was asked for."""
    plan_sha256: str | None = None


class TensorRTEngine(NamedTuple):
    """A plain plan, with our manifest in a file beside it that records the plan's hash."""

    manifest: Manifest
    plan: bytes

    @property
    def record(self) -> TensorRTRecord:
        return read_record(TensorRTRecord, self.manifest.build.engine)

    def save(self, path: Path) -> None:
        manifest = self.manifest.with_build(engine=asdict(replace(self.record, plan_sha256=sha256(self.plan))))
        write_files({path: self.plan, sidecar_of(path): manifest_to_json(manifest).encode()})

    @classmethod
    def load(cls, path: PathLike) -> "TensorRTEngine":
        path = existing_file(path, "a TensorRT engine")
        plan, sidecar = path.read_bytes(), sidecar_of(path)
        rebuild = "or build both with: mqa-deploy build-engine MODEL.onnx"
        if not sidecar.is_file():
            if plan[4:6] == b'{"':
                raise DeployError(f"{path} is an Ultralytics engine. Build ours: mqa-deploy build-engine MODEL.onnx")
            raise DeployError(f"{path} has no {sidecar.name} beside it. Copy that file along with it, {rebuild}")
        manifest = manifest_from_json(existing_file(sidecar, "a manifest", 64 << 20).read_bytes(), sidecar)
        if read_record(TensorRTRecord, manifest.build.engine, sidecar).plan_sha256 != sha256(plan):
            raise DeployError(
                f"{sidecar} belongs to another engine, or {path.name} is truncated. Copy the pair again, {rebuild}"
            )
        return cls(manifest, plan)


def read_manifest(path: Path) -> Manifest:
    return TensorRTEngine.load(path).manifest
