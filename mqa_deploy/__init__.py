"""Ship YOLO26 with window attention, with the same boxes as training."""

from typing import TYPE_CHECKING, Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.telemetry import switch_off_telemetry

if TYPE_CHECKING:
    from mqa_deploy.runtime import Detections, Detector, LiveSource, draw

__version__ = "0.1.0"
__all__ = ["DeployError", "Detections", "Detector", "LiveSource", "draw"]

switch_off_telemetry()


def __getattr__(name: str) -> Any:
    """Load the runtime, and with it NumPy and OpenCV, on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mqa_deploy import runtime

    return getattr(runtime, name)
