from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend
from tests.support.toy_target.engine_file import read_graph


def open_backend(path, device_options):
    backend = OnnxRuntimeBackend(read_graph(path), device_options)
    backend.description = "the toy library"
    return backend
