"""Grafts, exports and builds many different models: `python -m benchmarks.matrix --count 150`.

Each number gives one combination of block, position, window, input size, batch, head, precision and target, the
same one on every machine. TensorRT engines are built for SM 86 by TensorRT-RTX, which needs no GPU.
"""

import argparse
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from mqa_deploy import DeployError
from mqa_deploy.build import Built, TensorRTOptions, build_engine
from mqa_deploy.core.manifest import Canvas, Head
from mqa_deploy.demo import CHECKPOINT
from mqa_deploy.demo.shapes import write_dataset
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.models.graft import Plan, add_blocks, save_checkpoint

PLACES = (("p5",), ("p5",), ("p4",), ("backbone-p4",), ("p4", "p5"), ("p3", "p5"))
SIZES = (128, 224, 256, 320, 416, 640)
BUILDS = (
    *[("tensorrt", "fp16")] * 5,
    ("tensorrt", "fp32"),
    ("tensorrt", "int8"),
    *[("cpu", None)] * 3,
    ("cpu", "int8"),
)
HEADS: tuple[Head, ...] = ("nms", "nms-free")
# Attention over more tokens than this needs gigabytes, and nobody trains it.
LARGEST_WINDOW = 24


@dataclass(frozen=True)
class Combination:
    plan: Plan
    imgsz: int | Canvas
    batch: int
    head: Head
    target: str
    precision: str | None

    def __str__(self) -> str:
        plan = self.plan
        block = f"{'shifted ' if plan.shift else ''}{plan.block} {plan.windows[0]} {plan.mode} at {','.join(plan.at)}"
        return f"{block}, size {self.imgsz}, batch {self.batch}, {self.head}, {self.target} {self.precision or 'float'}"


def combination(number: int) -> Combination:
    choose = random.Random(number).choice
    target, precision = choose(BUILDS)
    block, shift = choose([("mqa", False), ("window", False), ("window", True)])
    places, longest_side = choose(PLACES), choose(SIZES)
    # An untrained block in the main path leaves nothing to detect, and so nothing to judge INT8 by.
    mode = "parallel" if precision == "int8" else choose(["parallel", "insert"])
    map_side = longest_side // 2 ** int(choose(places)[-1])
    smaller, larger = choose([size for size in (2, 3, 4, 7, 8) if size < map_side]), map_side + choose([1, 3])
    window = min(choose([smaller, map_side, larger]), LARGEST_WINDOW)
    sizes: list[int | Canvas] = [longest_side, longest_side, (longest_side,) * 2, (longest_side - 64, longest_side)]
    plan = Plan(places, (window,), block, mode, shift=shift)
    return Combination(plan, choose(sizes), choose([1, 1, 2, 4]), choose(HEADS), target, precision)


def build(case: Combination, checkpoint: Path, data: Path, folder: Path) -> Built:
    """`data` holds images in which `checkpoint` finds objects, for INT8."""
    torch.manual_seed(0)
    loaded = load_checkpoint(checkpoint, ())
    for added in add_blocks(loaded, case.plan, max(loaded.imgsz)):
        # A new parallel block ends in zeros, which would hide a wrong attention from every check.
        torch.nn.init.normal_(loaded.model.model[added.layer].proj.weight, std=0.02)
    save_checkpoint(loaded, folder / "m.pt")
    exported = export(folder / "m.pt", head=case.head, imgsz=case.imgsz, batch=case.batch)
    return build_engine(
        exported.path,
        target=case.target,
        precision=case.precision,
        data=data if case.precision == "int8" else None,
        max_drop=20,  # this is about building: the models run at sizes that they were not trained for
        tensorrt=TensorRTOptions(sm=86) if case.target == "tensorrt" else None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--checkpoint", type=Path, default=CHECKPOINT, help="The model to add the blocks to.")
    parser.add_argument("--data", type=Path, help="Images for INT8. Default: generated ones, for the demo's model.")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or write_dataset(Path(folder, "data"), train=64, val=16)
        for number in range(options.first, options.first + options.count):
            case = combination(number)
            try:
                build(case, options.checkpoint, data, Path(folder))
                print(f"{number}: built {case}", flush=True)
            except DeployError as error:
                failures += 1
                print(f"{number}: FAILED {case}: {error}", flush=True)
    print(f"{options.count - failures} of {options.count} combinations built.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
