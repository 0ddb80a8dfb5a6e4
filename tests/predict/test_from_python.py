"""`predict` as a library function."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

from mqa_deploy import DeployError
from mqa_deploy.demo import ONNX
from mqa_deploy.jobs.predict import predict, ray_cluster, ray_job, ray_worker
from tests.cli.in_process import run_command
from tests.support.outputs import json_lines, put
from tests.support.videos import frame_number, write_video


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_records_and_bad_inputs_reach_the_callbacks_and_nothing_is_printed(capfd):
    put("in/a.png")
    Path("in/broken.png").write_text("not an image")
    Path("in/b.heic").touch()
    video = write_video(Path("in/cut.flv"), 30)
    video.write_bytes(video.read_bytes()[:-2000])
    records, errors, steps = [], [], []
    done = predict(str(ONNX), "in", save="out", on_record=records.append, on_error=errors.append, progress=steps.append)
    saved = json.loads(Path("out/detections.json").read_text()) + json_lines(Path("out/cut.flv.jsonl").read_text())
    assert records == saved and done.images == len(records) == len(steps) and done.folder == Path("out")
    assert done.objects == sum(len(record["detections"]) for record in records) > 0
    assert (len(done.errors), len(done.skipped)) == (2, 1) and list(map(str, errors)) == done.errors + done.skipped
    assert capfd.readouterr() == ("", "")


def test_options_take_one_value_or_several():
    put("a.png")
    put("b.png", 1)
    everything = predict(ONNX, Path("a.png"))
    by_index = predict(ONNX, (name for name in ("a.png", Path("b.png"))), classes=0, save="out", formats="yolo")
    by_name = predict(ONNX, ["a.png", "b.png"], classes=["circle"])
    assert (everything.images, by_index.images) == (1, 2) and by_index.objects == by_name.objects
    assert Path("out/yolo/b.txt").exists() and predict(ONNX, "a.png", max_det=1).capped == 1


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ([], {}, "no sources"),
        ("a.png", {"formats": "xml", "save": "out"}, "expected some of json"),
        ("a.png", {"formats": "coco"}, "with --save"),
        (["a.png", 0], {}, "Give it alone"),
        (0, {"save": "out"}, "a source that has an end"),
        ("a.mkv", {"ray": True}, "images only"),
    ],
)
def test_what_cannot_work_is_refused(sources, options, cause):
    put("a.png")
    write_video("a.mkv", 1)
    with pytest.raises(DeployError, match=cause):
        predict(ONNX, sources, **options)


def test_a_stopped_call_says_how_far_it_got_and_the_command_resumes_it():
    def fail(record):
        raise RuntimeError("the caller's own")

    for name in "abc":
        put(f"in/{name}.png")
    stops = []
    with pytest.raises(RuntimeError, match="the caller's own"):
        predict(ONNX, "in", save="out", on_record=fail, on_stop=stops.append)
    assert [so_far.how_far for so_far in stops] == ["1 of 3 images"]
    assert "in 2 image(s)" in run_command("predict", ONNX, "in", "--save", "out", "--resume").stdout


def test_a_live_source_runs_until_it_is_interrupted(monkeypatch):
    camera = SimpleNamespace(
        isOpened=lambda: True, get=lambda _: 30, read=lambda: (True, frame_number(0)), release=lambda: None
    )
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: camera)

    def stop_at_the_third(record):
        if record["frame"] == 2:
            raise KeyboardInterrupt

    done = predict(ONNX, 0, on_record=stop_at_the_third)
    assert done.is_live and done.images == 3 and done.objects > 0


@pytest.fixture
def ray_in_this_process(monkeypatch):
    """A real worker and real Parquet files, with no cluster."""
    pyarrow, ray = pytest.importorskip("pyarrow"), pytest.importorskip("ray")
    monkeypatch.setattr(ray, "get", lambda files: files)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(was_current_actor_reconstructed=False))

    @contextmanager
    def detecting(model, paths, address, options):
        worker = ray_worker.Worker([{model.name: model.read_bytes()}], options)
        yield (worker(pyarrow.table({"path": [path]})) for path in paths)

    monkeypatch.setattr(ray_job, "_detecting", detecting)


def test_a_ray_job_gives_the_records_of_a_run_without_it(ray_in_this_process, tmp_path):
    put("in/a.png")
    assert cv2.imwritemulti("in/b.tif", [frame_number(10), 0 * frame_number(20)])
    Path("in/c.png").write_text("not an image")
    expected, records, errors = [], [], []
    here = predict(ONNX, tmp_path / "in", on_record=expected.append)
    done = predict(ONNX, "in", ray=True, on_record=records.append, on_error=errors.append)
    assert records == expected and done.errors == here.errors == list(map(str, errors))
    assert (done.folder, done.images, done.objects) == (Path("detections"), 4, here.objects)
    resumed = predict(ONNX, "in", ray=True, resume=True, on_record=records.append)
    assert records == expected and (resumed.how_far, resumed.objects) == ("3 of 3 files", here.objects)


@pytest.mark.parametrize("address", [None, "local"])
def test_ray_is_only_ever_started_privately(address, monkeypatch):
    ray = pytest.importorskip("ray")
    from ray._private import node, ray_constants

    def settings():
        variable = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        return variable, ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server

    before, at_start = settings(), []
    monkeypatch.setattr(ray, "init", lambda *_, **__: at_start.append(settings()))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with ray_cluster.connected(address):
        assert at_start == [("0", False, ray_cluster._do_nothing)] and settings() == before
