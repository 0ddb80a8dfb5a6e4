"""Reading and writing ONNX files, and the manifest inside them."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, existing_file, write_files
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.manifest_json import METADATA_KEY, manifest_from_json, manifest_to_json


def load_onnx(path: PathLike) -> onnx.ModelProto:
    path = existing_file(path, "an ONNX file")
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except (DecodeError, onnx.checker.ValidationError, ValueError, OSError) as error:
        raise DeployError(
            f"{path} is truncated, damaged or not an ONNX model ({brief(error)}). Copy or export it again."
        ) from error
    return model


def save_onnx(model: onnx.ModelProto, path: Path) -> None:
    write_files({path: model.SerializeToString()})


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def read_manifest(model: onnx.ModelProto, origin: object = "the model") -> Manifest | None:
    text = metadata_of(model).get(METADATA_KEY)
    return None if text is None else manifest_from_json(text, origin)


def write_manifest(model: onnx.ModelProto, manifest: Manifest) -> None:
    onnx.helper.set_model_props(model, {**metadata_of(model), METADATA_KEY: manifest_to_json(manifest)})


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    return twin
