"""The Ray actor that turns a block of paths into a table of detections, and the layout of that table."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.extras import require
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.media.images import page_count, pages_or_errors

Row = dict[str, Any]


class Worker:
    """One Detector for each Ray actor. The model travels through Ray, so only the images need shared storage.

    `model_files` is a list of one Ray reference, to the contents of the model's files by name, the model itself first.
    """

    def __init__(self, model_files: list[Any], detector_options: dict[str, Any]) -> None:
        ray = require("ray")
        self._detect = _open_detector(ray.get(model_files[0]), detector_options)
        self._bits = detector_options.get("bits")
        # A replacement that fails before it has finished anything shows that one more would fail too.
        self._is_worth_replacing = not ray.get_runtime_context().was_current_actor_reconstructed

    def __call__(self, block: Any) -> Any:
        rows: list[Row] = []
        for path in block["path"].to_pylist():
            try:
                rows += self._rows(path)
            except DeviceError:
                # After some CUDA errors nothing more runs in this process. Ray gives its images to a new one.
                if self._is_worth_replacing:
                    os._exit(1)
                raise
            except DeployError as error:
                rows.append({"path": path, "error": str(error)})
        self._is_worth_replacing = True
        return require("pyarrow").Table.from_pylist(rows, _schema())

    def _rows(self, path: str) -> Iterator[Row]:
        if page_count(path) == 1:
            yield _row(path, None, self._detect(path))
            return
        for page, image in enumerate(pages_or_errors(path, self._detect.manifest.channels, self._bits)):
            if isinstance(image, DeployError):
                yield {"path": path, "page": page, "error": str(image)}
            else:
                yield _row(path, page, self._detect(image))


def record_of(row: Row) -> Record:
    """A row that has no error, as the record that a run without Ray gives for the same image."""
    name_of = dict(zip(row["class_id"], row["class_name"], strict=True))
    highest_id = max(name_of, default=0)
    found = Detections(
        xyxy=np.array(row["xyxy"], np.float32).reshape(-1, 4),
        confidence=np.array(row["confidence"], np.float32),
        class_id=np.array(row["class_id"], np.int64),
        names=tuple(name_of.get(index, "") for index in range(highest_id + 1)),
        image_size=(row["height"], row["width"]),
        path=row["path"],
        page=row["page"],
    )
    return found.to_dict()


def _open_detector(files: dict[str, bytes], detector_options: dict[str, Any]) -> Detector:
    model_name = next(iter(files))
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return Detector(Path(folder, model_name), **detector_options)


def _row(path: str, page: int | None, found: Detections) -> Row:
    height, width = found.image_size
    return {
        "path": path,
        "height": height,
        "width": width,
        "xyxy": found.xyxy.tolist(),
        "confidence": found.confidence.tolist(),
        "class_id": found.class_id.tolist(),
        "class_name": found.class_name,
        "page": page,
    }


def _schema() -> Any:
    arrow = require("pyarrow")
    return arrow.schema(
        [
            ("path", arrow.string()),
            ("height", arrow.int32()),
            ("width", arrow.int32()),
            ("xyxy", arrow.list_(arrow.list_(arrow.float32()))),
            ("confidence", arrow.list_(arrow.float32())),
            ("class_id", arrow.list_(arrow.int32())),
            ("class_name", arrow.list_(arrow.string())),
            ("error", arrow.string()),
            ("page", arrow.int32()),
        ]
    )
