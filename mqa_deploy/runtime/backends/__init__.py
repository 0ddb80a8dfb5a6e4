"""One file for each library that can run a model."""

from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, existing_file
from mqa_deploy.runtime.artefacts import CpuEngine, TensorRTEngine, kind_of
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions
from mqa_deploy.runtime.forks import check_gpu_is_ours

__all__ = ["Backend", "DeviceOptions", "open_backend"]


def open_backend(path: PathLike, device_options: DeviceOptions) -> Backend:
    kind = kind_of(path)
    if kind == "tensorrt" or device_options.gpu is not None:
        check_gpu_is_ours()
    if kind == "onnx":
        from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend

        return OnnxRuntimeBackend(existing_file(path, "an ONNX file").read_bytes(), device_options, str(path))
    if kind == "cpu":
        from mqa_deploy.targets.cpu.run import OpenVinoBackend

        return OpenVinoBackend(CpuEngine.load(path), device_options)
    if kind == "tensorrt":
        from mqa_deploy.targets.tensorrt.run import open_tensorrt

        return open_tensorrt(TensorRTEngine.load(path), device_options, Path(path).name)
    raise DeployError(f"{path} is a training checkpoint; expected an .onnx or an engine. Run: mqa-deploy export {path}")
