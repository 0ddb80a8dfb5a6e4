"""A graph that TensorRT-RTX's real builder refuses: the message names the layer and a way forward."""

import onnx
import pytest

from mqa_deploy import DeployError
from mqa_deploy.build import TensorRTOptions, build_engine
from mqa_deploy.demo import ONNX
from mqa_deploy.targets.tensorrt import builder_failures


@pytest.fixture
def refused(rtx, tmp_path):
    """Builds the demo's model with an operator that TensorRT lacks in layer 5."""
    model = onnx.load(ONNX)
    index, conv = next((i, n) for i, n in enumerate(model.graph.node) if "/model.5/" in n.name and n.op_type == "Conv")
    result, conv.output[0] = conv.output[0], "before"
    model.graph.initializer.append(onnx.helper.make_tensor("last", onnx.TensorProto.INT64, [2], [4, 5]))
    model.graph.node.insert(index + 1, onnx.helper.make_node("Unsqueeze", ["before", "last"], ["matrices"], "widen"))
    model.graph.node.insert(index + 2, onnx.helper.make_node("Det", ["matrices"], [result], "/yolo/model.5/odd"))
    onnx.save(model, tmp_path / "m.onnx")
    return lambda: build_engine(tmp_path / "m.onnx", tensorrt=TensorRTOptions(sm=86), optimize=False)


def test_the_layer_that_tensorrt_names(refused):
    with pytest.raises(DeployError, match=r"fails at the layer model\.5 \(Det\).*--imgsz HxW.*--target cpu"):
        refused()


def test_where_tensorrt_names_none_the_layer_is_found_by_bisection(refused, monkeypatch):
    monkeypatch.setattr(builder_failures, "_layer_named_in", lambda *_: None)
    with pytest.raises(DeployError, match=r"fails at the layer model\.5\. Try"):
        refused()


def test_a_builder_that_fails_on_everything_is_not_blamed_on_the_model():
    model = onnx.load(ONNX)
    first, *_, last = (node.name for node in model.graph.node if node.op_type == "Conv")
    refusal = builder_failures.Refusal([f"Could not find any implementation for {{ForeignNode[{first}...{last}]}}."])
    error = builder_failures.explain_refusal("TensorRT", refusal, model, "fp16", lambda _: False, print)
    assert "not in the model" in str(error) and "doctor --test" in str(error)
