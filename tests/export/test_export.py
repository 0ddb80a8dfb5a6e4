"""Faults 4, 6, 7 and 10: the export gives PyTorch's answer at every shape, or says why it cannot."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from ultralytics import YOLO

from mqa_deploy import DeployError, Detector
from mqa_deploy.checking.tensors import FP32_TOLERANCE
from mqa_deploy.core.onnx_files import opset_of
from mqa_deploy.demo import CHECKPOINT
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.export import export
from mqa_deploy.graph_opt.report import attention_blocks
from mqa_deploy.models import register
from tests.support import spellings
from tests.support.checkpoints import untrained, user_block, with_user_block
from tests.support.compare import assert_like_ultralytics, assert_same_rows_in_any_order
from tests.support.graphs import ops

SIZES = [(720, 1280), (1280, 720), (300, 300), (333, 517), (60, 900), (701, 97), (20, 30)]
SCENES = [draw_scene(np.random.default_rng(index), *size).image for index, size in enumerate(SIZES)]
# No box overlaps another by more than 1, so NMS removes nothing and the order of equal scores does not matter.
EVERY_ANCHOR = {"conf": 0, "iou": 1.0, "max_det": 30_000}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("head", ["nms", slow("nms-free")])
def test_same_boxes_as_ultralytics_on_any_aspect_ratio(checkpoint, tmp_path, head):
    model, reference = export(checkpoint, tmp_path / "m.onnx", head=head, batch=3).path, YOLO(checkpoint)
    with Detector(model, conf=0.05) as detect:
        for scene, found in zip(SCENES, detect(SCENES), strict=True):  # batched, yet each on its own canvas
            assert_like_ultralytics(found, reference(scene, conf=0.05, nms=head == "nms" and None, verbose=False)[0])


def test_the_graph_is_what_engines_need(onnx_file):
    model = onnx.load(onnx_file)
    (images,) = model.graph.input
    assert images.type.tensor_type.elem_type == onnx.TensorProto.UINT8 and opset_of(model) == 17
    assert [node.op_type for node in model.graph.node if "Shape" not in node.op_type][:3] == [
        "Cast",
        "Transpose",
        "Conv",
    ]
    assert not {"Mod", "TopK", "BatchNormalization"} & set(ops(model))
    assert [block.state for block in attention_blocks(model)] == ["folded"] * 3


def test_no_local_path_is_stored(onnx_file):
    data = onnx_file.read_bytes()
    assert not any(text.encode() in data for text in (str(onnx_file.parent), "site-packages", ".py"))


@pytest.mark.parametrize(("imgsz", "canvas"), [((32, 32), (32, 32)), slow((224, 448), (224, 448)), (100, (96, 128))])
def test_sizes_and_maps_of_one_window_or_less(checkpoint, tmp_path, imgsz, canvas):
    exported = export(checkpoint, tmp_path / "m.onnx", imgsz=imgsz)
    assert bool(exported.notes) == (imgsz == 100)
    with Detector(exported.path, conf=0.001, max_det=5000) as detect:
        expected = YOLO(checkpoint)(SCENES[0], conf=0.001, max_det=5000, imgsz=canvas, rect=False, verbose=False)[0]
        assert_like_ultralytics(detect(SCENES[0]), expected)


@pytest.mark.parametrize(
    ("yaml", "options"),
    [
        slow("yolo26n-p2.yaml", {"nc": 1}),
        slow("yolo26n-p6.yaml", {"nc": 4}),
        slow("yolo26m.yaml", {"ch": 1}),
        (str(CHECKPOINT.with_suffix(".yaml")), {"ch": 1}),
    ],
    ids=["p2", "p6", "grey m", "grey demo"],
)
def test_other_scales_levels_class_counts_and_grey(tmp_path, yaml, options):
    register()
    path = untrained(yaml, tmp_path / "m.pt", **options)
    cv2.imwrite(str(image := tmp_path / "scene.png"), SCENES[3])
    model, reference = export(path).path, YOLO(path)
    with Detector(model, conf=0, max_det=5) as detect:
        best_scores = reference(image, conf=0, max_det=5, verbose=False)[0].boxes.conf
        np.testing.assert_allclose(detect(image).confidence, best_scores, atol=1e-4)
    with Detector(model, **EVERY_ANCHOR) as detect:
        assert_same_rows_in_any_order(detect(image), reference(image, verbose=False, **EVERY_ANCHOR)[0])


@pytest.mark.parametrize("defect", ["one box moved", "boxes scaled", "boxes swapped", "one box repeated"])
def test_the_comparison_of_every_anchor_sees_wrong_boxes(checkpoint, onnx_file, defect):
    expected = YOLO(checkpoint)(SCENES[3], verbose=False, **EVERY_ANCHOR)[0]
    with Detector(onnx_file, **EVERY_ANCHOR) as detect:
        found = detect(SCENES[3])
    assert_same_rows_in_any_order(found, expected)
    if defect == "one box moved":
        found.xyxy[-1] += 0.5
    elif defect == "boxes scaled":
        found.xyxy[:] *= 1.01
    elif defect == "boxes swapped":
        found.xyxy[[0, -1]] = found.xyxy[[-1, 0]]
    else:
        found.xyxy[-1], found.class_id[-1] = found.xyxy[-2], found.class_id[-2]
    with pytest.raises(AssertionError, match="nothing matches"):
        assert_same_rows_in_any_order(found, expected)


@pytest.mark.parametrize(
    "block",
    [
        "MultiQuery(64, (7, 7), scrambled=True)",
        slow("MultiQuery(64, (4, 4), 'unfold', 'sdpa')"),
        slow("Swin(64, shift=2, mask=-1e9)"),
    ],
)
def test_users_window_blocks_export_folded(tmp_path, block):
    source = Path(spellings.__file__).read_text() + f"\ndef Block():\n    return {block}\n"
    path, code, _ = with_user_block(tmp_path, source, "fork.attention")
    exported = export(path, code=[code], batch=2)
    assert {row.state for row in attention_blocks(exported.model)} == {"folded"}


def test_padding_behind_an_if_is_traced_even_where_imgsz_needs_none(tmp_path):
    body = """h, w = x.shape[2:]
  y = F.pad(x, (0, -w % 4, 0, -h % 4)) if h % 4 or w % 4 else x
  return x + F.interpolate(F.avg_pool2d(y, 4), scale_factor=4)[:, :, :h, :w]"""
    path, code, _ = with_user_block(tmp_path, user_block(body))
    checked = {shape[1:3] for shape in export(path, code=[code]).checked_shapes}
    unpadded = {(height, width) for height in (128, 256) for width in (128, 256)}
    assert unpadded <= checked


def test_a_branch_on_one_size_is_found_and_the_flag_named(tmp_path):
    path, code, _ = with_user_block(tmp_path, user_block("return x * 0.5 if x.shape[3] == 3 else x"))
    with pytest.raises(DeployError, match=r"at 256x96.*first at model\.8 \(Block\).*varying shapes.*--imgsz HxW"):
        export(path, code=[code])
    assert not path.with_suffix(".onnx").exists()
    assert export(path, code=[code], imgsz=(256, 96)).manifest.fixed_canvas


@pytest.mark.slow
def test_a_frozen_batch_size_is_found(tmp_path):
    path, code, _ = with_user_block(
        tmp_path, user_block("return x.reshape(int(x.shape[0]), -1).softmax(1).view_as(x) * 99")
    )
    with pytest.raises(DeployError, match=r"first at model\.8.*--batch 1"):
        export(path, code=[code], batch=4)
    assert export(path, code=[code]).manifest.max_batch == 1


@pytest.mark.slow
def test_a_graph_that_cannot_run_at_another_size_names_the_layer(tmp_path):
    body = "return x.flatten(2).tanh().view(-1, 64, int(x.shape[2]), int(x.shape[3]))"
    path, code, _ = with_user_block(tmp_path, user_block(body))
    with pytest.raises(DeployError, match=r"cannot run, first at model\.8.*--imgsz HxW"):
        export(path, code=[code])


def test_a_head_with_its_own_decode_is_refused(tmp_path):
    source = user_block("return x") + (
        "\nfrom ultralytics.nn.modules import Detect\n"
        "class Wider(Detect):\n def decode_bboxes(self, *a, **k):\n  return super().decode_bboxes(*a, **k) * 1.1\n"
    )
    path, code, _ = with_user_block(tmp_path, source, edit=lambda m, own: setattr(m.model[-1], "__class__", own.Wider))
    with pytest.raises(DeployError, match="decodes its boxes"):
        export(path, code=[code])


@pytest.mark.parametrize(
    ("head", "imgsz"),
    [
        ("nms", None),
        slow("nms", 640),
        slow("nms", (192, 256)),
        slow("nms-free", None),
        slow("nms-free", 640),
        ("nms-free", (192, 256)),
    ],
)
def test_the_ultralytics_layout_is_a_drop_in(checkpoint, tmp_path, head, imgsz):
    path = export(checkpoint, tmp_path / "m.onnx", head=head, imgsz=imgsz, layout="ultralytics").path
    assert {block.state for block in attention_blocks(onnx.load(path))} == {"folded"}
    settings = {"nms": head == "nms" and None, "verbose": False, "imgsz": imgsz or 256, "rect": imgsz == 640}
    reference, drop_in = YOLO(checkpoint), YOLO(path)
    with Detector(path) as detect:
        for scene in SCENES[:4]:
            assert_like_ultralytics(detect(scene), reference(scene, **settings)[0])
            assert_like_ultralytics(detect(scene), drop_in(scene, verbose=False)[0])
        assert_like_ultralytics(detect(scene), drop_in([scene] * 5, verbose=False)[-1])


@pytest.mark.slow
def test_a_batched_drop_in_takes_any_number_of_images(checkpoint, tmp_path):
    model = YOLO(export(checkpoint, tmp_path / "m.onnx", batch=2, layout="ultralytics").path)
    with Detector(export(checkpoint, tmp_path / "single.onnx", imgsz=(256, 256)).path) as detect:
        for scene, result in zip(SCENES[:3], model(SCENES[:3], verbose=False), strict=True):
            assert_like_ultralytics(detect(scene), result)


def test_our_blocks_and_stock_layers_need_only_the_usual_shapes(checkpoint, tmp_path):
    exported = export(checkpoint, tmp_path / "m.onnx")
    assert len(exported.checked_shapes) == 7 and 0 < exported.error <= FP32_TOLERANCE == 1e-4


def test_the_checkpoint_is_never_overwritten(checkpoint):
    with pytest.raises(DeployError, match="would overwrite"):
        export(checkpoint, checkpoint)
