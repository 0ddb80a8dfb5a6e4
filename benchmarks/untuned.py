"""The lead on work that nothing was tuned for, INT8 against INT8: `python -m benchmarks.untuned --data DIR`."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from ultralytics import YOLO

from benchmarks.common import WORK, Models, markdown, publish, scaled_up, with_swin_block
from benchmarks.peers import PAGE
from mqa_deploy import Detector
from mqa_deploy.checking.timing import medians
from mqa_deploy.datasets import load_dataset
from mqa_deploy.measure.profile import profile

FOLDER_SIZE = 5000


def race(models: Models, work: Any, same_input: bool = False, **options: Any) -> list[float]:
    """Ultralytics' export always runs on a square. With `same_input`, ours does too."""
    theirs = YOLO(models.theirs("int8"), task="detect")
    with Detector(models.ours("int8"), canvas=(models.imgsz, models.imgsz) if same_input else None) as ours:
        calls: dict[str, Any] = {"theirs": partial(theirs, work, verbose=False, **options)}
        calls["ours"] = partial(ours, work, **options)
        return list(medians(calls, rounds=8, calls=4).values())


def share_of_peak(models: Models) -> str:
    """Of the INT8 convolutions together, each with its activation and rounding, and of the whole network."""
    with Detector(models.ours("int8")) as detect:
        layers = profile(detect.backend, models.frame((models.imgsz, models.imgsz)), runs=7).layers
    if not any(layer.peak_share for layer in layers):
        return "not known, since OpenVINO runs it"
    shares = [
        sum(layer.ms * (layer.peak_share or 0) for layer in some) / sum(layer.ms for layer in some)
        for some in ([layer for layer in layers if layer.kind == "convolution int8"], layers)
    ]
    return f"{shares[0]:.0%} in its INT8 convolutions, and {shares[1]:.0%} in all"


def on_one_core(models: Models) -> list[float]:
    """In a process of its own, since thread pools size themselves when they start."""
    script = (
        "import sys, pathlib; from benchmarks.untuned import *; m = Models(pathlib.Path(sys.argv[1])); "
        "print(*race(m, m.frame(), same_input=True))"
    )
    done = subprocess.run(
        ["taskset", "-c", "0", sys.executable, "-c", script, models.data], capture_output=True, check=True
    )
    return [float(number) for number in done.stdout.split()[-2:]]


def over_a_folder(models: Models) -> list[float]:
    """Each tool's own command, start-up included, saving labels and no images."""
    folder, out = WORK / "folder", (WORK / "out").resolve()
    folder.mkdir(exist_ok=True)
    for index, image in enumerate(islice(cycle(load_dataset(models.coco).images), FOLDER_SIZE)):
        if not (link := folder / f"{index}.jpg").exists():
            link.symlink_to(image)
    programs = Path(sys.executable).parent
    settings = [f"model={models.theirs('int8')}", f"source={folder}", f"project={out}", "save=False", "save_txt=True"]
    commands: list[list[Any]] = [
        [programs / "yolo", "detect", "predict", *settings, "verbose=False", "exist_ok=True"],
        [
            programs / "mqa-deploy",
            "predict",
            models.ours("int8"),
            folder,
            "--save",
            out,
            "--overwrite",
            "--no-draw",
            "--format",
            "yolo",
        ],
    ]
    times = []
    for command in commands:
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True, env=os.environ)
        times.append(1000 * (time.perf_counter() - start) / FOLDER_SIZE)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    nano = Models(data)
    frame = nano.frame()
    small, medium = (Models(data, scaled_up(scale)) for scale in "sm")
    cases = {
        "4K frame": lambda: race(nano, nano.frame((2160, 3840))),
        "Portrait 720x1280 frame": lambda: race(nano, nano.frame((1280, 720))),
        "Crowded: conf 0.001, 300 boxes": lambda: race(nano, frame, conf=0.001),
        f"Command line, {FOLDER_SIZE:,} COCO images, each": lambda: over_a_folder(nano),
        "Same input: one core": lambda: on_one_core(nano),
        "Same input: 320 px": lambda: race(Models(data, imgsz=320), frame, same_input=True),
        "Same input: 1280 px": lambda: race(Models(data, imgsz=1280), frame, same_input=True),
        "Same input: a Swin block": lambda: race(Models(data, with_swin_block(data)), frame, same_input=True),
        "Same input: s scale, untrained": lambda: race(small, frame, same_input=True),
        "Same input: m scale, untrained": lambda: race(medium, frame, same_input=True),
    }
    rows = [
        [name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x"]
        for name, run in cases.items()
        for theirs, ours in [run()]
    ]
    table = markdown(["Work", "Ultralytics, ms", "mqa-deploy, ms", "Ratio"], rows)
    peaks = f"the n scale reaches {share_of_peak(nano)}.\nThe m scale reaches {share_of_peak(medium)}."
    publish(PAGE, "untuned", f"{table}\n\nOf one core's INT8 peak, {peaks}")


if __name__ == "__main__":
    main()
