"""The commands, as a user types them. `cli` starts a real process, and `command` runs in this one."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from mqa_deploy.core.onnx_files import read_manifest, write_manifest
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.media.video import VideoFile

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def photos(images, tmp_path):
    (tmp_path / "照片" / "sub").mkdir(parents=True)
    for image, name in zip(images, ("a.JPG", "sub/a.JPG", "[b].jpg"), strict=False):
        shutil.copy(image, tmp_path / "照片" / name)
    return tmp_path / "照片"


@pytest.fixture
def clip(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 240))
    for index in range(60):
        writer.write(draw_scene(np.random.default_rng(index // 20), 240, 320).image)
    writer.release()
    return tmp_path / "clip.avi"


@pytest.mark.slow
def test_the_bare_commands_name_their_outputs(rtx, cli, checkpoint, tmp_path):
    shutil.copy(checkpoint, tmp_path / "ckpt.pt")
    assert "Found 0 .onnx files" in cli("build-engine", status=1).stderr
    assert "Matches PyTorch: largest error" in cli("export", "ckpt.pt").stdout
    built = cli("build-engine", "--fp16").stdout
    assert "NOT run" in built and "loads only in TensorRT-RTX" in built
    cli("build-engine", "ckpt.pt", "--target", "CPU")
    assert {path.name for path in tmp_path.iterdir()} == {
        f"ckpt.{end}" for end in ("pt", "onnx", "engine", "engine.json", "cpu")
    }
    for name, state in (
        ("ckpt.pt", "not folded"),
        ("ckpt.onnx", "folded"),
        ("ckpt.engine", "folded"),
        ("ckpt.cpu", "folded"),
    ):
        cli("inspect", name, "--json", "facts.json")
        facts = json.loads((tmp_path / "facts.json").read_text())
        assert [(row["layer"], row["state"]) for row in facts["attention"][1:]] == [
            ("model.8", state),
            ("model.12", state),
        ]
    assert "would overwrite" in cli("inspect", "ckpt.engine", "--json", "ckpt.engine.json", status=1).stderr


def test_inspect_writes_the_facts_that_it_prints(command, cpu_engine, tmp_path):
    output = command("inspect", cpu_engine, "--json", "facts.json").stdout
    facts = json.loads((tmp_path / "facts.json").read_text())
    assert facts["kind"] == "cpu engine" and facts["attention"][-1]["state"] == "folded"
    assert "Attention in" in output and all(block["layer"] in output for block in facts["attention"])


def test_optimize_reports_each_pass(command, onnx_file, tmp_path):
    output = command("optimize", onnx_file, "-o", "out.onnx", "--target", "tensorrt").stdout
    assert "share partition" in output and "Declined" in output
    assert read_manifest(onnx.load(tmp_path / "out.onnx")) == read_manifest(onnx.load(onnx_file))
    assert "would overwrite" in command("optimize", "out.onnx", "-o", "./out.onnx", status=1).stderr


def test_predict_saves_images_and_every_format(command, cpu_engine, photos, tmp_path):
    for _ in range(2):  # the second run must not take the first one's output for input
        command(
            "predict",
            cpu_engine,
            photos,
            "--save",
            photos / "out",
            "--format",
            "json,coco,YOLO",
            "--classes",
            "Circle,2",
        )
    saved = sorted(path.relative_to(photos / "out").as_posix() for path in (photos / "out").rglob("*.*"))
    assert [name for name in saved if not name.startswith(".mqa-deploy")] == [
        "[b].jpg",
        "a.JPG",
        "coco.json",
        "detections.json",
        "sub/a.JPG",
        "yolo/[b].txt",
        "yolo/a.txt",
        "yolo/sub/a.txt",
    ]
    rows = [
        one for record in json.loads((photos / "out" / "detections.json").read_bytes()) for one in record["detections"]
    ]
    assert {row["class_name"] for row in rows} == {"circle", "triangle"}
    assert len(rows) == len(json.loads((photos / "out" / "coco.json").read_bytes()))
    assert (
        "would overwrite the input"
        in command("predict", cpu_engine, photos / "a.JPG", "--save", photos, status=1).stderr
    )


def test_a_corrupt_file_is_reported_and_the_rest_processed(cli, cpu_engine, photos):
    (photos / "broken.jpg").write_bytes((photos / "a.JPG").read_bytes()[:3000])
    (photos / "broken.mp4").write_bytes(b"not a video")
    done = cli("predict", cpu_engine, photos, "--json", status=1)
    assert len([json.loads(line) for line in done.stdout.splitlines()]) == 3
    assert "broken.jpg is damaged" in done.stderr and "broken.mp4 is damaged" in done.stderr


def test_class_names_stay_text(cli, command, onnx_file, data_yaml, photos, tmp_path):
    model, names = onnx.load(onnx_file), ("[/bold]圆", '$\\frac{"', "\x1b[2J")
    write_manifest(model, replace(read_manifest(model), names=names))
    onnx.save(model, tmp_path / "m.onnx")
    shown = command("predict", "m.onnx", photos).stdout + command("inspect", "m.onnx").stdout
    shown += command("val", "m.onnx", "--data", data_yaml.parent / "images" / "val", "--json", "r.json").stdout
    assert shown.count("[/bold]圆") >= 3 and "\x1b" not in shown
    assert r"\u5706" in cli("predict", "m.onnx", photos, env={"PYTHONIOENCODING": "cp1252"}).stdout
    assert tuple(row["name"] for row in json.loads((tmp_path / "r.json").read_bytes())["by_class"]) == names


def test_a_video_gives_a_video_and_json_lines(command, cpu_engine, clip, tmp_path):
    command("predict", cpu_engine, clip, "--save", "out")
    records = [json.loads(line) for line in (tmp_path / "out" / "clip.avi.jsonl").read_text().splitlines()]
    assert [record["frame"] for record in records] == list(range(60)) and all(one["detections"] for one in records)
    assert sum(1 for _ in VideoFile(tmp_path / "out" / "clip.avi.mp4")) == 60
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 3])
    assert "truncated" in command("predict", cpu_engine, clip, status=1).stderr


def test_the_example_app_counts_a_clip(cpu_engine, clip):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "count_objects.py", cpu_engine, clip], capture_output=True, text=True
    )
    first = draw_scene(np.random.default_rng(0), 240, 320).class_id
    counts = {
        name: int((first == index).sum())
        for index, name in enumerate(("circle", "square", "triangle"))
        if index in first
    }
    assert done.stdout.splitlines()[0] == f"frame 0: {counts}" and len(done.stdout.splitlines()) == 3


def test_val_scores_a_checkpoint_and_an_engine_alike(command, checkpoint, cpu_engine, data_yaml, tmp_path):
    reports = []
    for model in (checkpoint, cpu_engine):
        command("val", model, "--data", data_yaml, "--json", "report.json")
        reports.append(json.loads((tmp_path / "report.json").read_text()))
    assert (
        0.8 < reports[0]["map"] == pytest.approx(reports[1]["map"], abs=1e-3)
        and reports[0]["map"] <= reports[0]["map50"] <= 1
    )
    assert cv2.imread(str(tmp_path / "report-pr.png")) is not None


@pytest.mark.slow
def test_verify_passes_the_chain_and_places_a_planted_fault(
    command, checkpoint, onnx_file, cpu_engine, images, tmp_path
):
    assert command("verify", checkpoint, onnx_file, cpu_engine, "--data", images[0].parent).stdout.count("pass") == 2
    model = onnx.load(onnx_file)
    victim = next(
        node.input[1] for node in model.graph.node if node.op_type == "Conv" and "/model.12/proj" in node.name
    )
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == victim)
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * 0.7).tobytes()
    onnx.save(model, tmp_path / "bad.onnx")
    command("build-engine", "bad.onnx", "--target", "cpu", "--fp32")
    output = command("verify", checkpoint, "bad.onnx", "bad.cpu", "--data", images[0].parent, status=1).stdout
    assert output.count("FAIL") == output.count("First diverging layer: model.12") == 2
    assert len(list((tmp_path / "verify-output").rglob("*.jpg"))) == 8


@pytest.mark.slow
def test_bench(command, onnx_file, cpu_engine, tmp_path):
    command("bench", onnx_file, cpu_engine, "--frames", 20, "--json", "bench.json")
    for result in json.loads((tmp_path / "bench.json").read_text()):
        assert list(result["latency_ms"]) == ["total", "pre", "network", "post"] and result["peak_mib"] > 20
        assert all(0 < ranks["p50"] <= ranks["p95"] <= ranks["p99"] for ranks in result["latency_ms"].values())


def test_bench_of_one_model_on_an_image(command, images):
    output = command("bench", ONNX, "--image", images[0], "--frames", 10).stdout
    assert "network" in output and "Peak MiB" in output


def test_profile(command, onnx_file, cpu_engine, tmp_path):
    for model in (onnx_file, cpu_engine):
        command("profile", model, "--json", "profile.json")
        assert json.loads((tmp_path / "profile.json").read_text())["blocks"]["model.12"] > 0


def test_graft_heatmap_and_a_misspelt_training_setting(command, checkpoint, data_yaml, images, tmp_path):
    assert "base model's detections" in command("graft", checkpoint, "--at", "p3", "--window", 8, "-o", "g.pt").stdout
    command("heatmap", checkpoint, "g.pt", "--image", images[0])
    assert (tmp_path / "heatmap.jpg").exists()
    assert "not a valid" in command("train", "g.pt", "--data", data_yaml, "epoch=3", status=1).stderr


@pytest.mark.slow
def test_ablate_for_latency_only(command, checkpoint, data_yaml):
    output = command("ablate", checkpoint, "--latency-only", "--data", data_yaml, "--at", "p3", "--value", "4,7").stdout
    assert output.index("Objects at 256 px") < output.index("window 4")


def test_doctor_names_a_fix_for_each_thing_that_does_not_work(command):
    output = command("doctor").stdout
    assert "openvino 20" in output
    for line in output.splitlines():
        if "  no  " in line:
            assert f"{line.split('  ')[0].strip()}: " in output


def test_a_full_disk_leaves_the_earlier_artefact(cli, onnx_file, cpu_engine, tmp_path):
    earlier = shutil.copy(onnx_file, tmp_path / "out.onnx").read_bytes()

    def little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "Could not write" in cli("optimize", onnx_file, "-o", "out.onnx", status=1, preexec_fn=little_room).stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]
