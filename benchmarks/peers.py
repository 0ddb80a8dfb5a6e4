"""mqa-deploy against Ultralytics, frame in and boxes out, in one interleaved run: `make bench`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ultralytics import YOLO

from benchmarks.common import Models, machine, markdown, publish
from mqa_deploy import Detections, Detector
from mqa_deploy.build import build_engine
from mqa_deploy.checking.on_dataset import detect_all, truths_for
from mqa_deploy.checking.timing import medians
from mqa_deploy.datasets import Dataset, load_dataset
from mqa_deploy.measure.bench import first_result
from mqa_deploy.measure.plots import figure
from mqa_deploy.runtime.backends.cuda.driver import find_gpu
from mqa_deploy.runtime.tasks.coco_scores import score
from mqa_deploy.targets.tensorrt.library import NATIVE, find_library

PAGE = Path("docs/benchmarks.md")
SQUARE = (640, 640)
PEER, OURS = "Ultralytics OpenVINO INT8", "mqa-deploy cpu INT8"
START = "import sys, numpy, {0}; {0}.{1}(sys.argv[1]{2})(numpy.zeros((720, 1280, 3), 'uint8'){3})"


def their_detections(model: Any, dataset: Dataset) -> list[Detections]:
    results = (model(path, conf=0.001, verbose=False)[0].cpu() for path in dataset.images)
    names = tuple(model.names.values())
    return [
        Detections(r.boxes.xyxy.numpy(), r.boxes.conf.numpy(), r.boxes.cls.long().numpy(), names, r.orig_shape)
        for r in results
    ]


def frames_per_second(streams: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    rates: dict[str, list[float]] = {name: [] for name in streams}
    for name, stream in [*streams.items()] * rounds:
        start = time.perf_counter()
        rates[name].append(sum(1 for _ in stream()) / (time.perf_counter() - start))
    return {name: float(np.median(values)) for name, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    models = Models(parser.parse_args().data)
    frame, val = models.frame(), load_dataset(models.coco)
    their_kinds = {".pt": "pt", "ONNX": "onnx", "OpenVINO": "openvino", "OpenVINO INT8": "int8"}
    our_paths = {"ONNX": models.ours("onnx"), "cpu": models.ours("cpu"), "cpu INT8": models.ours("int8")}
    if find_gpu()[0] and find_library(NATIVE):
        their_kinds["TensorRT FP16"] = "engine"
        our_paths["TensorRT FP16"] = build_engine(models.ours("onnx"), precision="fp16").path
    theirs = {f"Ultralytics {name}": YOLO(models.theirs(kind), task="detect") for name, kind in their_kinds.items()}
    ours = {f"mqa-deploy {name}": Detector(path) for name, path in our_paths.items()}

    calls: dict[str, Callable[[], Any]] = {}
    for name, model in theirs.items():
        calls |= {name: partial(model, frame, verbose=False, rect=True)}
    calls["Ultralytics .pt square"] = partial(YOLO(models.theirs("pt")), frame, verbose=False, rect=False)
    for (name, detect), path in zip(ours.items(), our_paths.values(), strict=True):
        calls |= {name: partial(detect, frame), f"{name} square": partial(Detector(path, canvas=SQUARE), frame)}
    ms = medians(calls, rounds=20, calls=8)
    square = {name: ms.get(f"{name} square", ms[name]) for name in (*theirs, *ours)}

    video = models.video()
    ours[OURS].warmup(next(iter(video)).shape[:2])
    fps = frames_per_second(
        {PEER: partial(theirs[PEER], video.path, stream=True, verbose=False), OURS: partial(ours[OURS].stream, video)}
    )
    scripts = {
        PEER: (START.format("ultralytics", "YOLO", ", task='detect'", ", verbose=False"), str(models.theirs("int8"))),
        OURS: (START.format("mqa_deploy", "Detector", "", ""), str(models.ours("int8"))),
    }
    starts: Any = np.median([[first_result(*script) for script in scripts.values()] for _ in range(5)], axis=0)

    found = {name: their_detections(model, val) for name, model in theirs.items()}
    found |= {name: detect_all(detect, val, conf=0.001) for name, detect in ours.items()}
    truths = truths_for(val, found[OURS])
    maps = {name: 100 * score(detections, truths).map for name, detections in found.items()}

    rows = [
        [
            name,
            f"{maps[name]:.2f}",
            f"{ms[name]:.2f}",
            f"{ms[PEER] / ms[name]:.2f}x",
            f"{square[name]:.2f}",
            f"{square[PEER] / square[name]:.2f}x",
        ]
        for name in maps
    ]
    others = [
        [
            "Video file, frames per second, decoding included",
            f"{fps[PEER]:.0f}",
            f"{fps[OURS]:.0f}",
            f"{fps[OURS] / fps[PEER]:.2f}x",
        ],
        [
            "Process start to first result, s",
            *(f"{one:.2f}" for one in starts[:, 0]),
            f"{starts[0, 0] / starts[1, 0]:.2f}x",
        ],
        ["Peak memory, MiB", *(f"{one:.0f}" for one in starts[:, 1]), f"{starts[0, 1] / starts[1, 1]:.2f}x"],
    ]
    pairs = [
        [label, f"{ms[slow]:.2f}", f"{ms[fast]:.2f}", f"{ms[slow] / ms[fast]:.2f}x"]
        for label, slow, fast in (
            ("Float OpenVINO engines, ms", "Ultralytics OpenVINO", "mqa-deploy cpu"),
            ("ONNX files on ONNX Runtime, ms", "Ultralytics ONNX", "mqa-deploy ONNX"),
        )
    ]
    tables = [
        markdown(["Path", "mAP50-95", "Defaults, ms", "Ratio", "640x640 canvas, ms", "Ratio"], rows),
        markdown(["INT8 engines, unless stated", "Ultralytics", "mqa-deploy", "Ratio"], others + pairs),
        f"Measured on {machine()}.\n`mqa-deploy cpu` is {ours['mqa-deploy cpu'].manifest.precision}, and "
        f"`{OURS}` is {ours[OURS].description}.",
    ]
    publish(PAGE, "peers", "\n\n".join(tables))
    with figure(PAGE.with_name("peers.png"), (7, 3.6)) as axes:
        places = np.arange(len(maps))
        axes.bar_label(axes.barh(places - 0.2, [ms[name] for name in maps], 0.4, label="Default settings"), fmt="%.1f")
        axes.bar_label(
            axes.barh(places + 0.2, list(square.values()), 0.4, label="640x640 canvas", color="0.7"), fmt="%.1f"
        )
        axes.set_yticks(places, [f"{name} ({maps[name]:.1f} mAP)" for name in maps])
        axes.set(xlabel="ms from a 1280x720 frame to boxes", ylim=(len(maps) - 0.4, -0.6))
        axes.legend()


if __name__ == "__main__":
    main()
