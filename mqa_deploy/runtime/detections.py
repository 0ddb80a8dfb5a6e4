"""The boxes found in one image, and the forms that other tools read."""

import reprlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import require


class ClassNames(list[str]):
    """A list of names which, like an array, gives a mask when it is compared with one name."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], dtype=bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class Detections:
    """Most confident first. The arrays belong to the caller: no later call changes them."""

    xyxy: np.ndarray
    """float32 [n, 4]: left, top, right, bottom, in the image's pixels."""
    confidence: np.ndarray
    """float32 [n]."""
    class_id: np.ndarray
    """int64 [n], indexing `names`."""
    names: tuple[str, ...] = field(repr=False)
    image_size: tuple[int, int]
    """(height, width), after any EXIF rotation."""
    path: str | None = None
    image: np.ndarray | None = field(default=None, repr=False)
    """The BGR image, from `stream(keep_images=True)` only."""
    page: int | None = None
    """Which page of `path` this is, from 0, if the file has several."""
    task: str = "detect"
    data: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """Any further values that the task has for each detection."""

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def class_name(self) -> ClassNames:
        return ClassNames(self.names[index] for index in self.class_id)

    def take(self, which: Any) -> "Detections":
        """Those at an index, at several or in a slice, or where a mask is true."""
        rows = _rows(which, len(self))
        data = {name: values[rows] for name, values in self.data.items()}
        return replace(
            self, xyxy=self.xyxy[rows], confidence=self.confidence[rows], class_id=self.class_id[rows], data=data
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        rows = zip(_rounded(self.xyxy, 3), _rounded(self.confidence, 5), self.class_id.tolist(), strict=True)
        return {
            "path": self.path,
            **({} if self.page is None else {"page": self.page}),
            "height": self.image_size[0],
            "width": self.image_size[1],
            "detections": [
                {"xyxy": box, "confidence": score, "class_id": index, "class_name": self.names[index]}
                for box, score, index in rows
            ],
        }

    def to_coco(self, image_id: int | str, category_ids: list[int] | None = None) -> list[dict[str, Any]]:
        """COCO result rows. `category_ids` maps class indices to the data set's own ids."""
        xywh = np.concatenate([self.xyxy[:, :2], self.xyxy[:, 2:] - self.xyxy[:, :2]], axis=1)
        ids = [category_ids[index] if category_ids else index for index in self.class_id.tolist()]
        rows = zip(_rounded(xywh, 3), _rounded(self.confidence, 5), ids, strict=True)
        return [{"image_id": image_id, "category_id": id_, "bbox": box, "score": score} for box, score, id_ in rows]

    def to_yolo(self) -> str:
        """The text of a YOLO label file: class, centre and size as fractions of the image."""
        corners = self.xyxy.reshape(-1, 2, 2) / self.image_size[::-1]
        rows = np.concatenate([corners.mean(axis=1), corners[:, 1] - corners[:, 0]], axis=1)
        return "".join(
            f"{index} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
            for index, (x, y, width, height) in zip(self.class_id, rows, strict=True)
        )

    def to_supervision(self) -> Any:
        return require("supervision").Detections(
            xyxy=self.xyxy.copy(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.copy(),
            data={"class_name": np.array(self.class_name, dtype=str)},
        )


def _rows(which: Any, count: int) -> np.ndarray:
    """A selection as a flat array of indices."""
    if isinstance(which, tuple) and len(which) == 1:  # as np.where gives
        (which,) = which
    try:
        chosen = np.arange(count)[which] if isinstance(which, slice) else np.asarray(which)
    except (TypeError, ValueError) as error:
        raise _not_a_selection(which) from error
    if chosen.dtype == bool and chosen.ndim == 1:
        if len(chosen) != count:
            raise DeployError(f"Got a mask of {len(chosen)} values for {count} detections; expected one for each.")
        return np.flatnonzero(chosen)
    if chosen.shape == (0,):  # an empty list has no integer type
        return np.empty(0, np.int64)
    if chosen.dtype.kind not in "iu" or chosen.ndim > 1:
        raise _not_a_selection(which)
    if outside := [index for index in chosen.ravel().tolist() if not -count <= index < count]:
        raise DeployError(f"Got the index {outside[0]}, but there are {count} detections. Check len(found) first.")
    return chosen.ravel()


def _not_a_selection(which: Any) -> DeployError:
    return DeployError(
        f"Cannot select detections with {reprlib.repr(which)}; expected an index, a flat list of indices, a slice, "
        'or a mask with one value for each, such as found.class_name == "person".'
    )


def _rounded(values: np.ndarray, digits: int) -> list[Any]:
    return values.astype(np.float64).round(digits).tolist()
