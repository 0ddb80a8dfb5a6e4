"""Video files give every frame that they hold, upright and timed, and own up to any that are lost."""

import subprocess
import sys
from itertools import islice

import av
import cv2
import numpy as np
import pytest

from mqa_deploy import DeployError, Detector, LiveSource
from mqa_deploy.demo import ONNX
from mqa_deploy.runtime.media.video import VideoFile, VideoShortfall, finite_video_at
from tests.support.videos import frame_number, write_video
from tests.support.web_server import serving

pytestmark = pytest.mark.filterwarnings("error::mqa_deploy.runtime.media.video.VideoShortfall")

KINDS = [
    ("a.mov", "libx265"),
    ("a.3gp", "mpeg4"),
    ("a.webm", "libvpx-vp9"),
    ("a.mkv", "libx264"),
    ("a.flv", "libx264"),
    ("a.avi", "libx264"),
    ("a.avi", "mjpeg"),
    ("a.MTS", "libx264"),
]


def index_first(name):
    return {"movflags": "faststart"} if name.endswith((".mp4", ".mov", ".3gp")) else {}


def looks_like(image, wanted):
    return image.shape == wanted.shape and np.abs(image.astype(int) - wanted).mean() < 8


def read_damaged(path):
    video = VideoFile(path)
    with pytest.warns(VideoShortfall, match="truncated or damaged"):
        frames = list(video)
    with pytest.raises(DeployError, match=f"{len(frames)}.* frames were read"):
        video.check_complete()
    return frames, video.times


@pytest.mark.parametrize(("name", "codec"), [*KINDS, ("a.wmv", "wmv2"), ("a.mpg", "mpeg2video"), ("a.h264", "libx264")])
def test_a_sound_file_gives_every_frame_and_its_time(tmp_path, name, codec):
    video = VideoFile(write_video(tmp_path / name, 30, codec))
    for _ in range(2):
        frames = list(video)
        assert len(frames) == 30 and looks_like(frames[-1], frame_number(29))
        assert list(video.times) == pytest.approx(np.arange(30) / 20, abs=1e-3)


@pytest.mark.parametrize(("name", "codec"), KINDS)
def test_a_hole_is_read_past_and_a_cut_is_noticed(tmp_path, name, codec):
    path = write_video(tmp_path / name, 80, codec, **index_first(name))
    data = path.read_bytes()
    start, length = len(data) // 3, len(data) // 7
    path.write_bytes(data[:start] + bytes(length) + data[start + length :])
    frames, _ = read_damaged(path)
    assert 45 < len(frames) < 80 and looks_like(frames[-1], frame_number(79))
    path.write_bytes(data[: len(data) * 9 // 10])
    assert 55 < len(read_damaged(path)[0]) < 80


def test_blocks_that_a_network_dropped_from_a_transport_stream_are_noticed(tmp_path):
    path = write_video(tmp_path / "a.ts", 80)
    data = path.read_bytes()
    for block in range(40, len(data) // 188 - 40, 23):
        path.write_bytes(data[: 188 * block] + data[188 * (block + 7) :])
        read_damaged(path)


def test_a_cut_mp4_gives_every_whole_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", movflags="faststart")
    with av.open(str(path)) as container:
        packet = next(islice(container.demux(), 44, None))
    path.write_bytes(path.read_bytes()[: packet.pos + packet.size // 2])
    assert len(read_damaged(path)[0]) == 44


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_pauses_and_a_longer_sound_track_are_no_damage(tmp_path, name):
    milliseconds = [0, 40, 80, 900, 910, 2500, 2540, 2580, 4000, 4700]
    video = VideoFile(write_video(tmp_path / name, 10, milliseconds=milliseconds, sound=7))
    assert len(list(video)) == 10
    assert list(video.times) == pytest.approx(np.array(milliseconds) / 1000, abs=1e-3)


def test_frames_that_an_edit_list_hides_are_no_damage(tmp_path):
    path = write_video(tmp_path / "a.mp4", 40, milliseconds=list(range(-750, 1250, 50)))
    video = VideoFile(path)
    frames = list(video)
    assert len(frames) == 25 and looks_like(frames[0], frame_number(15)) and video.times[0] == 0


def test_joined_recordings_keep_their_sizes_and_time_goes_on(tmp_path):
    sizes = [(96, 128), (160, 90), (64, 64)]
    parts = [write_video(tmp_path / "part.ts", 12, size=size).read_bytes() for size in sizes]
    (tmp_path / "all.ts").write_bytes(b"".join(parts))
    video = VideoFile(tmp_path / "all.ts")
    assert [frame.shape[:2] for frame in video] == [size for size in sizes for _ in range(12)]
    assert list(video.times) == pytest.approx(np.arange(36) / 20, abs=1e-3)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_as_a_player_shows_them(tmp_path, turns, mirrored):
    path = write_video(tmp_path / "a.mp4", 3, prepare=lambda one: one.set_display_rotation(90 * turns, hflip=mirrored))
    wanted = np.rot90(frame_number(2), turns)
    assert looks_like(list(VideoFile(path))[-1], wanted[:, ::-1] if mirrored else wanted)


def test_files_without_frames_are_explained(tmp_path):
    (tmp_path / "text.flv").write_text("no video")
    with av.open(str(tmp_path / "sound.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        samples.sample_rate = 8000
        container.mux(stream.encode(samples))
    for name in ("text.flv", "sound.mkv"):
        with pytest.raises(DeployError, match=f"{name} is damaged, or"):
            VideoFile(tmp_path / name)


def test_pyav_is_imported_only_for_a_video():
    script = "import sys; from mqa_deploy import Detector, LiveSource; assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("name", "states_length"), [("a.webm", True), ("a.ts", True), ("a.flv", False)])
def test_a_file_at_a_url_is_fetched_once_and_gives_every_frame(tmp_path, name, states_length):
    data = write_video(tmp_path / name, 50, "libvpx-vp9" if name == "a.webm" else "libx264").read_bytes()
    with serving(data, states_length) as (address, requests), LiveSource(f"http://{address}/get?id=3") as source:
        assert len(list(islice(source, 200))) == 50 and len(requests) == 1


def test_an_mp4_whose_index_comes_last_is_read_from_a_simple_server(tmp_path):
    data = write_video(tmp_path / "a.mp4", 80, "mjpeg", size=(360, 480)).read_bytes()
    assert len(data) > 300_000  # more than FFmpeg's buffers hold
    with serving(data, login="me:s3cr3t") as (address, _), Detector(ONNX) as detect:
        assert len(list(detect.stream(f"http://me:s3cr3t@{address}/a.mp4?v=1"))) == 80
        with pytest.raises(DeployError, match="Could not open") as raised:
            VideoFile(f"http://me:wr0ng@{address}/a.mp4")
        assert "wr0ng" not in str(raised.value) and raised.value.__cause__ is None


def test_an_endless_stream_at_a_url_stays_live():
    jpeg = cv2.imencode(".jpg", frame_number(0))[1].tobytes()

    def parts():
        while True:
            yield b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)

    with serving(parts, False, content_type="multipart/x-mixed-replace;boundary=next") as (address, _):
        assert finite_video_at(f"http://{address}/cam.mjpg") is None
        with LiveSource(f"http://{address}/cam.mjpg") as camera:
            assert len(list(islice(camera, 5))) == 5
