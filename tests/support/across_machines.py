"""For .ci/arm: `record MODEL FILE` saves one machine's letterboxes and detections, and `compare MODEL FILE` checks
another machine's against them. `quantise ONNX FILE` writes an INT8 engine that runs on generated kernels."""

import pickle
import platform
import sys
from pathlib import Path

import numpy as np

from mqa_deploy import Detector
from mqa_deploy.demo.shapes import draw_scene, write_dataset
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.tasks.agreement import TOLERANCES, agree

SIZES = [(1080, 1920), (720, 1280), (288, 512), (333, 592), (90, 160), (480, 640), (512, 512), (256, 256)]


def record(detect, path):
    images = [draw_scene(np.random.default_rng(seed), *size).image for seed, size in enumerate(SIZES)]
    results = [(image, letterboxed(image, detect.manifest), detect(image)) for image in images]
    path.write_bytes(pickle.dumps((platform.machine(), results)))


def compare(detect, path):
    machine, results = pickle.loads(path.read_bytes())
    images, letterboxes, expected = zip(*results, strict=True)
    differences = [
        np.abs(letterboxed(image, detect.manifest).astype(int) - theirs)
        for image, theirs in zip(images, letterboxes, strict=True)
    ]
    largest = max(difference.max() for difference in differences)
    agreement = agree(expected, [detect(image) for image in images], TOLERANCES[detect.manifest.precision])
    print(detect.description)
    print(
        f"{platform.machine()} against {machine}: letterboxes differ by at most {largest} of 255 "
        f"({[f'{np.mean(one > 0):.1%}' for one in differences]} of the bytes); {agreement.recall:.0%} of "
        f"{agreement.expected} boxes are the same, within {agreement.corner_error:.3f} px"
    )
    assert platform.machine() != machine and largest <= 1
    assert agreement.expected >= 15 and agreement.recall == 1 and agreement.extra_share == 0


def quantise(model, path):
    from mqa_deploy.build import build_engine
    from mqa_deploy.targets.cpu import build

    build.latencies = lambda backends: {name: 1.0 + (name == "OpenVINO") for name in backends}
    data = write_dataset(path.with_name("shapes"), train=32, val=0).with_name("images")
    build_engine(model, path, target="cpu", precision="int8", data=data)


if __name__ == "__main__":
    action, model, file = sys.argv[1:]
    if action == "quantise":
        quantise(model, Path(file))
    else:
        {"record": record, "compare": compare}[action](Detector(model, conf=0.1), Path(file))
