"""Giving our graph the input, output and metadata of an Ultralytics export, so that existing pipelines take it."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Manifest, canvas_text
from mqa_deploy.graph_opt.analysis.dims import Dim
from mqa_deploy.graph_opt.analysis.feature_maps import TO_NHWC
from mqa_deploy.graph_opt.common_passes import NORMALISE
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import only_reader, op_of
from mqa_deploy.graph_opt.passes import fold_views
from mqa_deploy.graph_opt.pipeline import rewrite
from mqa_deploy.runtime.letterbox import common_canvases
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.detect import DETECT
from mqa_deploy.runtime.tasks.selection import MIN_TOP_K
from mqa_deploy.runtime.ultralytics_layout import candidates_from_output, same_best, to_network_input

FLOAT = ir.DataType.FLOAT


def to_ultralytics(model: onnx.ModelProto, manifest: Manifest, usual_batch: int) -> onnx.ModelProto:
    """Convert one of our exports, and check that the result gives the same boxes."""
    editor = Editor(ir.from_proto(model))
    # Ultralytics does not keep to the shapes in our manifest, so no rewrite may rely on them.
    editor.model.metadata_props.clear()
    declared_shape = editor.graph.inputs[0].shape
    assert declared_shape is not None
    batch, height, width, channels = declared_shape
    if manifest.fixed_canvas:  # Ultralytics would take a varying batch to mean that the image size varies too.
        batch = usual_batch
    _give_decoded_output(editor, manifest, batch)
    _take_float_input(editor, ir.val(INPUT, FLOAT, ir.Shape([batch, channels, height, width])), manifest)
    editor.model.metadata_props.update(_metadata(manifest, usual_batch))
    folded, _ = rewrite(ir.to_proto(editor.finish()), (fold_views.PASS, *NORMALISE))
    _check(model, folded, manifest)
    return folded


def _give_decoded_output(editor: Editor, manifest: Manifest, batch: Any) -> None:
    distances, logits = editor.graph.outputs
    assert logits.shape is not None
    anchor_count = logits.shape[1]
    boxes = _decode_boxes(editor, distances, manifest)
    scores = editor.op("Sigmoid", logits)
    if manifest.head == "nms":
        output = editor.transpose(editor.concat([boxes, scores], 2), (0, 2, 1))
        output.shape = ir.Shape([batch, 4 + len(manifest.names), anchor_count])
    else:
        output = _top_k(editor, boxes, scores)
        detections = min(anchor_count, MIN_TOP_K) if isinstance(anchor_count, int) else "detections"
        output.shape = ir.Shape([batch, detections, 6])
    output.name = "output0"
    output.dtype = FLOAT
    editor.graph.outputs[:] = [output]


def _decode_boxes(editor: Editor, distances: ir.Value, manifest: Manifest) -> ir.Value:
    """Boxes in pixels: centre and size for a head that needs NMS, and two corners for one that does not."""
    _, height, width, _ = editor.shape(editor.graph.inputs[0])
    centres, strides = _anchors(editor, height, width, manifest.strides)
    to_top_left = editor.slice(distances, {2: (0, 2)})
    to_bottom_right = editor.slice(distances, {2: (2, 2)})
    top_left = editor.op("Sub", centres, to_top_left)
    bottom_right = editor.op("Add", centres, to_bottom_right)
    if manifest.head == "nms":
        centre = editor.op("Mul", editor.op("Add", top_left, bottom_right), editor.number(0.5, like=distances))
        halves = [centre, editor.op("Add", to_top_left, to_bottom_right)]
    else:
        halves = [top_left, bottom_right]
    return editor.op("Mul", editor.concat(halves, 2), strides)


def _anchors(editor: Editor, height: Dim, width: Dim, strides: tuple[int, ...]) -> tuple[ir.Value, ir.Value]:
    """Cell centres [anchors, 2] and strides [anchors, 1]."""
    if isinstance(height, int) and isinstance(width, int):
        fixed_grid = anchor_grid((height, width), strides)
        return editor.const(fixed_grid[:, :2]), editor.const(fixed_grid[:, 2:])
    grid = editor.concat([_level_anchors(editor, height, width, stride) for stride in strides], 0)
    return editor.slice(grid, {1: (0, 2)}), editor.slice(grid, {1: (2, 1)})


def _level_anchors(editor: Editor, height: Dim, width: Dim, stride: int) -> ir.Value:
    """[cells, 3]: the x and y of each cell's centre, and the stride."""
    rows = (height + (stride - 1)) // stride
    columns = (width + (stride - 1)) // stride
    zero = editor.const(0, np.int64)
    one = editor.const(1, np.int64)
    cell_count = editor.op("Squeeze", editor.sizes([rows * columns]))
    index = editor.op("Unsqueeze", editor.op("Range", zero, cell_count, one), editor.sizes([1]))
    y, x = _divmod(editor, index, columns)
    zeros = editor.op("Mul", x, zero)
    cells = editor.op("Cast", editor.concat([x, y, zeros], 1), to=int(FLOAT))
    return editor.op("Add", cells, editor.const([0.5, 0.5, stride], np.float32))


def _top_k(editor: Editor, boxes: ir.Value, scores: ir.Value) -> ir.Value:
    """[batch, k, 6]: the corners, score and class of the best (anchor, class) pairs."""
    _, anchors, classes = editor.shape(scores)
    k = editor.op("Min", editor.sizes([anchors]), editor.sizes([MIN_TOP_K]))
    top_k = editor.node("TopK", [editor.op("Flatten", scores), k], outputs=2)
    best_scores, indices = (editor.op("Unsqueeze", output, editor.sizes([2])) for output in top_k.outputs)
    anchor, class_id = _divmod(editor, indices, classes)
    class_as_float = editor.op("Cast", class_id, to=int(FLOAT))
    corners = editor.op("GatherElements", boxes, editor.concat([anchor] * 4, 2), axis=1)
    return editor.concat([corners, best_scores, class_as_float], 2)


def _divmod(editor: Editor, value: ir.Value, divisor: Dim) -> tuple[ir.Value, ir.Value]:
    """The quotient and the remainder, written without Mod, which DLA lacks."""
    quotient = editor.op("Div", value, editor.sizes([divisor]))
    return quotient, editor.op("Sub", value, editor.op("Mul", quotient, editor.sizes([divisor])))


def _take_float_input(editor: Editor, maps: ir.Value, manifest: Manifest) -> None:
    """Add the steps that undo our own input handling. The passes then fold both into the first convolution."""
    images = editor.graph.inputs[0]
    images.name = "bytes"
    editor.graph.inputs[0] = maps
    bgr = editor.op("Gather", maps, editor.const(np.arange(manifest.channels)[::-1], np.int64), axis=1)
    nhwc = editor.op("Transpose", editor.op("Mul", bgr, editor.const(255, np.float32)), perm=list(TO_NHWC))
    for node in images.consumers():
        if op_of(node) == "Shape":
            order = editor.const(TO_NHWC, np.int64)
            node.outputs[0].replace_all_uses_with(editor.op("Gather", editor.op("Shape", maps), order))
        else:
            assert op_of(node) == "Cast" and only_reader(node.outputs[0])
            node.outputs[0].replace_all_uses_with(nhwc)
        editor.graph.remove(node, safe=True)
    editor.graph.sort()


def _metadata(manifest: Manifest, batch: int) -> dict[str, str]:
    settings = {
        "description": f"{manifest.source.get('checkpoint')}, exported by mqa-deploy",
        "version": manifest.source.get("ultralytics"),
        "stride": max(manifest.strides),
        "task": manifest.task,
        "batch": batch,
        "imgsz": list(manifest.imgsz),
        "names": dict(enumerate(manifest.names)),
        "args": {"batch": batch, "dynamic": not manifest.fixed_canvas},
        "channels": manifest.channels,
        "end2end": manifest.head == "nms-free",
    }
    return {key: str(value) for key, value in settings.items()}


def _check(ours: onnx.ModelProto, converted: onnx.ModelProto, manifest: Manifest) -> None:
    before = GraphRun(ours)
    after = GraphRun(converted)
    batch = manifest.max_batch if manifest.fixed_canvas else 2
    for canvas in common_canvases(manifest):
        images = probe_images(manifest.input_shape(canvas, batch))
        raw = before({INPUT: images})
        output = after({INPUT: to_network_input(images)})["output0"]
        expected = DETECT.decode({name: rows[-1] for name, rows in raw.items()}, anchor_grid(canvas, manifest.strides))
        if not same_best(candidates_from_output(output[-1], manifest, 0), expected, manifest):
            raise DeployError(f"The Ultralytics layout gives other boxes at {canvas_text(canvas)}. Please report it.")
