"""Images that cannot be decoded are left out of a run, and reported."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets.contents import Dataset
from mqa_deploy.runtime.media.images import image_size

MAX_REPORTED = 20
# Each holds a whole decoded image in memory.
DECODING_THREADS = 8


def readable_part(dataset: Dataset) -> Dataset:
    """Every image is decoded in full, since a file that was cut short still has a sound header."""
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        faults = list(pool.map(partial(_fault_of, dataset), dataset.images))
    report_damaged([fault for fault in faults if fault is not None], len(dataset.images))
    return dataset.subset(image for image, fault in zip(dataset.images, faults, strict=True) if fault is None)


def report_damaged(faults: Sequence[DeployError], images: int) -> None:
    """Warn of the images that were left out, or raise if that was all of them."""
    if not faults:
        return
    if len(faults) == images:
        raise DeployError(f"None of the {images} images can be read. The first: {faults[0]}")
    lines = [f"Left out {len(faults)} of {images} images, with their labels, because they cannot be read:"]
    lines += map(str, faults[:MAX_REPORTED])
    if len(faults) > MAX_REPORTED:
        lines.append(f"... and {len(faults) - MAX_REPORTED} more.")
    warnings.warn("\n  ".join(lines), stacklevel=2)


def _fault_of(dataset: Dataset, image: Path) -> DeployError | None:
    try:
        dataset.read(image)
        image_size(image)
    except DeployError as error:
        return DeployError(str(error))  # without the traceback, which holds the file's bytes
    return None
