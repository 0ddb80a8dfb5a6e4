"""Opening an ONNX file to run it."""

from pathlib import Path

from mqa_deploy.core.files import existing_file
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend


def open_backend(path: Path, device_options: DeviceOptions) -> Backend:
    return OnnxRuntimeBackend(existing_file(path, "an ONNX file").read_bytes(), device_options, str(path))
