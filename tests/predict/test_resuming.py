"""However a job is stopped, what it finished is valid, and --resume ends with the files of an unbroken run."""

import json
import re
import resource
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import av
import pytest
from PIL import Image

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo import ONNX
from mqa_deploy.jobs.predict.growing import JsonLines
from tests.support.outputs import contents, json_lines, put
from tests.support.videos import frame_number, write_video

FORMATS = ("--format", "json,coco,yolo")
TOTAL = 90


def make_input(kind):
    if kind == "video":
        return write_video("clip.mkv", TOTAL)
    for index in range(TOTAL):
        put(f"in/{index}.jpg", index)
    return "in"


def start(*arguments, **options):
    """The pipe holds few results, so the job cannot end before the test has stopped it."""
    command = [sys.executable, "-m", "mqa_deploy", "predict", ONNX, *arguments, "--save", "out", "--json"]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0, pipesize=4096, **options
    )


def stop_ignoring_signals():
    """The tests inherit "ignore" for SIGINT as a shell's background job, and for SIGHUP under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def saved_records(kind):
    if kind == "video":
        return json_lines(Path("out/clip.mkv.jsonl").read_text())
    json.loads(Path("out/coco.json").read_text())
    return json.loads(Path("out/detections.json").read_text())


def frames_in(path):
    with av.open(path) as container:
        return sum(1 for _ in container.decode(video=0))


def assert_resumes(predict, source, finished, redone=0):
    new = json_lines(predict(source, *FORMATS, "--save", "out", "--json", "--resume").stdout)
    assert TOTAL - finished <= len(new) <= TOTAL - finished + redone
    predict(source, *FORMATS, "--save", "unbroken")
    assert_same_files("out", "unbroken")


def assert_same_files(folder, reference):
    found, wanted = contents(folder), contents(reference)
    assert sorted(found) == sorted(wanted)
    for name in wanted:
        if name.endswith(".mp4"):  # drawn again from rounded records
            assert frames_in(f"{folder}/{name}") == frames_in(f"{reference}/{name}")
        else:
            assert found[name] == wanted[name], name


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "stop"),
    [
        ("images", "SIGKILL"),
        ("video", "SIGTERM"),
        *(slow("images", stop) for stop in ("SIGINT", "SIGTERM", "SIGHUP", "closed pipe")),
        *(slow("video", stop) for stop in ("SIGINT", "SIGHUP", "SIGKILL", "closed pipe")),
    ],
)
def test_a_stopped_job_keeps_its_results_and_resumes(predict, kind, stop):
    source = make_input(kind)
    with start(source, *FORMATS, preexec_fn=stop_ignoring_signals) as process:
        printed = [json.loads(process.stdout.readline()) for _ in range(20)]
        if stop == "closed pipe":
            process.stdout.close()
        else:
            process.send_signal(getattr(signal, stop))
            process.stdout.read()
        errors = process.stderr.read().decode()
    records = saved_records(kind)
    assert process.returncode != 0 and "Traceback" not in errors and records[:20] == printed and len(records) < TOTAL
    if stop != "SIGKILL":
        told = int(re.search(r"Stopped after .*?(\d+) (of 90 images|frames).*--resume", errors)[1])
        assert len(records) - 1 <= told <= len(records)
        assert kind != "video" or frames_in("out/clip.mkv.mp4") >= len(records)
    assert_resumes(predict, source, len(records), redone=1)


@pytest.mark.parametrize(("kind", "limit"), [("images", 15_000), slow("video", 12_000), slow("video", 25_000)])
def test_a_full_disk_keeps_the_results(predict, kind, limit):
    source = make_input(kind)
    with start(
        source, *FORMATS, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    ) as process:
        printed, errors = (data.decode() for data in process.communicate())
    assert process.returncode == 1 and "Stopped after" in errors and "Could not write" in errors
    assert saved_records(kind) == json_lines(printed) != []
    assert not Path("out/clip.mkv.mp4").exists() or frames_in("out/clip.mkv.mp4") > 0
    assert_resumes(predict, source, len(saved_records(kind)))


@pytest.mark.parametrize("stops", [range(1, 40, 8), slow(range(1, 40))], ids=["some writes", "every write"])
def test_a_stop_after_any_write_can_be_resumed(predict, monkeypatch, stops):
    put("in/a.png")
    pages = [Image.fromarray(frame_number(index)) for index in (10, 20)]
    pages[0].save("in/b.tif", save_all=True, append_images=pages[1:])
    write_video("in/c.mkv", 2)
    write_video("in/d.mp4", 2)
    detector = Detector(ONNX)  # opened once, for speed
    monkeypatch.setattr("mqa_deploy.jobs.predict.job.Detector", lambda *_, **__: nullcontext(detector))
    predict("in", *FORMATS, "--save", "unbroken")
    append, writes_left = JsonLines._append, 0

    def append_and_stop(self, data):
        nonlocal writes_left
        append(self, data)
        if data:
            writes_left -= 1
            if writes_left == 0:
                raise KeyboardInterrupt

    monkeypatch.setattr(JsonLines, "_append", append_and_stop)
    for writes in stops:
        writes_left = writes
        predict("in", *FORMATS, "--save", f"out{writes}", status=130)
        for path in Path(f"out{writes}").glob("*.json"):
            json.loads(path.read_text())
        predict("in", *FORMATS, "--save", f"out{writes}", "--resume")
        assert_same_files(f"out{writes}", "unbroken")


def test_resume_does_what_is_new_changed_or_was_unreadable(predict):
    def resume(status=0):
        done = predict("in", "--save", "out", "--json", "--resume", status=status)
        return [Path(record["path"]).name for record in json_lines(done.stdout)]

    for name in "abc":
        put(f"in/{name}.png")
    Path("in/a.png").write_text("not copied yet")
    write_video("in/v.mkv", 2)
    assert resume(status=1) == ["b.png", "c.png", "v.mkv", "v.mkv"]
    put("in/a.png")
    assert resume() == ["a.png"] and resume() == []
    Path("in/b.png").unlink()
    put("in/a.png", 5)
    write_video("in/v.mkv", 3)
    assert resume() == ["a.png", "v.mkv", "v.mkv", "v.mkv"] and resume() == []
    saved = json.loads(Path("out/detections.json").read_text())
    assert [record["path"] for record in saved] == ["in/b.png", "in/c.png", "in/a.png"]
    with pytest.raises(DeployError, match="earlier run had --format json"):
        predict("in", "--save", "out", "--format", "coco", "--resume")


def test_resume_draws_a_deleted_copy_again(predict):
    put("in/a.png")
    put("in/b.png", 1)
    pages = [Image.fromarray(frame_number(index)) for index in (10, 20)]
    pages[0].save("in/c.tif", save_all=True, append_images=pages[1:])
    write_video("in/d.mp4", 2)
    for folder in ("unbroken", "out"):
        predict("in", *FORMATS, "--save", folder)
    for name in ("a.png", "c-page1.tif", "d.mp4"):
        Path("out", name).unlink()
    assert predict("in", *FORMATS, "--save", "out", "--json", "--resume").stdout == ""
    assert_same_files("out", "unbroken")
    predict("in", *FORMATS, "--save", "out")  # the new copies are the job's own


def test_nohup_is_respected(predict):
    with start(make_input("video"), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert process.returncode == 0 and len(saved_records("video")) == TOTAL
