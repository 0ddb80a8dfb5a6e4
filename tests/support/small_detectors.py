"""A block between a stem and a head, exported in our layout, for testing what the compiler makes of the block."""

import torch
from torch import nn

from mqa_deploy.build.precision.int8.search import Candidate
from mqa_deploy.core.onnx_files import write_manifest
from mqa_deploy.graph_opt import optimize
from mqa_deploy.runtime.tasks.detect import DETECT
from mqa_deploy.targets.cpu.build import to_cpu_engine, with_program
from mqa_deploy.targets.cpu.engine_file import CpuRecord
from tests.support.graphs import randomised, to_onnx

CHANNELS = 32
MANIFEST = DETECT.manifest(("a", "b", "c"), strides=(8,), imgsz=(192, 192), fixed_canvas=False, head="nms")


class SmallDetector(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, CHANNELS, 8, 8), block
        self.boxes = nn.Sequential(nn.Conv2d(CHANNELS, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
        self.logits = nn.Conv2d(CHANNELS, 3, 1)
        randomised(self)

    def forward(self, images):
        features = self.block(self.stem(images.float().permute(0, 3, 1, 2) / 64 - 2))
        return [head(features).flatten(2).transpose(1, 2) for head in (self.boxes, self.logits)]

    def expected(self, images):
        with torch.no_grad():
            return dict(zip(("boxes", "logits"), (one.numpy() for one in self(torch.from_numpy(images))), strict=True))

    def to_graph(self, optimised=True):
        model = to_onnx(self, (1, 192, 160, 3), varying=(1, 2), dtype=torch.uint8)
        old_names = ["x", *(output.name for output in model.graph.output)]
        names = dict(zip(old_names, ("images", "boxes", "logits"), strict=True))
        for value in (*model.graph.input, *model.graph.output):
            value.name = names[value.name]
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        write_manifest(model, MANIFEST)
        return optimize(model, "cpu").model if optimised else model


def compiled_engine(graph, manifest=MANIFEST, float_peaks=None):
    """Whichever would be faster, and whether or not the graph is quantised."""
    return with_program(to_cpu_engine(graph, manifest, CpuRecord()), Candidate(graph, float_peaks or {}))
