"""Scoring models on the COCO val images, beside the FP32 model that they were made from."""

from pathlib import Path
from typing import NamedTuple

from mqa_deploy import Detections, Detector
from mqa_deploy.checking.on_dataset import VAL_OPTIONS, detect_all, truths_for
from mqa_deploy.datasets import load_dataset
from mqa_deploy.runtime.tasks.agreement import Tolerance, agree
from mqa_deploy.runtime.tasks.coco_scores import score


class Result(NamedTuple):
    map: float
    change: float
    """In mAP points, from FP32."""
    drift: float
    """The mean change of the scores of confident detections."""
    recall: float
    """The share of FP32's detections that are found again, with an IoU of 0.8 or more."""


class Scorer:
    def __init__(self, fp32_model: Path, data: Path) -> None:
        self._val = load_dataset(data / "data/coco/coco.yaml")
        self._expected = self._detect(fp32_model)
        self._truths = truths_for(self._val, self._expected)
        self.fp32_map = 100 * score(self._expected, self._truths).map

    def score(self, model: Path) -> Result:
        found = self._detect(model)
        mean_ap = 100 * score(found, self._truths).map
        drift, _ = agree(self._expected, found, Tolerance(iou=0.5)).drift()
        recall = agree(self._expected, found, Tolerance(iou=0.8)).recall
        return Result(mean_ap, mean_ap - self.fp32_map, drift, recall)

    def _detect(self, model: Path) -> list[Detections]:
        with Detector(model) as detector:
            return detect_all(detector, self._val, **VAL_OPTIONS)
