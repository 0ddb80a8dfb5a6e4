"""mAP at each precision, built from the calibration pictures alone: `python -m benchmarks.accuracy --data DIR`."""

import argparse
import time
from pathlib import Path

import onnx

from benchmarks.common import WORK, markdown, publish
from mqa_deploy import Detector
from mqa_deploy.build import TensorRTOptions, build_engine
from mqa_deploy.engine.fp16 import simulate_fp16
from mqa_deploy.export import export
from mqa_deploy.measure.accuracy import VAL_OPTIONS, detect_all, score, truths_for
from mqa_deploy.measure.agreement import Tolerance, agree
from mqa_deploy.measure.dataset import load_dataset
from mqa_deploy.onnx_files import save_onnx

VARIANTS = (("tensorrt", "fp16"), ("cpu", None), ("cpu", "int8"), ("tensorrt", "int8"))


def rows_for(data: Path, name: str, head: str) -> list[list[str]]:
    val, calibration = load_dataset(data / "data/coco/coco.yaml"), data / "data/coco/images/calib"
    code, graph = [data / "checkpoints/user_blocks.py"], WORK / "graph.onnx"
    model = export(data / "checkpoints" / name, WORK / "accuracy.onnx", code=code, head=head).path or Path()  # type: ignore[arg-type]
    expected = detect_all(Detector(model), val, **VAL_OPTIONS)
    truths = truths_for(val, expected)
    base = 100 * score(expected, truths).map
    rows = [[name, head, "FP32 ONNX", f"{base:.2f}", "", "", "", ""]]
    for target, precision in VARIANTS:
        start, options = time.perf_counter(), TensorRTOptions(sm=86 if target == "tensorrt" else None)
        pictures = calibration if precision == "int8" else None
        built = build_engine(
            model, target=target, precision=precision, data=pictures, tensorrt=options, save_onnx=graph
        )
        seconds, build = time.perf_counter() - start, built.manifest.build
        save_onnx(simulate_fp16(onnx.load(graph)), graph)
        found = detect_all(Detector(built.path if built.was_run else graph), val, **VAL_OPTIONS)
        result, drift = 100 * score(found, truths).map, agree(expected, found, Tolerance(iou=0.5)).drift()[0]
        share = f"{build.get('precision_share', build['int8']['share']):.1%}" if precision == "int8" else ""
        label = f"{'cpu engine' if target == 'cpu' else 'TensorRT graph'}, {built.manifest.precision}"
        rows.append(["", "", label, f"{result:.2f}", f"{result - base:+.2f}", f"{drift:.3f}", share, f"{seconds:.0f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    rows = [
        row
        for name in ("yolo26n.pt", "yolo26n-mqa.pt")
        for head in ("nms", "nms-free")
        for row in rows_for(data, name, head)
    ]
    header = ["Checkpoint", "Head", "Artefact", "mAP50-95", "Change", "Score drift", "INT8 share", "Build, s"]
    publish(Path("docs/accuracy.md"), "accuracy", markdown(header, rows))


if __name__ == "__main__":
    main()
