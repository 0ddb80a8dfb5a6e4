"""Saving an image in the format that its name asks for."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import write_files

WRITABLE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def check_image_name(path: Path) -> None:
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise DeployError(f"The output is named {path.name}; expected a name ending in {', '.join(WRITABLE_SUFFIXES)}.")


def encode_image(path: Path, image: np.ndarray) -> bytes:
    """The content of a file in the format that `path` names."""
    with suppress(cv2.error):
        is_encoded, data = cv2.imencode(path.suffix.lower(), image)
        if is_encoded:
            return data.tobytes()
    size = f"{image.shape[1]}x{image.shape[0]}"
    raise DeployError(f"Could not encode {path}: its format cannot hold {size} pixels. Use a PNG file.")


def write_image(path: Path, image: np.ndarray) -> None:
    write_files({path: encode_image(path, image)}, durable=False)
