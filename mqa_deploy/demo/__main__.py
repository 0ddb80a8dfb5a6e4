"""Exports the demo's checkpoint, builds what this machine can, and compares them all."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from mqa_deploy.cli import explained
from mqa_deploy.cli.output import progress, say, table
from mqa_deploy.core.errors import DeployError
from mqa_deploy.demo import CHECKPOINT


def run(folder: Path) -> bool:
    from mqa_deploy.build import build_engine
    from mqa_deploy.demo.shapes import draw_scene, write_dataset
    from mqa_deploy.export import export
    from mqa_deploy.loading import as_backend
    from mqa_deploy.measure.accuracy import validate
    from mqa_deploy.measure.dataset import load_dataset
    from mqa_deploy.measure.timing import medians
    from mqa_deploy.runtime import Detector, draw
    from mqa_deploy.runtime.backends import Placing
    from mqa_deploy.runtime.drawing import write_picture
    from mqa_deploy.verify import verify

    with progress() as step:
        data = write_dataset(folder / "data", train=96, val=64)
        train = data.parent / "images" / "train"  # given the YAML, INT8 would be judged on the images that score it
        onnx = export(CHECKPOINT, folder / "shapes.onnx", progress=step).path or Path()
        engines = [
            build_engine(onnx, folder / "shapes.cpu", target="cpu", progress=step),
            build_engine(onnx, folder / "shapes-int8.cpu", target="cpu", precision="int8", data=train, progress=step),
        ]
        try:
            engines.append(build_engine(onnx, folder / "shapes.engine", precision="fp16", progress=step))
            note = "" if engines[-1].was_run else f"{engines[-1].path} was built, and not run: there is no GPU here."
        except DeployError as error:
            note = f"No TensorRT engine was built. {error}"
        models = [CHECKPOINT, onnx, *(built.path for built in engines if built.was_run)]
        comparisons = verify(models, data, save=folder / "disagreements", progress=step)
        step("Scoring and timing")
        detectors = {model.name: Detector(as_backend(model, Placing())) for model in models}
        scores = {name: validate(detect, load_dataset(data)).map for name, detect in detectors.items()}
        rng = np.random.default_rng(7)
        frames = [draw_scene(rng, 720, 1280).image for _ in range(4)]
        times = medians({name: partial(detect, frames[0]) for name, detect in detectors.items()})
    panels = [draw(frame, found)[::2, ::2] for frame in frames for found in [detectors["shapes-int8.cpu"](frame)]]
    write_picture(folder / "detections.jpg", np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])]))
    parity = ["reference"] + [f"{one.agreement.recall:.1%} ({one.precision} tolerance)" for one in comparisons]
    rows = [
        (name, detect.description, same, f"{100 * scores[name]:.1f}", f"{times[name]:.2f}")
        for (name, detect), same in zip(detectors.items(), parity, strict=True)
    ]
    table(("Model", "Runs on", "Same boxes", "mAP50-95", "ms for 1280x720"), rows)
    say(f"Annotated pictures: {folder / 'detections.jpg'}\n{note}".strip())
    return not any(one.failures for one in comparisons)


if __name__ == "__main__":
    with explained():
        sys.exit(0 if run(Path(sys.argv[1] if sys.argv[1:] else "demo-output")) else 1)
