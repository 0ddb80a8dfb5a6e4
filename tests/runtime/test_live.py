"""Live sources, against a real RTSP server on loopback."""

import json
import logging
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

import mqa_deploy
from mqa_deploy import DeployError, Detector, LiveSource
from mqa_deploy.runtime.media.live import is_live, redact

SYSTEM_PYTHON, PASSWORD = "/usr/bin/python3", "s3cr3t"


def need_system_python(statement, packages):
    if (
        not Path(SYSTEM_PYTHON).exists()
        or subprocess.run([SYSTEM_PYTHON, "-c", statement], capture_output=True).returncode
    ):
        pytest.skip(f"needs Debian's {packages}")


class Server:
    def __init__(self, image):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.image, self.url = image, f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/cam"

    def start(self):
        script = Path(__file__).parents[1] / "support" / "rtsp_server.py"
        self.process = subprocess.Popen([SYSTEM_PYTHON, script, str(self.port), self.image, PASSWORD], stdout=-1)
        assert self.process.stdout.readline() == b"ready\n"

    def stop(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def server(images):
    need_system_python(
        "import gi; gi.require_version('GstRtspServer', '1.0')", "python3-gi and gir1.2-gst-rtsp-server-1.0"
    )
    running = Server(images[0])
    running.start()
    yield running
    running.stop()


def test_detection_carries_on_after_the_server_restarts(server, onnx_file, images, caplog, capfd):
    threads = threading.active_count()
    with Detector(onnx_file) as detect, LiveSource(server.url, timeout=3) as camera:
        watchdog = threading.Timer(60, camera.close)
        watchdog.start()
        stream = detect.stream(camera)
        assert sorted(next(stream).class_id) == sorted(detect(images[0]).class_id)
        server.stop()
        server.image = images[2]
        time.sleep(1)
        server.start()
        after = next(found for found in stream if found.image_size == (320, 320))
        assert sorted(after.class_id) == sorted(detect(images[2]).class_id)
        camera.close()
        assert len(list(stream)) < 5
        watchdog.cancel()
        watchdog.join()
    assert threading.active_count() == threads
    assert any(record.levelno == logging.WARNING and "reconnecting" in record.message for record in caplog.records)
    assert PASSWORD not in caplog.text + "".join(capfd.readouterr()) + repr(camera)


def test_a_wrong_password_is_not_repeated(server, capfd):
    with pytest.raises(DeployError, match="Could not open") as raised:
        LiveSource(server.url.replace(PASSWORD, "wr0ng"))
    assert "wr0ng" not in str(raised.value) + "".join(capfd.readouterr())


def test_the_command_ends_cleanly_and_hides_the_password(server, onnx_file):
    command = [sys.executable, "-m", "mqa_deploy", "predict", onnx_file, server.url, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        rest = "".join(process.communicate(timeout=60))
    assert json.loads(first)["detections"] and process.returncode == 0
    assert PASSWORD not in first + rest and "Traceback" not in rest


class CountingCamera:
    """Stands in for a camera, which this machine lacks: 100 numbered frames."""

    def __init__(self, source):
        assert source == 0
        self.frames = (np.full((8, 8, 3), index, np.uint8) for index in range(100))
        self.isOpened, self.get, self.release = lambda: True, lambda _: 30.0, lambda: None

    def read(self):
        time.sleep(0.001)
        return True, next(self.frames, None)


def test_a_slow_reader_gets_the_latest_frame_or_every_frame(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", CountingCamera)
    with LiveSource("0", reconnect=False) as camera:
        camera._reader.join()
        assert [frame[0, 0, 0] for frame in camera] == [99]
    with LiveSource(0, latest=False, reconnect=False) as camera:
        time.sleep(0.2)
        assert [frame[0, 0, 0] for frame in camera] == list(range(100))


def test_a_slow_app_is_not_fed_from_a_backlog(onnx_file, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", CountingCamera)
    with Detector(onnx_file) as detect, LiveSource(0, reconnect=False) as camera:
        stream = detect.stream(camera, keep_images=True)
        next(stream)
        camera._reader.join()
        assert [found.image[0, 0, 0] for found in islice(stream, 1)] == [99]


def test_a_gstreamer_pipeline_with_an_opencv_that_has_it():
    pipeline = "videotestsrc num-buffers=5 ! video/x-raw,width=64,height=48 ! videoconvert ! appsink"
    if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        with pytest.raises(DeployError, match="without GStreamer"):
            LiveSource(pipeline)
    need_system_python("import cv2", "python3-opencv")
    script = f"from mqa_deploy import LiveSource; print([f.shape for f in LiveSource({pipeline!r}, False, False)])"
    done = subprocess.run(
        [SYSTEM_PYTHON, "-B", "-c", script], cwd=Path(mqa_deploy.__file__).parents[1], capture_output=True
    )
    assert done.stdout.decode().strip() == str([(48, 64, 3)] * 5), done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://admin:p@ss/s3cr3t@cam.local/1",
        "rtsp://cam.local/live?user=a&pwd=s3cr3t",
        "rtsp://cam.local/user=admin&password=s3cr3t&channel=1.sdp",
        'rtspsrc location=rtsp://cam.local user-id=a user-pw="my s3cr3t" ! decodebin ! appsink',
    ],
)
def test_secrets_are_redacted(source):
    assert is_live(source) and "s3cr3t" not in redact(source) and "cam.local" in redact(source)


LEAVES_IT_OPEN = """
import os, sys
from mqa_deploy import DeployError, LiveSource
camera = LiveSource(sys.argv[1])
next(iter(camera))
if os.fork() == 0:
    try:
        next(iter(camera))
    except DeployError as error:
        print(error, flush=True)
    camera.close()
    os._exit(0)
os.wait()
next(iter(camera))
"""


def test_a_source_that_is_inherited_or_left_open_neither_hangs_nor_aborts(server):
    done = subprocess.run(
        [sys.executable, "-c", LEAVES_IT_OPEN, server.url], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "opened before a fork" in done.stdout and PASSWORD not in done.stdout
