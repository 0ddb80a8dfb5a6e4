"""What each optimiser pass gains, at 640x640: `python -m benchmarks.passes --data DIR`."""

import argparse
import io
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxslim
import openvino as ov
import torch

from benchmarks.common import WORK, Models, machine, markdown, publish, scaled_up
from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.build.precision.fp16 import to_fp16
from mqa_deploy.checking.timing import medians
from mqa_deploy.core.progress import silent
from mqa_deploy.core.targets import TARGETS
from mqa_deploy.export import export
from mqa_deploy.graph_opt import optimize, rewrite
from mqa_deploy.graph_opt.pipeline import example_feeds
from mqa_deploy.models.graft import Plan, graft
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import open_session
from mqa_deploy.targets.tensorrt.builder import Builder

PAGE = Path("docs/optimiser.md")


def runner(model: onnx.ModelProto, target: str) -> Callable[[], Any]:
    (feed,) = example_feeds(model)
    if target == "onnxruntime":
        return partial(open_session(model.SerializeToString(), DeviceOptions()).run, None, feed)
    request = ov.compile_model(ov.convert_model(io.BytesIO(model.SerializeToString())), "CPU").create_infer_request()
    return partial(request.infer, feed, share_inputs=True, share_outputs=True)


def kernels(model: onnx.ModelProto) -> tuple[int, float, int]:
    """Kernels, megabytes moved and fused attentions of a real FP16 engine for SM 86."""
    half = to_fp16(model, example_feeds(model)).model
    (built,) = Builder(TensorRTOptions(sm=86)).build(half, [], "fp16", (), silent).kernels
    return len(built), sum(kernel.bytes_moved for kernel in built) / 1e6, sum(kernel.is_attention for kernel in built)


def unoptimised(models: Models) -> onnx.ModelProto:
    return export(models.checkpoint, WORK / "plain.onnx", code=[models.code], imgsz=(640, 640), optimize=False).model


def whole_models(data: Path) -> str:
    swin = graft(
        data / "checkpoints/yolo26n.pt", WORK / "swin.pt", Plan(("p4", "p5"), (7,), "window", "insert", shift=True)
    )[0]
    rows = []
    for name, source in {"yolo26n-mqa": None, "yolo26s-mqa": scaled_up("s"), "yolo26n, shifted Swin": swin}.items():
        models = Models(data, source)
        plain, theirs = unoptimised(models), onnx.load(models.theirs("onnx"))
        row = [name] + ["{} / {:.0f} / {}".format(*kernels(one)) for one in (theirs, optimize(plain, "tensorrt").model)]
        for target in ("cpu", "onnxruntime"):
            ms = medians({"off": runner(plain, target), "on": runner(optimize(plain, target).model, target)}, calls=4)
            row.append(f"{ms['off'] / ms['on']:.2f}x")
        rows.append(row)
    return markdown(["Model", "TensorRT: Ultralytics' export", "TensorRT: ours", "cpu", "onnxruntime"], rows)


def each_pass(plain: onnx.ModelProto) -> str:
    passes_by_target = {target.name: target.module("passes").PASSES for target in reversed(TARGETS)}
    gains: dict[str, dict[str, str]] = {}
    for target, passes in passes_by_target.items():
        complete, reports = rewrite(plain, passes)
        names = dict.fromkeys(report.name for report in reports if report.fired)
        without = {name: rewrite(plain, [one for one in passes if one.name != name])[0] for name in names}
        if target == "tensorrt":
            base = np.array(kernels(complete))
            texts = {
                name: "{:+.0f} kernels, {:+.1f} MB".format(*(kernels(one) - base)) for name, one in without.items()
            }
        else:
            ms = medians(
                {name: runner(one, target) for name, one in {"": complete, **without}.items()}, rounds=25, calls=3
            )
            texts = {name: f"{ms[name] / ms[''] - 1:+.1%}" for name in without}
        for name, text in texts.items():
            gains.setdefault(name, {})[target] = text
    return markdown(
        ["Without", *passes_by_target],
        [[name, *(row.get(target, "") for target in passes_by_target)] for name, row in gains.items()],
    )


def one_block(code: Path) -> str:
    rows = []
    for channels, side in ((128, 40), (256, 20)):
        block, buffer = runpy.run_path(str(code))["MobileMQA"](channels, channels).eval(), io.BytesIO()
        torch.onnx.export(block, (torch.zeros(1, channels, side, side),), buffer, dynamo=False, opset_version=17)  # type: ignore[arg-type]
        slim, row = onnxslim.slim(onnx.load_from_string(buffer.getvalue())), [f"{channels} x {side} x {side}"]
        for target in ("cpu", "onnxruntime"):
            ms = medians({"slim": runner(slim, target), "ours": runner(optimize(slim, target).model, target)}, calls=50)
            row.append(f"{ms['slim']:.2f} to {ms['ours']:.2f} ms, {ms['slim'] / ms['ours']:.2f}x")
        rows.append(row)
    return markdown(["Map", "cpu", "onnxruntime"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    models = Models(data)
    publish(PAGE, "block", one_block(models.code))
    publish(PAGE, "models", f"{whole_models(data)}\n\nTimed on {machine()}.")
    publish(PAGE, "passes", each_pass(unoptimised(models)))


if __name__ == "__main__":
    main()
