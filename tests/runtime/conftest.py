import pytest

from mqa_deploy.demo import ONNX


@pytest.fixture(scope="session")
def bundled_cpu_engine(tmp_path_factory):
    from mqa_deploy.build import build_engine

    return build_engine(ONNX, tmp_path_factory.mktemp("bundled") / "m.cpu", target="cpu", precision="fp32").path


@pytest.fixture(scope="session")
def bundled_compiled_engine(tmp_path_factory):
    """In floats, which needs no calibration."""
    from mqa_deploy.core.onnx_files import load_onnx, read_manifest
    from tests.support.small_detectors import compiled_engine

    path, graph = tmp_path_factory.mktemp("bundled") / "compiled.cpu", load_onnx(ONNX)
    compiled_engine(graph, read_manifest(graph)).save(path)
    return path


@pytest.fixture(params=["onnx", "cpu", "compiled"])
def bundled_model(request):
    """The demo's detector in each form that runs on a CPU. It needs no export."""
    return ONNX if request.param == "onnx" else request.getfixturevalue(f"bundled_{request.param}_engine")
