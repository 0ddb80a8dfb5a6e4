"""What predict reads, and what it saves and says about it."""

import json
import os
import resource
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo import ONNX
from mqa_deploy.jobs.predict.h264 import H264Writer
from mqa_deploy.runtime.media.video import VideoFile
from tests.support.outputs import contents, json_lines, put
from tests.support.videos import frame_number, write_video
from tests.support.web_server import serving


def test_coco_ids_are_numbers_only_where_no_two_images_share_one(predict):
    for name in ("7.png", "007.png", "8.png", "8.jpg", "day/9.png", "night/9.png", "0012.png", "x.png"):
        put(f"in/{name}")
    predict("in", "--save", "out", "--format", "coco")
    ids = {row["image_id"] for row in json.loads(Path("out/coco.json").read_text())}
    assert ids == {"7.png", "007.png", "8.png", "8.jpg", "day/9.png", "night/9.png", 12, "x.png"}


def test_every_page_has_its_own_results(predict):
    images = [frame_number(10 * page) for page in range(3)]
    assert cv2.imwritemulti("5.tif", images)
    pages = [Image.fromarray(image) for image in images]
    pages[0].save("loop.gif", save_all=True, append_images=pages[1:2])
    predict("5.tif", "loop.gif", "--save", "out", "--format", "json,coco,yolo")
    records = json.loads(Path("out/detections.json").read_text())
    assert [(one["path"], one["page"]) for one in records[2:]] == [("5.tif", 2), ("loop.gif", 0), ("loop.gif", 1)]
    with Detector(ONNX) as detect:
        assert [one["detections"] for one in records[:3]] == [one.to_dict()["detections"] for one in detect(images)]
    assert {"5-page2.tif", "loop-page1.gif.jpg", "yolo/5-page0.txt"} < set(contents("out"))
    assert {row["image_id"] for row in json.loads(Path("out/coco.json").read_text())} >= {f"5.tif/{n}" for n in "012"}


def test_bits_gives_the_depth_of_single_and_paged_files(predict):
    put("eight.png")
    eight = frame_number(0).astype(np.uint16)
    eleven = eight << 3 | eight >> 5
    assert cv2.imwrite("eleven.png", eleven) and cv2.imwritemulti("eleven.tif", [eleven, eleven])
    records = json_lines(predict("eight.png", "eleven.png", "eleven.tif", "--bits", 11, "--json").stdout)
    assert records[0]["detections"] and [one["detections"] for one in records] == [records[0]["detections"]] * 4


def test_odd_names_are_files(predict):
    names = ["yes ! no.png", "3", os.fsdecode(b"caf\xe9.png")]
    put("a.png")
    for name in names:
        os.link("a.png", name)
    write_video("a.mkv", 2)
    os.rename("a.mkv", video := os.fsdecode(b"50%d \xff: go ! go.mkv"))  # noqa: PTH104
    for _ in range(2):
        predict(*names, video, "--save", "out")
    assert [record["path"] for record in json.loads(Path("out/detections.json").read_text())] == names
    assert len(list(VideoFile(f"out/{video}.mp4"))) == 2


def test_a_folders_media_are_read_or_reported(predict):
    for name, codec in (("a.MTS", "libx264"), ("b.flv", "flv"), ("c.3gp", "mpeg4")):
        write_video(name, 2, codec)
    Path("d.HEIC").touch()
    done = predict(".", "--json", status=1)
    assert len(json_lines(done.stdout)) == 6 and "Skipped 1 .heic file(s), such as d.HEIC" in done.stderr


def test_reaching_max_det_is_said(predict):
    put("a.png")
    found = len(json_lines(predict("a.png", "--json").stdout)[0]["detections"])
    assert f"a.png reached --max-det {found}" in predict("a.png", "--max-det", found).stderr
    assert "--max-det" not in predict("a.png", "--max-det", found + 1).stderr
    assert "In all, 4 images or frames" in predict("a.png", write_video("a.mp4", 3), "--max-det", 1).stderr


def test_a_damaged_video_keeps_its_results_and_fails_again_on_resume(predict):
    path = write_video(Path("a.flv"), 30)
    path.write_bytes(path.read_bytes()[:-2000])
    for more in ([], ["--resume"]):
        assert "truncated or damaged" in predict(path, "--save", "out", *more, status=1).stderr
        assert 15 < len(json_lines(Path("out/a.flv.jsonl").read_text())) == len(list(VideoFile("out/a.flv.mp4"))) < 30


def test_the_saved_video_is_h264_with_the_sources_timing_and_shape(predict):
    def wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.pix_fmt = "yuv444p"  # allows odd sizes

    milliseconds = [0, 10, 500, 530, 3000, 3100]
    write_video("a.mkv", 6, size=(97, 131), milliseconds=milliseconds, prepare=wide_pixels)
    predict("a.mkv", "--save", "out")
    seconds = [one / 1000 for one in milliseconds]
    assert [record["time"] for record in json_lines(Path("out/a.mkv.jsonl").read_text())] == seconds
    with av.open("out/a.mkv.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.name, stream.pix_fmt, stream.height, stream.width, stream.frames) == (
            "h264",
            "yuv420p",
            98,
            132,
            6,
        )
        assert stream.sample_aspect_ratio == Fraction(4, 3)
        assert [frame.time for frame in container.decode(stream)] == pytest.approx(seconds)


def test_a_frame_of_another_size_is_fitted_and_keeps_its_colour(tmp_path):
    colour = (30, 60, 220)
    with H264Writer(tmp_path / "a.mp4", 10) as writer:
        writer.write(np.full((80, 160, 3), colour, np.uint8), 0)
        writer.write(np.full((200, 100, 3), colour, np.uint8), 0.1)
    _, fitted = VideoFile(tmp_path / "a.mp4")
    assert fitted.shape == (80, 160, 3) and fitted[:, :56].max() < 8 and fitted[:, 104:].max() < 8
    assert np.abs(fitted[:, 66:94].astype(int) - colour).max() < 8


@pytest.mark.parametrize(
    "missing_bytes", [3000, pytest.param(50, marks=pytest.mark.slow), pytest.param(30_000, marks=pytest.mark.slow)]
)
def test_a_video_that_fills_the_disk_plays_to_its_last_whole_fragment(tmp_path, missing_bytes):
    script = """
import pathlib, sys
from mqa_deploy.jobs.predict.h264 import H264Writer
from tests.support.videos import frame_number
with H264Writer(pathlib.Path(sys.argv[1]), 20) as writer:
    for index in range(170):
        writer.write(frame_number(index), index / 20)
"""
    path = tmp_path / "a.mp4"
    command, root = [sys.executable, "-c", script, path], Path(__file__).parents[2]
    subprocess.run(command, cwd=root, check=True)
    limit = (path.stat().st_size - missing_bytes,) * 2
    done = subprocess.run(
        command, cwd=root, capture_output=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    video = VideoFile(path)
    assert b"Could not write" in done.stderr and len(list(video)) >= 60
    video.check_complete()


def test_a_file_at_a_url_is_saved_without_its_secrets(predict):
    data = write_video(Path("a.mkv"), 12).read_bytes()
    with serving(data) as (address, requests):
        predict(f"http://me:s3cr3t@{address}/clips/my%20day.mkv?token=s3cr3t", "--save", "out")
    assert len(requests) == 1 and len(json_lines(Path("out/my day.mkv.jsonl").read_text())) == 12
    assert not any(b"s3cr3t" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    with serving(data[: len(data) // 2]) as (address, _):
        assert "truncated" in predict(f"http://{address}/a.mkv", status=1).stderr


def test_resume_needs_a_folder(predict):
    with pytest.raises(DeployError, match="Add --save"):
        predict(".", "--resume")
