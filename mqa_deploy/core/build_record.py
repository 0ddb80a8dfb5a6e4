"""The part of a manifest that says how a file was built, and what the build measured."""

from dataclasses import dataclass, field
from typing import Any

HELD_OUT = "held-out images"


@dataclass(frozen=True)
class AttentionBlock:
    """One attention in the graph, in the words that `inspect` prints. What could not be worked out is "?"."""

    layer: str
    kind: str = "?"
    keys: int | str = "?"
    width: int | str = "?"
    bias: str = "?"
    state: str = "?"


@dataclass(frozen=True)
class GateFigures:
    """How an INT8 model compares with FP32 on one set of images. mAP figures are in points, out of 100."""

    images: int
    estimated_drop: float
    """From agreement with FP32, with no labels."""
    labelled_drop: float | None
    labelled_error: float
    """The standard error of `labelled_drop`."""
    drift: float
    """The mean absolute change of the scores above the working threshold."""
    recall: float
    """The share of FP32's detections at the working threshold that are still found."""


@dataclass(frozen=True)
class Int8Record:
    share: float
    """Of the convolutions' arithmetic, in INT8."""
    calibration_images: int
    float_convs: tuple[str, ...]
    judged_on: dict[str, GateFigures]
    """By the name of each set of images. HELD_OUT is always there."""
    narrow_images: bool = False
    """Whether the calibration images were so alike that made-up ones were added."""
    max_drop: float | None = None
    """The mAP points that the gate allowed. Version 1 files do not say."""


@dataclass(frozen=True)
class BuildRecord:
    """Empty for a plain export."""

    onnx: str | None = None
    """The name of the file that it was built from."""
    mqa_deploy: str | None = None
    attention: tuple[AttentionBlock, ...] = ()
    fp32_nodes: tuple[str, ...] = ()
    """The nodes of an FP16 graph that stay in fp32."""
    int8: Int8Record | None = None
    target: str | None = None
    library: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    """The target's own record, as it is stored. Only that target reads it, into a type of its own."""
