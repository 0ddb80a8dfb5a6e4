"""Gathering a stream's images into batches, when the source may refill one buffer for every frame."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.runtime.media.images import path_of


class Batch(NamedTuple):
    images: list[Any]
    is_borrowed: bool
    """Whether its last image still lies in the source's buffer. The source must then wait until it is loaded."""


def batches(images: Iterable[Any], size: int, may_refill: bool, keep_images: bool) -> Iterator[Batch]:
    """An array that has to outlive its turn is copied. Any other buffer, such as a GPU frame, ends its batch."""
    gathered: list[Any] = []
    for image in images:
        is_borrowed = may_refill and path_of(image) is None and not isinstance(image, bytes)
        if is_borrowed and isinstance(image, np.ndarray) and (size > 1 or keep_images):
            image, is_borrowed = image.copy(), False
        gathered.append(image)
        if is_borrowed or len(gathered) == size:
            yield Batch(gathered, is_borrowed)
            gathered = []
    if gathered:
        yield Batch(gathered, is_borrowed=False)
