"""Taking over a graph that Ultralytics exported: our input in front, and its decode cut off."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Manifest
from mqa_deploy.core.onnx_files import metadata_of, write_manifest
from mqa_deploy.graph_opt.analysis.feature_maps import TO_NCHW
from mqa_deploy.graph_opt.common_passes import NORMALISE
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import op_of, operand
from mqa_deploy.graph_opt.pipeline import rewrite
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.detect import BOXES, DETECT, LOGITS
from mqa_deploy.runtime.ultralytics_layout import (
    candidates_from_output,
    manifest_from_metadata,
    same_best,
    to_network_input,
)


def from_ultralytics(model: onnx.ModelProto, origin: object) -> tuple[onnx.ModelProto, Manifest]:
    """The raw head outputs are found by trial: they are the tensors from which our decode gives the file's answer."""
    dims = [dim.dim_value or dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim]
    manifest = manifest_from_metadata(metadata_of(model), dims, origin)
    is_float = model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    if manifest.precision != "fp32" or not is_float:
        raise DeployError(f"{origin} is not an FP32 export. Export it again at full precision; the build lowers it.")
    editor = Editor(ir.from_proto(model))
    images = probe_images(manifest.input_shape(manifest.imgsz))
    nodes = [node for node in editor.graph if op_of(node) in ("Sigmoid", "Concat", "Reshape")]
    values = [operand(node) if op_of(node) == "Sigmoid" else node.outputs[0] for node in nodes]
    values = [value for value in values if _channels(editor, value) in (4, len(manifest.names))]
    tensors = GraphRun(model, {value.name or "" for value in values})(
        {model.graph.input[0].name: to_network_input(images)}
    )
    answer = candidates_from_output(tensors[model.graph.output[0].name][0], manifest, 0)
    largest = manifest.strides[0]
    for strides in (tuple(largest >> level for level in reversed(range(levels))) for levels in range(1, 6)):
        anchors = anchor_grid(manifest.imgsz, strides)
        rows = {value: tensors[value.name or ""][0].T for value in values}
        for boxes in (value for value in values if rows[value].shape == (len(anchors), 4)):
            for logits in (value for value in values if rows[value].shape == (len(anchors), len(manifest.names))):
                if same_best(answer, DETECT.decode({BOXES: rows[boxes], LOGITS: rows[logits]}, anchors), manifest):
                    manifest = replace(manifest, strides=strides)
                    return _with_our_interface(editor, manifest, boxes, logits), manifest
    raise DeployError(f"Found no YOLO detection head in {origin}. Export the checkpoint with: mqa-deploy export")


def _channels(editor: Editor, value: ir.Value) -> Any:
    shape = editor.shapes[value].shape or ()
    return shape[1] if len(shape) == 3 else None


def _with_our_interface(editor: Editor, manifest: Manifest, boxes: ir.Value, logits: ir.Value) -> onnx.ModelProto:
    graph, maps = editor.graph, editor.graph.inputs[0]
    batch = "batch" if manifest.max_batch > 1 else 1
    sides: Any = manifest.imgsz if manifest.fixed_canvas else ("height", "width")
    maps.name = "ultralytics:images"
    images = ir.val(INPUT, ir.DataType.UINT8, [batch, *sides, manifest.channels])
    scaled = editor.op("Transpose", editor.op("Cast", images, to=int(ir.DataType.FLOAT)), perm=list(TO_NCHW))
    scaled = editor.op("Gather", scaled, editor.const(np.arange(manifest.channels)[::-1], np.int64), axis=1)
    maps.replace_all_uses_with(editor.op("Div", scaled, editor.const(255, np.float32)))
    graph.inputs[0] = images
    graph.outputs.clear()
    for name, value, width in ((BOXES, boxes, 4), (LOGITS, logits, len(manifest.names))):
        output = editor.op("Transpose", value, perm=[0, 2, 1])
        output.name, output.dtype, output.shape = name, ir.DataType.FLOAT, ir.Shape([batch, "anchors", width])
        graph.outputs.append(output)
    graph.sort()
    editor.model.metadata_props.clear()
    result, _ = rewrite(ir.to_proto(editor.finish()), NORMALISE)
    write_manifest(result, manifest)
    return result
