"""Camera in, counts out: python examples/count_objects.py m.engine 0

The source is a camera's index, an RTSP URL, a GStreamer pipeline or a video file.
"""

import sys
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

from mqa_deploy import DeployError, Detector, LiveSource


def count_objects(model: str, source: str) -> None:
    with (
        Detector(model, conf=0.4) as detect,
        nullcontext(source) if Path(source).is_file() else LiveSource(source) as frames,
    ):
        shown = None
        for index, found in enumerate(detect.stream(frames)):
            counts = dict(sorted(Counter(found.class_name).items()))
            if counts != shown:
                print(f"frame {index}: {counts}", flush=True)
                shown = counts


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        with suppress(KeyboardInterrupt):
            count_objects(*sys.argv[1:])
    except DeployError as error:
        sys.exit(f"Error: {error}")
