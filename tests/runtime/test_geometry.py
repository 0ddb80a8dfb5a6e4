"""Letterbox, decode, NMS and box scaling, against Ultralytics' own functions."""

import numpy as np
import pytest
import torch
import torchvision  # noqa: F401 (Ultralytics then uses its NMS, as predict does)
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics.data.augment import LetterBox
from ultralytics.nn.modules import Detect
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import scale_boxes, xyxy2xywh

from mqa_deploy import DeployError
from mqa_deploy.runtime.letterbox import letterboxed, plan_letterbox, to_original
from mqa_deploy.runtime.tasks.anchors import anchor_grid, rows_above
from mqa_deploy.runtime.tasks.detect import DETECT
from mqa_deploy.runtime.tasks.selection import Selection, select

sides = st.integers(1, 1500)
manifests = st.builds(
    lambda size, largest, fixed, channels: DETECT.manifest(
        ("a",), strides=(8, largest), imgsz=size, fixed_canvas=fixed, head="nms", channels=channels
    ),
    st.sampled_from([(640, 640), (320, 320), (384, 640)]),
    st.sampled_from([32, 64]),
    st.booleans(),
    st.sampled_from([3, 1]),
)
CANVAS, STRIDES, CLASSES = (128, 192), (8, 16, 32), 5


@settings(max_examples=300)
@given(sides, sides, manifests)
def test_the_letterbox_and_its_inverse_are_ultralytics_own(height, width, manifest):
    rng = np.random.default_rng(height)
    image = rng.integers(0, 256, (height, width, manifest.channels), np.uint8)
    expected = LetterBox(manifest.imgsz, auto=not manifest.fixed_canvas, stride=manifest.step)(image=image)
    assert np.array_equal(letterboxed(image, manifest)[0], expected)
    letterbox = plan_letterbox((height, width), manifest)
    assert letterbox.canvas in manifest.automatic_canvases()
    gains = (letterbox.resized[0] / height, letterbox.resized[1] / width)
    boxes = rng.uniform(-20, 660, (9, 4)).astype(np.float32)
    scaled = scale_boxes(letterbox.canvas, boxes.copy(), (height, width), (gains, (letterbox.left, letterbox.top)))
    np.testing.assert_allclose(to_original(boxes, letterbox), scaled, atol=1e-3)


rules = st.builds(
    Selection,
    conf=st.sampled_from([0, 0.001, 0.25, 0.9, 1]),
    # Boxes on a grid can overlap by exactly 0.3, where Ultralytics' own two NMS routines round differently.
    iou=st.sampled_from([0, 0.30001, 0.70001, 1]),
    max_det=st.sampled_from([1, 10, 300, 5000]),
    classes=st.sampled_from([None, (0,), (1, 4)]),
    agnostic=st.booleans(),
    multi_label=st.booleans(),
)


def decode_above(floor, distances, logits, anchors):
    rows = rows_above(floor, logits)
    return DETECT.decode({"boxes": distances[rows], "logits": logits[rows]}, anchors[rows])._replace(
        anchors=len(anchors)
    )


@settings(max_examples=200)
@given(rules, st.sampled_from(["nms", "nms-free"]), st.integers(0, 99))
def test_selection_is_ultralytics_own(rules, head, seed):
    rng, anchors = np.random.default_rng(seed), anchor_grid(CANVAS, STRIDES)
    # Multiples of 1/8 keep every corner exact in float32. Some boxes are empty or inside out.
    distances = (rng.integers(-3, 40, (len(anchors), 4)) / 8).astype(np.float32)
    logits = rng.permutation(np.linspace(-9, 4, len(anchors) * CLASSES, dtype=np.float32)).reshape(-1, CLASSES)
    xyxy, scores = map(torch.from_numpy, DETECT.decode({"boxes": distances, "logits": logits}, anchors)[:2])
    if head == "nms":
        prediction = torch.cat([xyxy2xywh(xyxy), scores], 1).T[None]
    else:
        tail = Detect(CLASSES, 1, True, (8,))
        tail.max_det, tail.agnostic_nms = max(rules.max_det, 300), rules.agnostic
        prediction = tail.postprocess(torch.cat([xyxy, scores], 1)[None])
    options = {"max_det": rules.max_det, "end2end": head != "nms"}
    (expected,) = non_max_suppression(
        prediction, rules.conf, rules.iou, rules.classes, rules.agnostic, rules.multi_label, **options
    )
    candidates = decode_above(rules.logit_floor, distances, logits, anchors)
    kept = select(candidates, head, rules)
    found = np.column_stack([candidates.xyxy[kept.rows], kept.confidence, kept.class_id])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("output", [0, 1])
def test_an_overflow_at_run_time_raises_rather_than_finding_nothing(output):
    anchors = anchor_grid(CANVAS, STRIDES)
    outputs = [np.ones((len(anchors), 4), np.float32), np.ones((len(anchors), CLASSES), np.float32)]
    outputs[output][:] = np.nan
    with pytest.raises(DeployError, match="not finite"):
        decode_above(0, *outputs, anchors)
