"""A task with a third output. Its network reports each box's width, so a test can tell whose row it was given."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mqa_deploy.core.manifest import Output
from mqa_deploy.core.onnx_files import read_manifest, write_manifest
from mqa_deploy.runtime.tasks.detect import DetectTask

MARK = (1, 2, 3)


class WidthTask(DetectTask):
    name = "width"

    def outputs(self, classes):
        return (*super().outputs(classes), Output("widths", 1))

    def decode(self, rows, anchors):
        return super().decode(rows, anchors)._replace(data={"width": rows["widths"][:, 0] * anchors[:, 2]})

    def symptoms(self, expected, found, noise, conf):
        before, after = (np.concatenate([one.data["width"] for one in side]).mean() for side in (expected, found))
        own = ["the widths differ"] if abs(after / before - 1) > 0.2 else []
        return super().symptoms(expected, found, noise, conf) + own

    def score(self, found, truths):
        return replace(super().score(found, truths), by_size={"toy": 1.0})

    def draw(self, image, found, colour=None):
        return super().draw(image, found, MARK)


def add_widths(source, path, gain=1):
    model, task = onnx.load(source), WidthTask()
    model.graph.initializer.append(numpy_helper.from_array(gain * np.float32([[1], [0], [1], [0]]), "left_and_right"))
    model.graph.node.append(helper.make_node("MatMul", ["boxes", "left_and_right"], ["widths"]))
    model.graph.output.append(helper.make_tensor_value_info("widths", onnx.TensorProto.FLOAT, [1, "anchors", 1]))
    manifest = read_manifest(model)
    write_manifest(model, replace(manifest, task=task.name, outputs=task.outputs(len(manifest.names))))
    onnx.save(model, path)
    return path


def assert_widths_follow_their_boxes(found, pixels=0.01):
    """For an image that is not resized, and whose objects lie inside it."""
    assert len(found) > 1
    np.testing.assert_allclose(found.data["width"], found.xyxy[:, 2] - found.xyxy[:, 0], atol=pixels)
