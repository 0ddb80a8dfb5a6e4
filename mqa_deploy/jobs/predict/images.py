"""Detecting in images, page by page."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.inputs import Input
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.media.images import page_count, pages_or_errors
from mqa_deploy.runtime.media.writing import WRITABLE_SUFFIXES


class ImageInput(NamedTuple):
    """A file, or one page of a file that has several."""

    path: Path
    name: Path
    page: int | None = None

    @property
    def key(self) -> str:
        """No other image of the job has it: a file is no folder, so nothing else is called FILE/PAGE."""
        return self.name.as_posix() if self.page is None else f"{self.name.as_posix()}/{self.page}"

    @property
    def drawn_name(self) -> Path:
        name = self._page_name
        return name if name.suffix.lower() in WRITABLE_SUFFIXES else name.with_name(f"{name.name}.jpg")

    @property
    def label_name(self) -> Path:
        """Not under labels/, where a data set's own labels could be."""
        return "yolo" / self._page_name.with_suffix(".txt")

    @property
    def _page_name(self) -> Path:
        return self.name if self.page is None else self.name.with_stem(f"{self.name.stem}-page{self.page}")

    def record(self, found: Detections) -> Record:
        record = {**found.to_dict(), "path": str(self.path)}
        return record if self.page is None else {**record, "page": self.page}


def images_in(file: Input) -> list[ImageInput]:
    try:
        pages = page_count(file.path)
    except DeployError:
        pages = 1  # reading it gives the error, in its turn
    if pages == 1:
        return [ImageInput(file.path, file.name)]
    return [ImageInput(file.path, file.name, page) for page in range(pages)]


def detect_images(
    detector: Detector,
    images: Sequence[ImageInput],
    bits: int | None,
    keep_images: bool,
    on_error: Callable[[DeployError], None],
) -> Iterator[tuple[ImageInput, Detections]]:
    """In order. An unreadable file goes to `on_error`."""
    # Neighbouring one-page files share a stream, which decodes them side by side.
    for paged_file, group in groupby(images, _paged_file):
        if paged_file is None:
            by_path = {str(image.path): image for image in group}
            for found in detector.stream(list(by_path), keep_images=keep_images, on_error=on_error):
                yield by_path[str(found.path)], found
            continue
        try:
            yield from _detect_pages(detector, list(group), bits, keep_images, on_error)
        except DeviceError:
            raise
        except DeployError as error:
            on_error(error)


def _paged_file(image: ImageInput) -> Path | None:
    return None if image.page is None else image.path


def _detect_pages(
    detector: Detector,
    pages: list[ImageInput],
    bits: int | None,
    keep_images: bool,
    on_error: Callable[[DeployError], None],
) -> Iterator[tuple[ImageInput, Detections]]:
    """`pages` belong to one file. Any other pages of it were finished by an earlier run."""
    wanted = {one.page: one for one in pages}
    under_way: deque[ImageInput] = deque()

    def images() -> Iterator[np.ndarray]:
        for page, image in enumerate(pages_or_errors(pages[0].path, detector.manifest.channels, bits)):
            if page not in wanted:
                continue
            if isinstance(image, DeployError):
                on_error(image)
            else:
                under_way.append(wanted[page])
                yield image

    for found in detector.stream(images(), keep_images=keep_images):
        yield under_way.popleft(), found
