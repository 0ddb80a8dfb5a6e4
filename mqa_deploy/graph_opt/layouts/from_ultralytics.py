"""Taking over a graph that Ultralytics exported: our input in front, and its decode cut off."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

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

MAX_LEVELS = 5


class _Head(NamedTuple):
    """The raw outputs of a detection head, as [batch, channels, anchors], and the strides of its levels."""

    boxes: ir.Value
    logits: ir.Value
    strides: tuple[int, ...]


def from_ultralytics(model: onnx.ModelProto, origin: object) -> tuple[onnx.ModelProto, Manifest]:
    """Return the graph with our input and outputs, and a manifest for it. `origin` names the file in messages."""
    input_type = model.graph.input[0].type.tensor_type
    dims = [dim.dim_value or dim.dim_param for dim in input_type.shape.dim]
    manifest = manifest_from_metadata(metadata_of(model), dims, origin)
    if manifest.precision != "fp32" or input_type.elem_type != onnx.TensorProto.FLOAT:
        raise DeployError(f"{origin} is not an FP32 export. Export it again at full precision; the build lowers it.")
    editor = Editor(ir.from_proto(model))
    head = _find_head(editor, model, manifest)
    if head is None:
        raise DeployError(f"Found no YOLO detection head in {origin}. Export the checkpoint with: mqa-deploy export")
    manifest = replace(manifest, strides=head.strides)

    _take_our_input(editor, manifest)
    _give_our_outputs(editor, manifest, head)
    editor.graph.sort()
    editor.model.metadata_props.clear()
    result, _ = rewrite(ir.to_proto(editor.finish()), NORMALISE)
    write_manifest(result, manifest)
    return result, manifest


def _find_head(editor: Editor, model: onnx.ModelProto, manifest: Manifest) -> _Head | None:
    """Find the head by trial: its outputs are the tensors from which our decode gives the file's own answer."""
    classes = len(manifest.names)
    candidates = [value for value in _possible_head_outputs(editor) if _channels(editor, value) in (4, classes)]
    images = probe_images(manifest.input_shape(manifest.imgsz))
    run = GraphRun(model, {value.name or "" for value in candidates})
    tensors = run({model.graph.input[0].name: to_network_input(images)})
    answer = candidates_from_output(tensors[model.graph.output[0].name][0], manifest, 0)
    rows = {value: tensors[value.name or ""][0].T for value in candidates}

    for strides in _possible_strides(largest=manifest.strides[0]):
        anchors = anchor_grid(manifest.imgsz, strides)
        possible_boxes = [value for value in candidates if rows[value].shape == (len(anchors), 4)]
        possible_logits = [value for value in candidates if rows[value].shape == (len(anchors), classes)]
        for boxes, logits in product(possible_boxes, possible_logits):
            decoded = DETECT.decode({BOXES: rows[boxes], LOGITS: rows[logits]}, anchors)
            if same_best(answer, decoded, manifest):
                return _Head(boxes, logits, strides)
    return None


def _possible_head_outputs(editor: Editor) -> Iterator[ir.Value]:
    for node in editor.graph:
        if op_of(node) == "Sigmoid":
            yield operand(node)
        elif op_of(node) in ("Concat", "Reshape"):
            yield node.outputs[0]


def _possible_strides(largest: int) -> Iterator[tuple[int, ...]]:
    """The metadata gives only the largest stride. For 32, this gives (32,), (16, 32), (8, 16, 32) and so on."""
    for levels in range(1, MAX_LEVELS + 1):
        yield tuple(largest // 2**level for level in reversed(range(levels)))


def _channels(editor: Editor, value: ir.Value) -> Any:
    shape = editor.shapes[value].shape or ()
    return shape[1] if len(shape) == 3 else None


def _batch_axis(manifest: Manifest) -> str | int:
    return "batch" if manifest.max_batch > 1 else 1


def _take_our_input(editor: Editor, manifest: Manifest) -> None:
    """Ours is NHWC bytes in BGR order, and theirs is NCHW floats from 0 to 1 in RGB order."""
    their_input = editor.graph.inputs[0]
    their_input.name = "ultralytics:images"
    sides: Any = manifest.imgsz if manifest.fixed_canvas else ("height", "width")
    images = ir.val(INPUT, ir.DataType.UINT8, [_batch_axis(manifest), *sides, manifest.channels])
    bgr = editor.op("Transpose", editor.op("Cast", images, to=int(ir.DataType.FLOAT)), perm=list(TO_NCHW))
    rgb = editor.op("Gather", bgr, editor.const(np.arange(manifest.channels)[::-1], np.int64), axis=1)
    their_input.replace_all_uses_with(editor.op("Div", rgb, editor.const(255, np.float32)))
    editor.graph.inputs[0] = images


def _give_our_outputs(editor: Editor, manifest: Manifest, head: _Head) -> None:
    editor.graph.outputs.clear()
    for name, value, width in ((BOXES, head.boxes, 4), (LOGITS, head.logits, len(manifest.names))):
        output = editor.op("Transpose", value, perm=[0, 2, 1])
        output.name = name
        output.dtype = ir.DataType.FLOAT
        output.shape = ir.Shape([_batch_axis(manifest), "anchors", width])
        editor.graph.outputs.append(output)
