"""Decoding the pages of an image file. OpenCV does it wherever it can, as in Ultralytics."""

import io
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.runtime.media import image_headers
from mqa_deploy.runtime.media.bit_depth import CAMERA_WHITE
from mqa_deploy.runtime.media.image_headers import Page
from mqa_deploy.runtime.media.pixels import MAX_PIXELS, Reading, check_size, from_array, from_pil

Encoded = bytes | bytearray | memoryview


def unreadable(what: str) -> DeployError:
    return DeployError(f"{what} is damaged or not an image; expected JPEG, PNG, WebP, TIFF, BMP, GIF or AVIF.")


def pages_in(file: IO[bytes], what: str) -> list[Page]:
    from PIL import Image

    try:
        return image_headers.read_headers(file)
    except Image.DecompressionBombError as error:
        raise DeployError(f"{what} has too many pixels; the limit is {MAX_PIXELS:,}.") from error
    except Exception as error:  # Pillow's plugins, and Ultralytics' patch of `open`, raise all sorts
        raise unreadable(what) from error


class ImageFile:
    """An encoded image of one or more pages. It serves one thread."""

    def __init__(self, data: Encoded, name: str) -> None:
        self._data = data
        self.pages = pages_in(io.BytesIO(data), name)

    def decode(self, page: Page, reading: Reading) -> np.ndarray:
        if page.height == 0 or page.width == 0:
            raise unreadable(reading.name)
        check_size(page.height, page.width, reading.name)
        if page.needs_pillow:
            return from_pil(self._pil_frame(page, reading.name), reading)
        data = _with_end_marker(self._data, reading.name) if page.lacks_end_marker else self._data
        if page.format == "TIFF":
            data = self._editable_copy
            image_headers.point_at_tiff_page(data, page)
        return _decode_wide(data, page, reading) if page.is_wide else _decode_8_bits(data, reading)

    @cached_property
    def _editable_copy(self) -> bytearray:
        return bytearray(self._data)

    @cached_property
    def _pil_image(self) -> Any:
        """Kept open, since each frame of an animation builds on the one before."""
        from PIL import Image

        return Image.open(io.BytesIO(self._data))

    def _pil_frame(self, page: Page, what: str) -> Any:
        try:
            self._pil_image.seek(page.position)
        except Exception as error:
            raise unreadable(what) from error
        return self._pil_image


def _decode_8_bits(data: Encoded, reading: Reading) -> np.ndarray:
    flags = cv2.IMREAD_COLOR if reading.channels == 3 else cv2.IMREAD_GRAYSCALE
    image = _imdecode(data, flags)
    if image is None:
        raise unreadable(reading.name)
    return np.atleast_3d(image)


def _decode_wide(data: Encoded, page: Page, reading: Reading) -> np.ndarray:
    if page.is_planar:
        return _decode_wide_planes(data, reading)
    samples = _imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if samples is None:
        raise unreadable(reading.name)
    if samples.dtype == np.int16 and samples.min() >= 0:
        samples = samples.view(np.uint16)
    image = from_array(samples, reading, depth=page.depth)
    return 255 - image if page.is_inverted else image


def _decode_wide_planes(data: Encoded, reading: Reading) -> np.ndarray:
    """OpenCV scrambles such a TIFF in 16 bits. It gives only the high bytes, which suit a full-range image alone."""
    image = _decode_8_bits(data, reading._replace(channels=3))
    may_be_from_a_camera = image.max() <= (CAMERA_WHITE + 1) // 256
    if may_be_from_a_camera and reading.bits != 16:
        raise DeployError(
            f"{reading.name} stores each colour apart, and seems to fill under 16 bits; expected interleaved colours. "
            "Save it again that way, or give bits=16 (--bits 16) if it is a dark 16-bit image."
        )
    return from_array(image, reading)


def _imdecode(data: Encoded, flags: int) -> np.ndarray | None:
    with suppress(cv2.error):
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    return None


def _with_end_marker(jpeg: Encoded, what: str) -> bytes:
    """Some cameras leave it out. Pillow needs no marker, and unlike OpenCV it fails if pixels are missing too."""
    from PIL import Image

    read_ahead = bytes(8)  # the decoder fetches a few bytes more than it uses
    try:
        Image.open(io.BytesIO(bytes(jpeg) + read_ahead)).load()
    except OSError as error:
        raise unreadable(what) from error
    return bytes(jpeg) + image_headers.JPEG_END
