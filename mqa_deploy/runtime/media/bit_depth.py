"""Reducing 16-bit samples to 8 bits. Cameras often fill only the lowest 10 to 14 of the 16."""

from numbers import Integral
from typing import NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError

FULL_WHITE = 65535
# Only a value above this proves that an image is not from a 10- to 14-bit camera.
CAMERA_WHITE = 16383
HOW_TO_GIVE_BITS = "--bits N, or a line 'bits: N' in a data YAML"


class StatedDepth(NamedTuple):
    """What a file says about the range of its samples."""

    white: int
    may_be_stretched: bool = False
    """PNG wants samples stretched to 16 bits whatever their depth. Some writers do that and some do not."""


def check_bits(bits: int | None) -> None:
    if bits is not None and not (isinstance(bits, Integral) and 8 <= bits <= 16):
        raise DeployError(f"Got bits={bits!r}; expected a whole number from 8 to 16, such as 12 for a 12-bit camera.")


def to_8_bits(samples: np.ndarray, stated: StatedDepth | None, bits: int | None, what: str) -> np.ndarray:
    """`samples` has no alpha channel. `bits` is the user's word for images that state no depth."""
    white = _white_level(samples, stated, bits, what)
    used_bits = white.bit_length()
    if white == 2**used_bits - 1:
        return (samples >> (used_bits - 8)).astype(np.uint8)
    return (samples.astype(np.uint32) * 256 // (white + 1)).astype(np.uint8)


def _white_level(samples: np.ndarray, stated: StatedDepth | None, bits: int | None, what: str) -> int:
    """The value that stands for white: by the file's word, or else the user's, or else as the samples prove it."""
    peak = int(samples.max())
    if stated and stated.may_be_stretched and (peak > stated.white or bits == 16):
        return FULL_WHITE
    if stated and peak <= stated.white:
        return stated.white
    if bits is not None:
        white = 2 ** int(bits) - 1
        if peak > white:
            raise DeployError(
                f"{what} has values up to {peak:,}; with bits={bits}, expected at most {white:,}. "
                f"Give the depth of the camera that took it ({HOW_TO_GIVE_BITS})."
            )
        return white
    if peak > CAMERA_WHITE or _is_widened_from_8_bits(samples):
        return FULL_WHITE
    likely = next(depth for depth in (8, 10, 12, 14) if peak < 2**depth)
    raise DeployError(
        f"{what} is stored in 16 bits, but its values reach only {peak:,} of {FULL_WHITE:,} and it states no depth. "
        f"It may hold {likely}-bit data, which would look nearly black, or be a dark 16-bit image. "
        f"Give the camera's depth, such as bits={likely} or bits=16 ({HOW_TO_GIVE_BITS})."
    )


def _is_widened_from_8_bits(samples: np.ndarray) -> bool:
    """Converters multiply by 257 or by 256, which no camera's noise would imitate. Pure black passes too."""
    return not (samples % 257).any() or not (samples % 256).any()
