"""Data sets as people keep them: an Ultralytics YAML, a folder or list of images, YOLO labels or COCO JSON.

Nothing here writes into a data set.
"""

from mqa_deploy.datasets.contents import Dataset, size_distribution
from mqa_deploy.datasets.damage import readable_part, report_damaged
from mqa_deploy.datasets.loading import load_dataset, load_val_split
from mqa_deploy.datasets.yolo_labels import read_yolo_labels

__all__ = [
    "Dataset",
    "load_dataset",
    "load_val_split",
    "read_yolo_labels",
    "readable_part",
    "report_damaged",
    "size_distribution",
]
