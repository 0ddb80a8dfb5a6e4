"""No command opens a connection that the user did not ask for. strace sees native libraries' sockets too."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from mqa_deploy.core.telemetry import SWITCHES
from mqa_deploy.demo import ONNX

CI_MARKERS = ("CI", "GITHUB_ACTIONS", "PYTEST_CURRENT_TEST", "PYTEST_VERSION")
COMMANDS = """
import sys
from mqa_deploy.cli import main
for line in sys.stdin:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, line
"""


def traced(folder, script, text=""):
    """Runs as on a new user's machine, and returns the system calls that reach for an IP address."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    (folder / ".config").mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in (*CI_MARKERS, *SWITCHES)}
    command = ["strace", "-f", "--seccomp-bpf", "-o", "calls", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    done = subprocess.run(
        [*command, sys.executable, "-c", script],
        cwd=folder,
        input=text,
        env={**environment, "HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return re.findall(r".*sa_family=AF_INET.*", (folder / "calls").read_text())


def test_the_watch_sees_a_connection(tmp_path):
    script = (
        "import socket; server = socket.create_server(('127.0.0.1', 0)); socket.create_connection(server.getsockname())"
    )
    assert traced(tmp_path, script)


def test_predict_does_not_use_the_network(images, tmp_path):
    assert traced(tmp_path, COMMANDS, f"predict {ONNX} {images[0]} --save out") == []


@pytest.mark.slow
def test_no_command_uses_the_network(checkpoint, data_yaml, images, tmp_path):
    commands = f"""graft {checkpoint} --at p3 -o g.pt
    train g.pt --data {data_yaml} --epochs 1 imgsz=64 fraction=0.25 project={tmp_path} name=run
    export run/weights/best.pt -o trained.onnx
    export {checkpoint} -o m.onnx
    build-engine m.onnx --target cpu --int8 --data {data_yaml}
    verify {checkpoint} m.onnx m.cpu --data {data_yaml}
    val m.cpu --data {data_yaml} --json report.json
    predict m.onnx {images[0]} --save out
    doctor"""
    assert traced(tmp_path, COMMANDS, commands) == []


@pytest.mark.slow
def test_a_local_ray_stays_on_loopback(cpu_engine, images, tmp_path):
    calls = traced(tmp_path, COMMANDS, f"predict {cpu_engine} {images[0].parent} --ray --save out")
    assert calls and [call for call in calls if not re.search(r'"(::ffff:)?127\.[\d.]+"|"::1"', call)] == []


def test_importing_the_package_is_cheap_and_switches_auto_install_off(tmp_path):
    script = """
import sys, mqa_deploy
assert not {"numpy", "cv2", "torch"} & set(sys.modules)
from ultralytics.utils import AUTOINSTALL, ONLINE, events
assert not (AUTOINSTALL or ONLINE or events.events.enabled)
"""
    assert traced(tmp_path, script) == []
