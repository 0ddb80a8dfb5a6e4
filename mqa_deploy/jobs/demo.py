"""`demo`: the whole chain on a tiny bundled detector of shapes. It downloads nothing."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mqa_deploy.build import build_engine
from mqa_deploy.checking.timing import medians
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import install_command
from mqa_deploy.core.files import PathLike, write_files
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import load_dataset
from mqa_deploy.demo import CHECKPOINT, ONNX
from mqa_deploy.demo.shapes import draw_scene, write_dataset
from mqa_deploy.measure.any_model import as_backend
from mqa_deploy.measure.frames import USUAL_FRAME
from mqa_deploy.measure.val import validate
from mqa_deploy.runtime import Detector, draw
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.media.writing import write_image
from mqa_deploy.verify import Comparison, verify

# Marks a folder as the demo's own, so that a second run may replace its files.
MARKER = ".mqa-deploy-demo"
INT8_ENGINE = "shapes-int8.cpu"


class DemoModel(NamedTuple):
    name: str
    runs_on: str
    comparison: Comparison | None
    """Its comparison with the first model. None for the first itself."""
    map: float
    latency_ms: float


@dataclass(frozen=True)
class Demo:
    models: list[DemoModel]
    annotated: Path
    notes: list[str]


def demo(folder: PathLike = "demo-output", progress: Progress = silent) -> Demo:
    """Exports the bundled checkpoint, builds the engines that this machine can, and compares them all."""
    folder = Path(folder).expanduser()
    _claim(folder)
    data = write_dataset(folder / "data", train=96, val=64)
    notes: list[str] = []
    models = _export(folder, notes, progress)
    models += _build_engines(models[-1], data, notes, progress)
    comparisons = [None, *verify(models, data, save=folder / "disagreements", progress=progress)]

    progress("Scoring and timing")
    rng = np.random.default_rng(7)
    frames = [draw_scene(rng, *USUAL_FRAME).image for _ in range(4)]
    annotated = folder / "detections.jpg"
    with ExitStack() as stack:
        detectors = {model.name: stack.enter_context(Detector(as_backend(model, DeviceOptions()))) for model in models}
        rows = _score_and_time(detectors, comparisons, data, frames[0])
        write_image(folder / "scene.jpg", frames[0])
        write_image(annotated, _annotated_grid(detectors[INT8_ENGINE], frames))
    return Demo(rows, annotated, notes)


def _score_and_time(
    detectors: dict[str, Detector], comparisons: list[Comparison | None], data: Path, frame: np.ndarray
) -> list[DemoModel]:
    latency_ms = medians({name: partial(detect, frame) for name, detect in detectors.items()})
    dataset = load_dataset(data)
    return [
        DemoModel(name, detect.description, comparison, validate(detect, dataset).map, latency_ms[name])
        for (name, detect), comparison in zip(detectors.items(), comparisons, strict=True)
    ]


def _claim(folder: Path) -> None:
    if folder.is_dir() and any(folder.iterdir()) and not (folder / MARKER).exists():
        raise DeployError(f"{folder} already holds other files; expected a new or empty folder. Choose another.")
    write_files({folder / MARKER: b""})


def _export(folder: Path, notes: list[str], progress: Progress) -> list[Path]:
    """The checkpoint and its ONNX or, where there is no PyTorch, the bundled ONNX alone."""
    onnx_path = folder / "shapes.onnx"
    if not (find_spec("torch") and find_spec("ultralytics")):
        notes.append(f"The demo started from a bundled export. To see the export too, run: {install_command('export')}")
        return [Path(shutil.copyfile(ONNX, onnx_path))]
    from mqa_deploy.export import export

    checkpoint = Path(shutil.copyfile(CHECKPOINT, folder / "shapes.pt"))
    export(checkpoint, onnx_path, progress=progress)
    return [checkpoint, onnx_path]


def _build_engines(onnx_path: Path, data: Path, notes: list[str], progress: Progress) -> list[Path]:
    """Returns the engines that can run on this machine."""
    build = partial(build_engine, onnx_path, progress=progress)
    # Only the training images are given. With the YAML, INT8 would be judged on the images that later score it.
    calibration = data.parent / "images" / "train"
    engines = [
        build(onnx_path.with_name("shapes.cpu"), target="cpu").path,
        build(onnx_path.with_name(INT8_ENGINE), target="cpu", precision="int8", data=calibration).path,
    ]
    try:
        for_gpu = build(onnx_path.with_name("shapes.engine"), precision="fp16")
    except DeployError as error:
        notes.append(f"No TensorRT engine was built. {error}")
        return engines
    if not for_gpu.was_run:
        notes.append(f"{for_gpu.path} was built, and not run: there is no GPU here.")
        return engines
    return [*engines, for_gpu.path]


def _annotated_grid(detect: Detector, frames: list[np.ndarray]) -> np.ndarray:
    """Four frames at half size, two by two."""
    panels = [draw(frame, detect(frame))[::2, ::2] for frame in frames]
    return np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])
