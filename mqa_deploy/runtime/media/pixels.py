"""Converting an array or a PIL image to uint8 [height, width, channels], BGR or grey."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.runtime.media.bit_depth import StatedDepth, to_8_bits

MAX_PIXELS = 160_000_000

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


class Reading(NamedTuple):
    """How to read one image, and what to call it in an error."""

    name: str
    channels: int
    bits: int | None


def check_size(height: int, width: int, what: str) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise DeployError(f"{what} is {width}x{height} pixels; expected from 1 to {MAX_PIXELS:,} pixels in all.")


def from_array(array: np.ndarray, reading: Reading, rgb: bool = False, depth: StatedDepth | None = None) -> np.ndarray:
    _check_array(array, reading.name)
    image = np.atleast_3d(array)
    if image.shape[2] == 2:  # grey with alpha
        image = image[..., :1]
    if image.dtype != np.uint8:
        image = to_8_bits(image[..., :3], depth, reading.bits, reading.name)
    conversion = _CONVERSIONS.get((image.shape[2], reading.channels, rgb))
    return image if conversion is None else np.atleast_3d(cv2.cvtColor(image, conversion))


def from_pil(pil_image: Any, reading: Reading, depth: StatedDepth | None = None) -> np.ndarray:
    """The frame that `pil_image` is on, turned upright."""
    from PIL import ImageOps

    check_size(pil_image.height, pil_image.width, reading.name)
    # Pillow holds these formats' 16-bit grey in 32 bits.
    is_wide = pil_image.mode.startswith("I;16") or (pil_image.mode == "I" and pil_image.format in ("PNG", "PPM"))
    if pil_image.mode in ("F", "I") and not is_wide:
        raise DeployError(
            f"{reading.name} has mode {pil_image.mode}, whose range is unknown. Convert it to 'L' or 'RGB'."
        )
    try:
        upright = ImageOps.exif_transpose(pil_image)
        if upright.mode == "P":
            upright = upright.convert("RGBA")
        pixels = np.asarray(upright).astype(np.uint16) if is_wide else np.asarray(upright.convert("RGB"))
    except Exception as error:  # each of Pillow's plugins has errors of its own
        raise DeployError(f"{reading.name} is damaged or closed ({brief(error)}). Copy or open it again.") from error
    return from_array(pixels, reading, rgb=True, depth=depth)


def _check_array(array: np.ndarray, what: str) -> None:
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise DeployError(
            f"{what} has dtype {array.dtype}, whose range (0-1 or 0-255) is unknown; expected uint8 or uint16. "
            "Scale it to 0-255 and convert it with .astype('uint8')."
        )
    if array.ndim not in (2, 3):
        raise DeployError(
            f"{what} has shape {array.shape}; expected one image, [height, width] or [height, width, channels]. "
            "Pass a batch as a list."
        )
    if array.ndim == 3 and array.shape[2] > 4:
        advice = " It looks channels-first: pass array.transpose(1, 2, 0)." if array.shape[0] <= 4 else ""
        raise DeployError(f"{what} has shape {array.shape}; expected 1 to 4 channels on the last axis.{advice}")
    check_size(array.shape[0], array.shape[1], what)
