"""What a task provides. Backends, builds and checks know a model's outputs only through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.core.manifest import Manifest, Output
from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.letterbox import Letterbox
from mqa_deploy.runtime.tasks.agreement import Agreement
from mqa_deploy.runtime.tasks.coco_scores import Accuracy
from mqa_deploy.runtime.tasks.drawing import Colour
from mqa_deploy.runtime.tasks.selection import Candidates, Kept
from mqa_deploy.runtime.tasks.symptoms import Noise
from mqa_deploy.runtime.tasks.truth import Truth

# The logit of a score of 0.1: anchors below it do not affect what users see.
RELEVANT_LOGIT = -2.2

Tensors = dict[str, np.ndarray]


class Columns(NamedTuple):
    """How a build's check reads the columns of one output."""

    labels: Sequence[str]
    """What to call each one in a message."""
    is_relative: bool
    """Whether an error counts as a fraction of the values, as for a distance, or as it is, as for a logit."""


class Task(ABC):
    name: str
    score_output: str
    """The output that holds the class logits. Only anchors that score high enough in it are decoded."""

    def manifest(self, names: tuple[str, ...], **fields: Any) -> Manifest:
        """For a model of this task that has these classes."""
        return Manifest(names=names, task=self.name, outputs=self.outputs(len(names)), **fields)

    @abstractmethod
    def outputs(self, classes: int) -> tuple[Output, ...]: ...

    @abstractmethod
    def decode(self, rows: Tensors, anchors: np.ndarray) -> Candidates:
        """`rows` holds some rows of each output, for one image, and `anchors` the same rows of the anchor grid."""

    @abstractmethod
    def result(
        self, candidates: Candidates, kept: Kept, letterbox: Letterbox, names: tuple[str, ...], path: str | None
    ) -> Detections:
        """The kept candidates, in the original image's pixels."""

    @abstractmethod
    def compare(
        self, expected: Sequence[Detections], found: Sequence[Detections], precision: str, conf: float = 0.25
    ) -> tuple[Agreement, list[str]]:
        """How well two models agree on the same images, and every reason to say that they differ."""

    @abstractmethod
    def symptoms(
        self, expected: Sequence[Detections], found: Sequence[Detections], noise: Noise, conf: float
    ) -> list[str]:
        """The part of `compare` that finds faults of one class, size or direction. The INT8 gate uses it too."""

    @abstractmethod
    def score(self, found: Sequence[Detections], truths: Sequence[Truth]) -> Accuracy:
        """Accuracy against labels."""

    @abstractmethod
    def draw(self, image: np.ndarray, found: Detections, colour: Colour | None = None) -> np.ndarray: ...

    @abstractmethod
    def columns(self, names: Sequence[str]) -> dict[str, Columns]:
        """By output. A build fails if any of these columns leans one way."""

    @abstractmethod
    def disturbance(self, found: Tensors, expected: Tensors) -> float:
        """How much a change of the raw outputs, for a batch of one, would matter. INT8 ranks layers by it."""
