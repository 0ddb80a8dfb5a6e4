"""Telling model files apart, and the stored forms of the two engines."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, existing_file, sha256, write_files
from mqa_deploy.core.manifest import Manifest

Kind = Literal["checkpoint", "onnx", "cpu", "tensorrt"]

KIND_OF_SUFFIX: dict[str, Kind] = {
    ".pt": "checkpoint",
    ".pth": "checkpoint",
    ".onnx": "onnx",
    ".cpu": "cpu",
    ".engine": "tensorrt",
    ".plan": "tensorrt",
    ".trt": "tensorrt",
}
MANIFEST_MEMBER, XML_MEMBER, WEIGHTS_MEMBER = "manifest.json", "model.xml", "model.bin"


def kind_of(path: PathLike) -> Kind:
    suffix = Path(path).suffix.lower()
    if suffix not in KIND_OF_SUFFIX:
        raise DeployError(f"Cannot tell what {path} is; expected a name ending in {', '.join(KIND_OF_SUFFIX)}.")
    return KIND_OF_SUFFIX[suffix]


def check_suffix(path: Path, kind: Kind) -> None:
    """Refuse an output name under which the file could not be opened again."""
    if KIND_OF_SUFFIX.get(path.suffix.lower()) != kind:
        suffixes = " or ".join(suffix for suffix, named in KIND_OF_SUFFIX.items() if named == kind)
        raise DeployError(f"The output is named {path.name}; expected a name ending in {suffixes}.")


class CpuEngine(NamedTuple):
    """OpenVINO's IR with our manifest, stored as an uncompressed zip."""

    manifest: Manifest
    xml: bytes
    weights: bytes

    def save(self, path: Path) -> None:
        members = {
            MANIFEST_MEMBER: self.manifest.to_json().encode(),
            XML_MEMBER: self.xml,
            WEIGHTS_MEMBER: self.weights,
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        write_files({path: buffer.getvalue()})

    @classmethod
    def load(cls, path: PathLike) -> "CpuEngine":
        path = existing_file(path, "a cpu engine")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > 4 << 30:
                    raise zipfile.BadZipFile("it unpacks to over 4 GiB")
                manifest = Manifest.from_json(archive.read(MANIFEST_MEMBER), path)
                return cls(manifest, archive.read(XML_MEMBER), archive.read(WEIGHTS_MEMBER))
        except (zipfile.BadZipFile, KeyError, OSError, EOFError) as error:
            raise DeployError(
                f"{path} is truncated, damaged or not a cpu engine ({brief(error)}). "
                "Copy it again, or run: mqa-deploy build-engine --target cpu"
            ) from error


def sidecar_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


class TensorRTEngine(NamedTuple):
    """A plain plan, with our manifest in a file beside it that records the plan's hash."""

    manifest: Manifest
    plan: bytes

    def save(self, path: Path) -> None:
        manifest = replace(self.manifest, build={**self.manifest.build, "plan_sha256": sha256(self.plan)})
        write_files({path: self.plan, sidecar_of(path): manifest.to_json().encode()})

    @classmethod
    def load(cls, path: PathLike) -> "TensorRTEngine":
        path = existing_file(path, "a TensorRT engine")
        plan, sidecar = path.read_bytes(), sidecar_of(path)
        rebuild = "or build both with: mqa-deploy build-engine MODEL.onnx"
        if not sidecar.is_file():
            if plan[4:6] == b'{"':
                raise DeployError(f"{path} is an Ultralytics engine. Build ours: mqa-deploy build-engine MODEL.onnx")
            raise DeployError(f"{path} has no {sidecar.name} beside it. Copy that file along with it, {rebuild}")
        manifest = Manifest.from_json(existing_file(sidecar, "a manifest", 64 << 20).read_bytes(), sidecar)
        if manifest.build.get("plan_sha256") != sha256(plan):
            raise DeployError(
                f"{sidecar} belongs to another engine, or {path.name} is truncated. Copy the pair again, {rebuild}"
            )
        return cls(manifest, plan)
