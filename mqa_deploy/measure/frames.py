"""The frame on which a model is timed."""

import numpy as np

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.core.files import PathLike
from mqa_deploy.runtime.media.images import check_size, load_image

USUAL_FRAME = (720, 1280)


def frame_to_time(image: PathLike | None = None, size: tuple[int, int] = USUAL_FRAME) -> np.ndarray:
    """The image in a file, or else a generated one of `size`, which is (height, width)."""
    if image is not None:
        return load_image(image)
    height, width = size
    check_size(height, width, "--size")
    return probe_images((1, height, width, 3))[0]
