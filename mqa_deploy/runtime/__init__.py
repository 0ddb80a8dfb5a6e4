"""What an app needs to turn frames into boxes: NumPy, OpenCV and one backend."""

from mqa_deploy.core.extras import require

require("cv2")  # first, so that its absence is explained

from mqa_deploy.runtime.detections import Detections  # noqa: E402
from mqa_deploy.runtime.detector import Detector  # noqa: E402
from mqa_deploy.runtime.media.live import LiveSource  # noqa: E402
from mqa_deploy.runtime.tasks import draw  # noqa: E402

__all__ = ["Detections", "Detector", "LiveSource", "draw"]
