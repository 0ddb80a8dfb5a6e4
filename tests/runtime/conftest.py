import pytest

from mqa_deploy.demo import ONNX


@pytest.fixture(scope="session")
def bundled_cpu_engine(tmp_path_factory):
    from mqa_deploy.build import build_engine

    return build_engine(ONNX, tmp_path_factory.mktemp("bundled") / "m.cpu", target="cpu", precision="fp32").path


@pytest.fixture(params=["onnx", "cpu"])
def bundled_model(request):
    """The demo's detector in each form that runs on a CPU. It needs no export."""
    return ONNX if request.param == "onnx" else request.getfixturevalue("bundled_cpu_engine")
