"""The conventions of an ONNX file that Ultralytics exported: float NCHW RGB in, decoded boxes out."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.runtime.tasks.detect import DETECT
from mqa_deploy.runtime.tasks.selection import Candidates, Selection, select


def manifest_from_metadata(metadata: Mapping[str, str], input_shape: Sequence[Any], origin: object) -> Manifest:
    """`strides` holds only the largest one, which is all that Ultralytics records."""
    if not {"names", "stride", "imgsz"} <= set(metadata):
        raise DeployError(
            f"{origin} has neither our manifest nor Ultralytics' metadata, so its classes and layout are unknown. "
            "Make one that has: mqa-deploy export CHECKPOINT.pt"
        )
    if metadata.get("task", "detect") != "detect":
        raise DeployError(f"{origin} is a {metadata['task']} model; mqa-deploy handles detection only.")
    try:
        # The values are Python's str() of each setting, not JSON.
        names, imgsz, arguments = (ast.literal_eval(metadata.get(key, "{}")) for key in ("names", "imgsz", "args"))
        batch, channels, *sides = input_shape
        is_fixed = all(isinstance(side, int) for side in sides)
        if arguments.get("nms") is True or (isinstance(batch, int) and batch > 1):
            raise DeployError(f"{origin} has NMS or a fixed batch built in. Export it again without nms= and batch=.")
        return DETECT.manifest(
            names=tuple(str(names[index]) for index in range(len(names))),
            strides=(int(metadata["stride"]),),
            imgsz=tuple(sides if is_fixed else imgsz),
            fixed_canvas=is_fixed,
            head="nms-free" if metadata.get("end2end") == "True" else "nms",
            channels=channels,
            max_batch=int(metadata.get("batch", 1)),
            precision={"8": "int8", "16": "fp16"}.get(str(arguments.get("quantize")), "fp32"),
            source={"ultralytics": metadata.get("version")},
        )
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DeployError(f"Ultralytics' metadata in {origin} is damaged ({brief(error)}). Export it again.") from error


def to_network_input(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images[..., ::-1].transpose(0, 3, 1, 2), np.float32) / np.float32(255)


def candidates_from_output(output: np.ndarray, manifest: Manifest, min_score: float) -> Candidates:
    """One image's [4 + classes, anchors] as centre and size, or the NMS-free head's [detections, 6]."""
    output = output.astype(np.float32, copy=False)
    if manifest.head == "nms-free":
        rows = output[output[:, 4] > min_score]
        scores = np.zeros((len(rows), len(manifest.names)), np.float32)
        scores[np.arange(len(rows)), rows[:, 5].astype(np.intp)] = rows[:, 4]
        return Candidates(rows[:, :4], scores)
    rows = output[:, output[4:].max(axis=0) > min_score].T
    centres, half = rows[:, :2], rows[:, 2:4] / 2
    return Candidates(np.concatenate([centres - half, centres + half], axis=1), rows[:, 4:])


def same_best(found: Candidates, expected: Candidates, manifest: Manifest) -> bool:
    """Whether the best detections of `found` are among those of `expected`. Equal scores may come in any order."""
    rows, class_id, confidence = select(found, manifest.head, Selection(conf=0, iou=1, max_det=10))
    if not len(confidence) or not np.isclose(confidence[0], expected.scores.max(), rtol=1e-3, atol=1e-6):
        return False
    same_score = np.isclose(expected.scores[:, class_id], confidence, rtol=1e-3, atol=1e-6)
    same_box = (np.abs(expected.xyxy[:, None] - found.xyxy[rows]) < 0.05).all(axis=2)
    return bool((same_score & same_box).any(axis=0).all())
