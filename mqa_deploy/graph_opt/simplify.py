"""The general clean-up that precedes our passes: constants, BatchNorm and repeated nodes, by onnxsim."""

import onnx

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import require
from mqa_deploy.core.offline_cores import check_onnxruntime_can_start
from mqa_deploy.core.onnx_files import metadata_of, opset_of

check_onnxruntime_can_start()  # onnxsim imports it
onnxsim = require("onnxsim")

# In earlier opsets, Softmax means something else, and Split and Squeeze take other inputs.
MIN_OPSET = 13


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inputs, outputs and metadata stay as they are."""
    try:
        current = model if opset_of(model) >= MIN_OPSET else onnx.version_converter.convert_version(model, MIN_OPSET)
        result, _ = onnxsim.simplify(current)
    except Exception as error:  # raised from C++, with no common type
        raise DeployError(f"onnxsim could not simplify this graph: {brief(error)}") from error
    del result.graph.value_info[:]
    # onnxsim fills in the output shapes that it infers, but callers rely on those that were declared.
    del result.graph.output[:]
    result.graph.output.extend(model.graph.output)
    onnx.helper.set_model_props(result, metadata_of(model))
    return result
