"""mAP at each precision, built from the calibration images alone: `python -m benchmarks.accuracy --data DIR`."""

import argparse
from pathlib import Path
from typing import NamedTuple, get_args

import onnx

from benchmarks.common import WORK, markdown, publish
from benchmarks.scoring import Scorer
from mqa_deploy.build import TensorRTOptions, build_engine
from mqa_deploy.build.precision.fp16 import simulate_fp16
from mqa_deploy.core.manifest import Head
from mqa_deploy.core.onnx_files import save_onnx
from mqa_deploy.export import export
from mqa_deploy.runtime.media.video import VideoFile
from mqa_deploy.runtime.media.writing import write_image
from mqa_deploy.targets.tensorrt.engine_file import TensorRTEngine


class Variant(NamedTuple):
    target: str
    precision: str | None
    calibration: str | None = None


VARIANTS = (
    Variant("tensorrt", "fp16"),
    Variant("cpu", None),
    Variant("cpu", "int8", "COCO"),
    Variant("tensorrt", "int8", "COCO"),
)
ONE_CAMERA = Variant("cpu", "int8", "one camera")


def rows_for(data: Path, name: str, head: Head) -> list[list[str]]:
    folder = WORK / f"accuracy-{Path(name).stem}-{head}"
    model = folder / "fp32.onnx"
    export(data / "checkpoints" / name, model, code=[data / "checkpoints/user_blocks.py"], head=head)
    scorer = Scorer(model, data)
    rows = [[name, head, "FP32 ONNX", f"{scorer.fp32_map:.2f}", "", "", ""]]
    for variant in (*VARIANTS, ONE_CAMERA) if head == "nms" else VARIANTS:
        runnable, label, share = build(model, variant, data)
        result = scorer.score(runnable)
        rows.append(["", "", label, f"{result.map:.2f}", f"{result.change:+.2f}", f"{result.drift:.3f}", share])
        print(rows[-1], flush=True)
    return rows


def build(model: Path, variant: Variant, data: Path) -> tuple[Path, str, str]:
    """A file that runs here, its label, and the share of its arithmetic that is INT8."""
    stem = "-".join(map(str, variant))
    is_cpu, graph = variant.target == "cpu", model.with_name(f"{stem}.onnx")
    images = {None: None, "COCO": data / "data/coco/images/calib", "one camera": camera_frames(data)}
    built = build_engine(
        model,
        model.with_name(stem + (".cpu" if is_cpu else ".engine")),
        target=variant.target,
        precision=variant.precision,
        data=images[variant.calibration],
        tensorrt=TensorRTOptions(sm=None if is_cpu else 86),
        save_onnx=graph,
    )
    save_onnx(simulate_fp16(onnx.load(graph)), graph)
    record, share = built.manifest.build, ""
    if record.int8:
        share = f"{record.int8.share if is_cpu else TensorRTEngine.load(built.path).record.precision_share:.1%}"
    label = f"{'cpu engine' if is_cpu else 'TensorRT graph'}, {built.manifest.precision}"
    if variant is ONE_CAMERA:
        label += ", from one camera"
    return built.path if built.was_run else graph, label, share


def camera_frames(data: Path) -> Path:
    """Every eleventh frame of a fixed indoor camera."""
    folder = WORK / "one-camera"
    if not folder.exists():
        for number, frame in enumerate(VideoFile(data / "data/video/one-by-one-person-detection.mp4"), 1):
            if number % 11 == 0:
                write_image(folder / f"{number}.jpg", frame)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    rows = [
        row
        for name in ("yolo26n.pt", "yolo26n-mqa.pt")
        for head in get_args(Head)
        for row in rows_for(data, name, head)
    ]
    header = ["Checkpoint", "Head", "Artefact", "mAP50-95", "Change", "Score drift", "INT8 share"]
    publish(Path("docs/accuracy.md"), "accuracy", markdown(header, rows))


if __name__ == "__main__":
    main()
