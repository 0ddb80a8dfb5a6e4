"""Drawing detections on an image."""

import colorsys
import shutil
import subprocess
import warnings
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np

from mqa_deploy.runtime.detections import Detections

# Fonts with wide coverage that Windows and macOS ship. Elsewhere fontconfig is asked.
SYSTEM_FONTS = ("msyh.ttc", "malgun.ttf", "Arial Unicode.ttf")

Colour = tuple[int, int, int]


def draw_boxes(image: np.ndarray, found: Detections, colour: Colour | None = None) -> np.ndarray:
    """A BGR copy of `image` with boxes and labels, coloured by class unless `colour` is given."""
    canvas = image.copy() if image.shape[2:] == (3,) else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    rows = zip(found.xyxy.round().astype(int).tolist(), found.confidence, found.class_id.tolist(), strict=True)
    for (left, top, right, bottom), confidence, class_id in reversed(list(rows)):
        shade, name = colour or _class_colour(class_id), found.names[class_id]
        cv2.rectangle(canvas, (left, top), (right, bottom), shade, _thickness(canvas))
        name = f"class {class_id}" if _glyphs(name, 12) is None else name
        write_label(canvas, [name, f"{confidence:.2f}"], (left, top), shade)
    return canvas


def write_label(canvas: np.ndarray, words: list[str], corner: tuple[int, int], ground: Colour) -> None:
    """Black text whose bottom left is at `corner`, moved inside the image if need be."""
    ink = np.hstack([part for text in words if (part := _glyphs(text, 8 + 4 * _thickness(canvas))) is not None])
    y, x = max(corner[1] - len(ink), 0), max(min(corner[0], canvas.shape[1] - ink.shape[1]), 0)
    patch = canvas[y : y + len(ink), x : x + ink.shape[1]]
    patch[:] = (1 - ink[: patch.shape[0], : patch.shape[1], None]) * ground


def _thickness(canvas: np.ndarray) -> int:
    return max(round(sum(canvas.shape[:2]) / 700), 1)


@lru_cache(maxsize=1024)
def _class_colour(class_id: int) -> Colour:
    blue, green, red = (int(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.6, 1))
    return blue, green, red


@lru_cache(maxsize=4096)
def _glyphs(text: str, size: int) -> np.ndarray | None:
    """Ink coverage from 0 to 1, or None where no font here has the characters."""
    from PIL import Image, ImageDraw, ImageFont

    text = " ".join(text.split())[:80]
    file = font_file_for(text)
    if file is None and not text.isascii():
        advice = "Install one that has them, such as fonts-noto-cjk"
        warnings.warn(f"No font here can draw {text!r}, so its index is drawn. {advice}.", stacklevel=1)
        return None
    font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    mask = Image.new("L", (int(font.getlength(text)) + 6, size + size // 3))
    ImageDraw.Draw(mask).text((3, size), text, fill=255, font=font, anchor="ls")
    return np.asarray(mask, np.float32) / 255


def font_file_for(text: str) -> str | None:
    """An installed font that has the characters, for text that is not ASCII."""
    from PIL import ImageFont

    files = [] if text.isascii() else list(SYSTEM_FONTS)
    if files and shutil.which("fc-list"):
        charset = " ".join(f"{ord(character):x}" for character in set(text))
        listing = subprocess.run(["fc-list", "-f", "%{file}\n", f":charset={charset}"], capture_output=True, text=True)
        files[:0] = sorted(listing.stdout.splitlines(), key=len)
    for file in files:
        with suppress(OSError):
            return str(ImageFont.truetype(file).path)
    return None
