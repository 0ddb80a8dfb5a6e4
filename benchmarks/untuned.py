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

from benchmarks.common import WORK, Models, markdown, publish, scaled_up
from benchmarks.peers import PAGE
from mqa_deploy import Detector
from mqa_deploy.checking.timing import medians
from mqa_deploy.datasets import load_dataset

FOLDER_SIZE = 5000


def race(models: Models, work: Any, kind: str = "int8", batch: int = 1, **options: Any) -> list[float]:
    theirs = YOLO(models.theirs("int8" if kind == "int8" else "openvino", batch), task="detect")
    with Detector(models.ours(kind, batch)) as ours:
        calls: dict[str, Any] = {"theirs": partial(theirs, work, verbose=False, **options)}
        calls["ours"] = partial(ours, work, **options)
        return list(medians(calls, rounds=8, calls=4).values())


def on_one_core(models: Models) -> list[float]:
    """In a process of its own, since thread pools size themselves when they start."""
    script = (
        "import sys, pathlib; from benchmarks.untuned import *; m = Models(pathlib.Path(sys.argv[1])); "
        "print(*race(m, m.frame()))"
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
    cases = {
        "4K frame": lambda: race(nano, nano.frame((2160, 3840))),
        "Portrait 720x1280 frame": lambda: race(nano, nano.frame((1280, 720))),
        "Crowded: conf 0.001, 300 boxes": lambda: race(nano, frame, conf=0.001),
        "One core": lambda: on_one_core(nano),
        f"Command line, {FOLDER_SIZE:,} COCO images, each": lambda: over_a_folder(nano),
        "Batch of 8 (float)": lambda: race(nano, [frame] * 8, "cpu", batch=8),
        "320 px (float)": lambda: race(Models(data, imgsz=320), frame, "cpu"),
        "1280 px (float)": lambda: race(Models(data, imgsz=1280), frame, "cpu"),
        "s scale, untrained (float)": lambda: race(Models(data, scaled_up("s")), frame, "cpu"),
        "m scale, untrained (float)": lambda: race(Models(data, scaled_up("m")), frame, "cpu"),
    }
    rows = [
        [name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x"]
        for name, run in cases.items()
        for theirs, ours in [run()]
    ]
    publish(PAGE, "untuned", markdown(["Work", "Ultralytics, ms", "mqa-deploy, ms", "Ratio"], rows))


if __name__ == "__main__":
    main()
