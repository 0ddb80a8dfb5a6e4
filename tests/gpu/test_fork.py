"""CUDA cannot be used in a forked child."""

import subprocess
import sys

from mqa_deploy.demo import ONNX
from tests.support import lifecycle


def test_a_forked_child_is_told_so_and_leaves_the_gpu_alone(plug_in, tmp_path):
    plug_in()
    subprocess.run([sys.executable, "-m", "mqa_deploy", "build-engine", ONNX, "-o", tmp_path / "m.engine"], check=True)
    assert lifecycle.run("on_a_gpu", tmp_path / "m.engine") == ""
