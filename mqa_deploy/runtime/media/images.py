"""Loading an image, in whichever form it comes, as uint8 [height, width, channels], BGR or grey."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, existing_file
from mqa_deploy.runtime.forks import between_forks
from mqa_deploy.runtime.media.bit_depth import StatedDepth, check_bits
from mqa_deploy.runtime.media.image_files import Encoded, ImageFile, pages_in
from mqa_deploy.runtime.media.image_headers import BITS_PER_SAMPLE, ORIENTATION, Page, tiff_page
from mqa_deploy.runtime.media.pixels import Reading, from_array, from_pil
from mqa_deploy.runtime.media.pixels import check_size as check_size

MAX_FILE_BYTES = 512 << 20
# The values of the EXIF orientation that include a quarter turn.
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

# A PIL image reads its file on first use, so two threads must not use the same one at once.
# Each image has one of these locks, chosen by its address. A prime count spreads the addresses evenly.
_PIL_LOCKS = [threading.Lock() for _ in range(61)]


class SeveralPages(DeployError):
    """A file holds several pages where one image was expected."""

    path: str | None = None


class DeviceFrame(NamedTuple):
    """An image in GPU memory: uint8 [height, width, channels] in the model's channel order, with strides in bytes."""

    address: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    original: Any = None
    """The object that the caller gave."""
    capsule: Any = None
    """DLPack's hold on the memory."""


def path_of(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def load_image(image: Any, channels: int = 3, rgb: bool = False, bits: int | None = None) -> np.ndarray:
    """A path, encoded bytes, a PIL image or an array. `rgb` concerns arrays only: the rest know their order.

    `bits` is the depth of images that are stored in 16 bits and state none themselves.
    """
    check_bits(bits)
    if isinstance(image, np.ndarray):
        return from_array(image, Reading("The array", channels, bits), rgb)
    if (path := path_of(image)) is not None:
        return _only_page(_read(path), Reading(path, channels, bits), path)
    if isinstance(image, Encoded):
        return _only_page(image, Reading("The bytes object", channels, bits))
    from PIL import Image

    if isinstance(image, Image.Image):
        with between_forks(), _PIL_LOCKS[id(image) % len(_PIL_LOCKS)]:
            return _current_page(image, Reading("The PIL image", channels, bits))
    hint = " cv2.imread and VideoCapture.read give None when they fail." if image is None else ""
    raise DeployError(
        f"Got a {type(image).__name__} as an image; expected a path, encoded bytes, a PIL image or a NumPy array.{hint}"
    )


def page_count(path: PathLike) -> int:
    """A TIFF's pages or an animation's frames, from the headers. Thumbnails, masks and pyramid levels do not count."""
    with _opened(path) as file:
        return len(pages_in(file, os.fspath(path)))


def read_pages(path: PathLike, channels: int = 3, bits: int | None = None) -> Iterator[np.ndarray]:
    """Each of the `page_count(path)` pages in turn, as `load_image` would give it."""
    for page in pages_or_errors(path, channels, bits):
        if isinstance(page, DeployError):
            raise page
        yield page


def pages_or_errors(path: PathLike, channels: int = 3, bits: int | None = None) -> Iterator[np.ndarray | DeployError]:
    """As `read_pages`, but an unreadable page gives its error, and the later pages still follow."""
    check_bits(bits)
    file = ImageFile(_read(path), os.fspath(path))
    for number, page in enumerate(file.pages, 1):
        name = f"Page {number} of {path}" if len(file.pages) > 1 else os.fspath(path)
        try:
            yield file.decode(page, Reading(name, channels, bits))
        except DeployError as error:
            yield error


def image_size(path: os.PathLike[str]) -> tuple[int, int]:
    """The first page's (height, width) after EXIF rotation, from the file's header alone."""
    from PIL import Image

    try:
        with _opened(path) as file:
            page = pages_in(file, os.fspath(path))[0]
            check_size(page.height, page.width, os.fspath(path))
            tags = page.tags or Image.open(file).getexif()
            is_sideways = tags.get(ORIENTATION) in SIDEWAYS_ORIENTATIONS
    except Exception as error:
        raise DeployError(f"{path} is damaged or not an image. Remove or replace it.") from error
    return (page.width, page.height) if is_sideways else (page.height, page.width)


@contextmanager
def _opened(path: PathLike, buffering: int = -1) -> Iterator[IO[bytes]]:
    try:
        with existing_file(path, "an image file", MAX_FILE_BYTES).open("rb", buffering) as file:
            yield file
    except OSError as error:
        raise DeployError(f"Could not read {path}: {error.strerror}.") from error


def _read(path: PathLike) -> bytes:
    with _opened(path, buffering=0) as file:
        return file.read()


def _only_page(data: Encoded, reading: Reading, path: str | None = None) -> np.ndarray:
    file = ImageFile(data, reading.name)
    if len(file.pages) > 1:
        error = SeveralPages(
            f"{reading.name} holds {len(file.pages)} pages or frames; expected one image. "
            "Give its path to Detector.stream or to predict, which read them all, or save each as a file of its own."
        )
        error.path = path
        raise error
    return file.decode(file.pages[0], reading)


def _current_page(pil_image: Any, reading: Reading) -> np.ndarray:
    """Pillow drops the low byte of 16-bit colour, and most stated depths. So a wide file is decoded afresh."""
    if pil_image.format == "TIFF" and pil_image.mode.startswith("I;16"):
        return _grey_tiff_page(pil_image, reading)
    page = _unread_page(pil_image, reading.name)
    if page is None or not page.is_wide:
        return from_pil(pil_image, reading)
    pil_image.fp.seek(0)
    return ImageFile(pil_image.fp.read(), reading.name).decode(page, reading)


def _grey_tiff_page(pil_image: Any, reading: Reading) -> np.ndarray:
    """Pillow keeps these samples whole, which saves reading a long stack once for each page."""
    page = tiff_page(pil_image.tag_v2)
    is_packed = pil_image.tag_v2.get(BITS_PER_SAMPLE) == (12,)  # unlike OpenCV, Pillow does not stretch these
    image = from_pil(pil_image, reading, StatedDepth(2**12 - 1) if is_packed else page.depth)
    return 255 - image if page.is_inverted else image


def _unread_page(pil_image: Any, what: str) -> Page | None:
    """The header behind a PIL image. None once its pixels are loaded, since they may have been edited."""
    file = getattr(pil_image, "fp", None)
    if file is None or getattr(file, "closed", False) or not pil_image.tile:
        return None
    if pil_image.format == "TIFF":
        return tiff_page(pil_image.tag_v2, pil_image.tag_v2.offset)
    if pil_image.format in ("PNG", "PPM", "JPEG2000") and not getattr(pil_image, "is_animated", False):
        return pages_in(file, what)[0]
    return None
