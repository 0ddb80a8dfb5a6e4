"""The stored form of a cpu engine."""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, existing_file, write_files
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.manifest_json import manifest_from_json, manifest_to_json, read_record

MANIFEST_MEMBER, XML_MEMBER, WEIGHTS_MEMBER = "manifest.json", "model.xml", "model.bin"
PROGRAM_MEMBER, PROGRAM_DATA_MEMBER = "program.json", "program.bin"
# More threads than this find too few rows in a layer to share.
MAX_WORKERS = 16


@dataclass(frozen=True)
class CpuRecord:
    float_type: Literal["f32", "bf16"] = "f32"
    """What the layers that are not INT8 compute in, by OpenVINO's name."""
    weight_bits: int | None = None
    """Of an INT8 engine: 8, or 7 if it was built for an x86 CPU without VNNI."""
    runs_on: Literal["OpenVINO", "generated kernels"] = "OpenVINO"
    """Which of the two the build chose and checked. A CPU that kernels cannot be generated for uses OpenVINO."""
    openvino_layers: tuple[str, ...] = ()
    """The last layer of each stretch that OpenVINO runs between the generated kernels."""


class CpuEngine(NamedTuple):
    """The manifest, the graph in OpenVINO's format and any program for generated kernels, as an uncompressed zip."""

    manifest: Manifest
    xml: bytes
    weights: bytes
    program: bytes = b""
    program_data: bytes = b""

    @property
    def record(self) -> CpuRecord:
        return read_record(CpuRecord, self.manifest.build.engine)

    def save(self, path: Path) -> None:
        members = {
            MANIFEST_MEMBER: manifest_to_json(self.manifest).encode(),
            XML_MEMBER: self.xml,
            WEIGHTS_MEMBER: self.weights,
        }
        if self.program:
            members |= {PROGRAM_MEMBER: self.program, PROGRAM_DATA_MEMBER: self.program_data}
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
                manifest = manifest_from_json(archive.read(MANIFEST_MEMBER), path)
                members = [XML_MEMBER, WEIGHTS_MEMBER]
                if read_record(CpuRecord, manifest.build.engine, path).runs_on != "OpenVINO":
                    members += [PROGRAM_MEMBER, PROGRAM_DATA_MEMBER]
                return cls(manifest, *map(archive.read, members))
        except (zipfile.BadZipFile, zlib.error, KeyError, OSError, EOFError, RuntimeError, ValueError) as error:
            raise DeployError(
                f"{path} is truncated, damaged or not a cpu engine ({brief(error)}). "
                "Copy it again, or run: mqa-deploy build-engine --target cpu"
            ) from error


def read_manifest(path: Path) -> Manifest:
    return CpuEngine.load(path).manifest
