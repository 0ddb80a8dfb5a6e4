"""Keeps the libraries we call from phoning home or installing packages."""

import os

# Each library reads its switch once, on import, so these are set when `mqa_deploy` is imported.
SWITCHES = {
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def switch_off_telemetry() -> None:
    os.environ.update(SWITCHES)
