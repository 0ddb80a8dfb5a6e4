"""Pictures as they come -> uint8 [height, width, channels], BGR or grey."""

import io
import os
from typing import Any, NamedTuple

import cv2
import numpy as np

from mqa_deploy.errors import DeployError
from mqa_deploy.files import existing_file

MAX_PIXELS = 160_000_000
MAX_FILE_BYTES = 512 << 20

_CONVERSIONS = {
    # (channels found, channels wanted, given as RGB)
    (1, 3, False): cv2.COLOR_GRAY2BGR,
    (1, 3, True): cv2.COLOR_GRAY2BGR,
    (3, 3, True): cv2.COLOR_RGB2BGR,
    (4, 3, False): cv2.COLOR_BGRA2BGR,
    (4, 3, True): cv2.COLOR_RGBA2BGR,
    (3, 1, False): cv2.COLOR_BGR2GRAY,
    (3, 1, True): cv2.COLOR_RGB2GRAY,
    (4, 1, False): cv2.COLOR_BGRA2GRAY,
    (4, 1, True): cv2.COLOR_RGBA2GRAY,
}


class DeviceFrame(NamedTuple):
    """An image in GPU memory: uint8 [height, width, channels] in the model's channel order, with strides in bytes."""

    address: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    original: Any = None
    """The object that the caller gave."""
    capsule: Any = None
    """DLPack's hold on the memory."""


def path_of(picture: object) -> str | None:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else None


def load_image(picture: Any, channels: int = 3, rgb: bool = False) -> np.ndarray:
    """A path, encoded bytes, a PIL image or an array. `rgb` concerns arrays only: the rest know their order."""
    if isinstance(picture, np.ndarray):
        return _from_array(picture, channels, rgb)
    if (path := path_of(picture)) is not None:
        try:
            return _decode(existing_file(path, "an image file", MAX_FILE_BYTES).read_bytes(), channels, path)
        except OSError as error:
            raise DeployError(f"Could not read {path}: {error.strerror}.") from error
    if isinstance(picture, bytes | bytearray | memoryview):
        return _decode(picture, channels, "The bytes object")
    from PIL import Image

    if isinstance(picture, Image.Image):
        return _from_pil(picture, channels)
    raise DeployError(
        f"Got a {type(picture).__name__} as a picture; expected a path, encoded bytes, a PIL image or a NumPy array."
        + (" cv2.imread and VideoCapture.read give None when they fail." if picture is None else "")
    )


def check_size(height: int, width: int, what: str) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise DeployError(f"{what} is {width}x{height} pixels; expected from 1 to {MAX_PIXELS:,} pixels in all.")


def _decode(data: bytes | bytearray | memoryview, channels: int, what: str) -> np.ndarray:
    from PIL import Image

    unreadable = DeployError(f"{what} is damaged or not a picture; expected JPEG, PNG, WebP, TIFF, BMP, GIF or AVIF.")
    try:
        # Pillow reads just the header, which OpenCV cannot, so an outsize picture is never allocated.
        width, height = Image.open(io.BytesIO(data)).size
    except Image.DecompressionBombError as error:
        raise DeployError(f"{what} has too many pixels; the limit is {MAX_PIXELS:,}.") from error
    except Exception as error:  # Pillow's plugins, and Ultralytics' patch of `open`, raise all sorts
        raise unreadable from error
    check_size(height, width, what)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE)
    if image is None:
        raise unreadable
    return np.atleast_3d(image)


def _from_pil(picture: Any, channels: int) -> np.ndarray:
    from PIL import ImageOps

    check_size(picture.height, picture.width, "The PIL image")
    if picture.mode in ("F", "I"):
        raise DeployError(f"The PIL image has mode {picture.mode}, whose range is unknown. Convert it to 'L' or 'RGB'.")
    try:
        upright = ImageOps.exif_transpose(picture)
        if upright.mode == "P":
            upright = upright.convert("RGBA")
        pixels = np.asarray(upright if upright.mode.startswith("I;16") else upright.convert("RGB"))
    except (OSError, ValueError) as error:
        raise DeployError(f"The PIL image could not be decoded: {error}") from error
    return _from_array(pixels, channels, rgb=True)


def _from_array(array: np.ndarray, channels: int, rgb: bool) -> np.ndarray:
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise DeployError(
            f"The array has dtype {array.dtype}, whose range (0-1 or 0-255) is unknown; expected uint8 or uint16. "
            "Scale it to 0-255 and convert it with .astype('uint8')."
        )
    if array.ndim not in (2, 3):
        raise DeployError(
            f"The array has shape {array.shape}; expected one picture, [height, width] or [height, width, channels]. "
            "Pass a batch as a list."
        )
    image = np.atleast_3d(array)
    if image.shape[2] > 4:
        advice = " It looks channels-first: pass array.transpose(1, 2, 0)." if image.shape[0] <= 4 else ""
        raise DeployError(f"The array has shape {array.shape}; expected 1 to 4 channels on the last axis.{advice}")
    check_size(image.shape[0], image.shape[1], "The array")
    if image.dtype != np.uint8:
        image = (image >> 8).astype(np.uint8)
    if image.shape[2] == 2:  # grey with alpha
        image = image[..., :1]
    conversion = _CONVERSIONS.get((image.shape[2], channels, rgb))
    return image if conversion is None else np.atleast_3d(cv2.cvtColor(image, conversion))


def picture_size(path: os.PathLike[str]) -> tuple[int, int]:
    """(height, width) after EXIF rotation, from the file's header alone."""
    from PIL import ExifTags, Image

    try:
        with Image.open(os.fspath(path)) as image:
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if is_sideways else image.size[::-1]
    except Exception as error:
        raise DeployError(f"{path} is damaged or not a picture. Remove or replace it.") from error
