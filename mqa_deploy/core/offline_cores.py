"""Some releases of ONNX Runtime abort the whole process on an Arm board whose power mode switches cores off."""

import platform
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mqa_deploy.core.errors import DeployError

CPU_FOLDER = Path("/sys/devices/system/cpu")
START_A_SESSION = (
    "import onnxruntime, onnxruntime.datasets as samples; "
    "onnxruntime.InferenceSession(samples.get_example('sigmoid.onnx'), providers=['CPUExecutionProvider'])"
)


@cache
def check_onnxruntime_can_start() -> None:
    """Call this before anything imports it. Where cores are off, it is first tried in a process of its own."""
    if platform.machine() != "aarch64" or "onnxruntime" in sys.modules or find_spec("onnxruntime") is None:
        return
    try:
        present, online = ((CPU_FOLDER / name).read_text().strip() for name in ("present", "online"))
    except OSError:
        return
    if present == online:
        return
    was_killed = subprocess.run([sys.executable, "-c", START_A_SESSION], capture_output=True).returncode < 0
    if was_killed:
        raise DeployError(
            f"This ONNX Runtime crashes while CPU cores are switched off (present: {present}; online: {online}). "
            "Choose a power mode with every core on, such as MAXN, with sudo nvpmodel -m NUMBER; /etc/nvpmodel.conf "
            "lists the modes. A finished engine does not use ONNX Runtime, and runs in any mode."
        )
