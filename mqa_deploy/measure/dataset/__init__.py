"""Data sets as people keep them: an Ultralytics YAML, a folder or list of pictures, YOLO labels or COCO JSON.

Nothing here writes into a data set.
"""

from mqa_deploy.measure.dataset.contents import Dataset, size_distribution
from mqa_deploy.measure.dataset.damage import readable_part, report_damaged
from mqa_deploy.measure.dataset.loading import load_dataset, load_val_split
from mqa_deploy.measure.dataset.truth import Truth
from mqa_deploy.measure.dataset.yolo_labels import read_yolo_labels

__all__ = [
    "Dataset",
    "Truth",
    "load_dataset",
    "load_val_split",
    "read_yolo_labels",
    "readable_part",
    "report_damaged",
    "size_distribution",
]
