"""Our data sets, in the form that Ultralytics' trainer reads."""

import math
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from ultralytics.data.dataset import YOLODataset
from ultralytics.utils.ops import xyxy2xywh
from ultralytics.utils.patches import imread as ultralytics_imread

from mqa_deploy.core.files import sha256
from mqa_deploy.datasets import readable_part
from mqa_deploy.export.ultralytics_internals import set_image_reader
from mqa_deploy.runtime.media.images import image_size, load_image

# The rest of the free space is left for the checkpoints.
MAX_SHARE_OF_DISK = 0.9


class ImagePath(str):
    """A file of our data sets. Ultralytics reads it with our reader, so that training sees what an app will."""

    bits: int | None

    @classmethod
    def of(cls, path: Path, bits: int | None) -> "ImagePath":
        result = cls(path)
        result.bits = bits
        return result


def _imread(path: str, flags: int = cv2.IMREAD_COLOR) -> np.ndarray | None:
    """Ultralytics' own keeps the high byte of 16 bits, which leaves a 12-bit image nearly black."""
    if not isinstance(path, ImagePath):
        return ultralytics_imread(path, flags)
    return load_image(path, 1 if flags == cv2.IMREAD_GRAYSCALE else 3, bits=path.bits)


# Set at import, since the data loader's processes need it too. It passes every other path on.
set_image_reader(_imread)


class LabelledImages(YOLODataset):
    """Ultralytics' own would write label caches and repaired images into the data set."""

    def get_img_files(self, img_path: Any) -> list[str]:
        """Where Ultralytics expects a path, our trainer passes a whole data set."""
        images = img_path.images
        is_count = isinstance(self.fraction, int)
        count = self.fraction if is_count else max(round(len(images) * self.fraction), 1)
        readable = readable_part(img_path.subset(images[: int(count)]))
        return [ImagePath.of(image, readable.bits) for image in readable.images]

    def get_labels(self) -> list[dict[str, Any]]:
        return [self._label_of(file) for file in self.im_files]

    @property
    def npy_files(self) -> list[Path]:
        """Where decoded images are cached: in the run's folder."""
        return self._npy_files

    @npy_files.setter
    def npy_files(self, beside_the_images: list[Path]) -> None:
        """Ultralytics reads, rewrites or deletes these files even when no cache was asked for."""
        folder = self.data["cache_folder"]
        self._npy_files = [folder / f"{sha256(os.fsencode(file))}.npy" for file in self.im_files]

    def check_cache_disk(self, *args: Any, **kwargs: Any) -> bool:
        """Ultralytics' own check looks at the data set's disk, which may be read-only, and not at the run's."""
        folder = self.data["cache_folder"]
        folder.mkdir(exist_ok=True)
        needed = sum(self.channels * math.prod(image_size(Path(file))) for file in self.im_files)
        if needed > shutil.disk_usage(folder).free * MAX_SHARE_OF_DISK:
            warnings.warn(f"{folder} has no room for {needed // 2**20} MiB of images, so none is cached.", stacklevel=2)
            return False
        return True

    def _label_of(self, file: str) -> dict[str, Any]:
        dataset: Any = self.img_path
        height, width = image_size(Path(file))
        truth = dataset.truth(Path(file), (height, width), self.data["nc"])
        return {
            "im_file": file,
            "shape": (height, width),
            "cls": truth.class_id[:, None].astype("float32"),
            "bboxes": xyxy2xywh(truth.xyxy / (width, height, width, height)).astype("float32"),
            "segments": [],
            "keypoints": None,
            "normalized": True,
            "bbox_format": "xywh",
        }
