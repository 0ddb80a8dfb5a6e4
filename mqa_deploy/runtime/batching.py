"""How a stream works through its source: in batches or singly, and in turn or side by side."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.runtime.backends import Backend
from mqa_deploy.runtime.media.images import DeviceFrame, path_of
from mqa_deploy.runtime.media.live import LiveSource
from mqa_deploy.runtime.media.video import VideoFile

# Below this many images, compiling for throughput costs more than it saves.
SHORT_LIST = 8


class Schedule(NamedTuple):
    images: Iterable[Any]
    batch_size: int
    in_turn: bool
    """Whether each batch is finished on the caller's thread before the next is read."""
    is_callers: bool = False
    """Whether the source is the caller's own code, which may block, or refill one buffer for every frame."""


def schedule(source: Iterable[Any], accept: Callable[[Any], Any], backend: Backend) -> Schedule:
    """`accept` takes hold of a frame that is on the GPU.

    That must happen on the caller's thread, whose current CUDA stream is the one that writes the frame.
    """
    images = map(accept, source)
    if isinstance(source, LiveSource):  # reading ahead would only make its frames older
        return Schedule(images, batch_size=1, in_turn=True)
    if isinstance(source, VideoFile):
        return Schedule(images, backend.best_batch, in_turn=False)
    if isinstance(source, list | tuple):
        return Schedule(list(images), backend.best_batch, in_turn=len(source) < SHORT_LIST)
    if not backend.takes_gpu_frames:
        return Schedule(images, backend.best_batch, in_turn=False, is_callers=True)
    first = list(islice(images, 1))
    is_on_gpu = any(isinstance(image, DeviceFrame) for image in first)
    return Schedule(chain(first, images), backend.best_batch, in_turn=is_on_gpu, is_callers=True)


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
