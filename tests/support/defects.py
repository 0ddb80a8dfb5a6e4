"""Ways to spoil a network's raw outputs. Each takes (boxes, logits, each anchor's stride) and changes them in place."""

import numpy as np

from mqa_deploy.core.manifest import Manifest
from mqa_deploy.runtime.backends.base import Runner
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.targets.cpu.compiled_backend import CompiledRunner

GONE = -30


def lost_class(boxes, logits, strides):
    logits[..., 2] = GONE


def swapped_classes(boxes, logits, strides):
    logits[..., [1, 2]] = logits[..., [2, 1]]


def lost_level(boxes, logits, strides, stride=8):
    """The demo's model finds everything at stride 8. The shared checkpoint's tests try each level."""
    logits[:, strides == stride] = GONE


def halved_scores(boxes, logits, strides):
    logits[:] = -np.log1p(2 * np.exp(-logits))


def one_class_less_sure(boxes, logits, strides):
    logits[..., 2] -= 2


def one_class_everywhere(boxes, logits, strides):
    logits[..., 2] = np.maximum(logits[..., 2], logits[..., 0] + 1)


def larger_boxes(boxes, logits, strides):
    boxes *= 1.09


def smaller_boxes(boxes, logits, strides):
    boxes *= 0.91


def wider_boxes(boxes, logits, strides):
    boxes[..., ::2] *= 1.09


def boxes_moved_right(boxes, logits, strides):
    shift = 0.06 * boxes[..., ::2].sum(axis=-1)
    boxes[..., 0] -= shift
    boxes[..., 2] += shift


def boxes_half_a_cell_down(boxes, logits, strides):
    boxes += np.float32([0, -0.5, 0, 0.5])


def larger_boxes_at_one_level(boxes, logits, strides, stride=8):
    boxes[:, strides == stride] *= 1.15


DEFECTS = [
    *(lost_class, swapped_classes, lost_level, halved_scores, one_class_less_sure, one_class_everywhere),
    *(larger_boxes, smaller_boxes, wider_boxes, boxes_moved_right, boxes_half_a_cell_down, larger_boxes_at_one_level),
]


def spoil(outputs, images, manifest: Manifest, defect):
    boxes, logits = outputs["boxes"].copy(), outputs["logits"].copy()
    defect(boxes, logits, anchor_grid(images.shape[1:3], manifest.strides)[:, 2])
    return {"boxes": boxes, "logits": logits}


def plant(monkeypatch, precision, defect):
    """From now on, every model of this precision has the defect."""

    def run(runner):
        outputs = runner.infer()
        is_victim = runner.manifest.precision == precision
        runner._outputs = spoil(outputs, runner.images, runner.manifest, defect) if is_victim else outputs

    monkeypatch.setattr(Runner, "run", run)
    # Generated kernels choose their candidates as they run, which would be before the defect.
    monkeypatch.setattr(CompiledRunner, "run", run)
    monkeypatch.setattr(CompiledRunner, "_rows_above_floor", Runner._rows_above_floor)
