"""ONNX Runtime on an Arm board with cores switched off. .ci/arm tries the real library under emulation."""

import subprocess
import sys

import pytest

ON_ARM = """
import pathlib, platform, sys
from mqa_deploy.core import offline_cores
platform.machine, offline_cores.CPU_FOLDER = lambda: "aarch64", pathlib.Path()
from mqa_deploy.cli import main
main()
"""


@pytest.mark.parametrize("command", ["build-engine m.onnx", "predict m.onnx m.jpg", "optimize m.onnx", "doctor"])
def test_a_crash_on_import_is_explained_before_it_happens(tmp_path, command):
    files = {
        "present": "0-7\n",
        "online": "0-3\n",
        "onnxruntime.py": "import os; os.abort()",
        "m.onnx": "x",
        "m.jpg": "x",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    arguments = [sys.executable, "-c", ON_ARM, *command.split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == (command != "doctor") and "nvpmodel" in done.stdout + done.stderr
