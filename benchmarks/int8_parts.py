"""What each part of INT8 is worth, and how NNCF compares: `python -m benchmarks.int8_parts --data DIR`.

Every variant is a cpu engine of stock yolo26n, calibrated on the same images and scored on COCO val. None is gated.
"""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx

from benchmarks.common import WORK, engine_without_gate, markdown, publish
from benchmarks.nncf_peer import quantise_with_nncf
from benchmarks.scoring import Scorer
from mqa_deploy.build.precision.int8 import equalise, rounding, search
from mqa_deploy.build.precision.int8.sensitivity import choose_int8_sites
from mqa_deploy.build.source import as_onnx
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import save_onnx
from mqa_deploy.core.progress import silent
from mqa_deploy.datasets import Dataset, load_dataset
from mqa_deploy.graph_opt import optimize
from mqa_deploy.targets.cpu.build import scheme_for_this_cpu
from mqa_deploy.targets.cpu.engine_file import CpuEngine

FOLDER = WORK / "int8-parts"


def parts_switched_off() -> dict[str, AbstractContextManager[Any]]:
    return {
        "Without equalisation": patch.object(equalise, "STRENGTH", 0),
        "Without weight rounding": patch.object(rounding, "_round_in_turn", lambda weights, *_: np.rint(weights)),
        "Without bias correction": patch.object(rounding, "_mean_error", lambda *_: 0),
    }


def our_variants(graph: onnx.ModelProto, manifest: Manifest, images: Dataset) -> Iterator[tuple[str, CpuEngine, float]]:
    """Each with its share of INT8. All but the last keep the same layers in float."""
    scheme = scheme_for_this_cpu()
    engine = partial(engine_without_gate, manifest=manifest)
    complete = search.calibrate(graph, manifest, images, scheme, silent)
    sensitivity = search.rank_sites(complete, graph, manifest, images, silent)
    sites = choose_int8_sites(sensitivity, search.SHARES[0], thorough=False)
    convs, share = {site.convs for site in sites}, sum(site.share for site in sites)
    yield "All parts", engine(complete, sites), share
    for name, switched_off in parts_switched_off().items():
        with switched_off:
            quantiser = search.calibrate(graph, manifest, images, scheme, silent)
        yield name, engine(quantiser, [site for site in quantiser.sites if site.convs in convs]), share
    yield "Without the sensitivity search", engine(complete, complete.sites), 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    model, manifest = as_onnx(data / "checkpoints/yolo26n.pt")
    save_onnx(model, FOLDER / "fp32.onnx")
    scorer = Scorer(FOLDER / "fp32.onnx", data)
    graph = optimize(model, "cpu").model
    images, held_out = search.split_images(load_dataset(data / "data/coco/images/calib"))
    rows = []

    def add_row(name: str, engine: CpuEngine, share: float) -> None:
        engine.save(FOLDER / f"{name}.cpu")
        result = scorer.score(FOLDER / f"{name}.cpu")
        rows.append([name, f"{result.change:+.2f}", f"{result.drift:.4f}", f"{result.recall:.1%}", f"{share:.0%}"])
        print(rows[-1], flush=True)

    for variant in our_variants(graph, manifest, images):
        add_row(*variant)
    add_row("NNCF, accuracy-aware", *quantise_with_nncf(graph, manifest, images, held_out))
    header = ["Variant", "Change in mAP", "Score drift", "FP32's boxes found", "INT8 share"]
    publish(Path("docs/accuracy.md"), "int8-parts", markdown(header, rows))


if __name__ == "__main__":
    main()
