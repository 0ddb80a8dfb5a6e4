"""Giving our graph the input, output and metadata of an Ultralytics export, so that existing pipelines take it."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Manifest, canvas_text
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
    editor = Editor(ir.from_proto(model))
    editor.model.metadata_props.clear()  # Ultralytics does not keep to our manifest's shapes, so nothing may rely on it
    graph, images = editor.graph, editor.graph.inputs[0]
    distances, logits = graph.outputs
    anchors, strides = _anchors(editor, editor.shape(images)[1], editor.shape(images)[2], manifest.strides)
    near, far = (editor.slice(distances, {2: (start, 2)}) for start in (0, 2))
    first, second = editor.op("Sub", anchors, near), editor.op("Add", anchors, far)
    if manifest.head == "nms":
        first, second = (
            editor.op("Mul", editor.op("Add", first, second), editor.number(0.5, near)),
            editor.op("Add", near, far),
        )
    boxes, scores = editor.op("Mul", editor.concat([first, second], 2), strides), editor.op("Sigmoid", logits)
    assert images.shape is not None and logits.shape is not None
    batch, height, width, channels = images.shape
    batch = usual_batch if manifest.fixed_canvas else batch  # Ultralytics takes a varying batch for a varying canvas
    if manifest.head == "nms":
        output = editor.transpose(editor.concat([boxes, scores], 2), (0, 2, 1))
        output.shape = ir.Shape([batch, 4 + len(manifest.names), logits.shape[1]])
    else:
        output = _top_k(editor, boxes, scores)
        count = logits.shape[1]
        output.shape = ir.Shape([batch, min(count, MIN_TOP_K) if isinstance(count, int) else "detections", 6])
    output.name, output.dtype, graph.outputs[:] = "output0", FLOAT, [output]
    _take_float_input(editor, ir.val(INPUT, FLOAT, ir.Shape([batch, channels, height, width])), manifest)
    editor.model.metadata_props.update(_metadata(manifest, usual_batch))
    folded, _ = rewrite(ir.to_proto(editor.finish()), (fold_views.PASS, *NORMALISE))
    _check(model, folded, manifest)
    return folded


def _anchors(editor: Editor, height: Any, width: Any, strides: tuple[int, ...]) -> tuple[ir.Value, ir.Value]:
    """Cell centres [anchors, 2] and strides [anchors, 1]."""
    if isinstance(height, int) and isinstance(width, int):
        grid = anchor_grid((height, width), strides)
        return editor.const(grid[:, :2]), editor.const(grid[:, 2:])
    levels = []
    for stride in strides:
        rows, columns = ((side + (stride - 1)) // stride for side in (height, width))
        zero, one, count = editor.const(0, np.int64), editor.const(1, np.int64), editor.sizes([rows * columns])
        index = editor.op("Unsqueeze", editor.op("Range", zero, editor.op("Squeeze", count), one), editor.sizes([1]))
        y = editor.op("Div", index, editor.sizes([columns]))
        x = editor.op("Sub", index, editor.op("Mul", y, editor.sizes([columns])))
        cells = editor.op("Cast", editor.concat([x, y, editor.op("Mul", x, zero)], 1), to=int(FLOAT))
        levels.append(editor.op("Add", cells, editor.const([0.5, 0.5, stride], np.float32)))
    grid_value = editor.concat(levels, 0)
    return editor.slice(grid_value, {1: (0, 2)}), editor.slice(grid_value, {1: (2, 1)})


def _top_k(editor: Editor, boxes: ir.Value, scores: ir.Value) -> ir.Value:
    """[batch, k, 6]: corners, score and class of the best (anchor, class) pairs. No Mod, which DLA lacks."""
    _, anchors, classes = editor.shape(scores)
    k, last = editor.op("Min", editor.sizes([anchors]), editor.sizes([MIN_TOP_K])), editor.sizes([2])
    best, flat = editor.node("TopK", [editor.op("Flatten", scores), k], 2).outputs
    best, flat = editor.op("Unsqueeze", best, last), editor.op("Unsqueeze", flat, last)
    anchor = editor.op("Div", flat, editor.sizes([classes]))
    class_id = editor.op(
        "Cast", editor.op("Sub", flat, editor.op("Mul", anchor, editor.sizes([classes]))), to=int(FLOAT)
    )
    corners = editor.op("GatherElements", boxes, editor.concat([anchor] * 4, 2), axis=1)
    return editor.concat([corners, best, class_id], 2)


def _take_float_input(editor: Editor, maps: ir.Value, manifest: Manifest) -> None:
    """Written as the steps that undo ours; the passes then fold both into the first convolution."""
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
    before, after = GraphRun(ours), GraphRun(converted)
    for canvas in common_canvases(manifest):
        images = probe_images(manifest.input_shape(canvas, manifest.max_batch if manifest.fixed_canvas else 2))
        raw, output = before({INPUT: images}), after({INPUT: to_network_input(images)})["output0"]
        expected = DETECT.decode({name: rows[-1] for name, rows in raw.items()}, anchor_grid(canvas, manifest.strides))
        if not same_best(candidates_from_output(output[-1], manifest, 0), expected, manifest):
            raise DeployError(f"The Ultralytics layout gives other boxes at {canvas_text(canvas)}. Please report it.")
