"""An in-place write is refused exactly where the exporter loses it. ONNX Runtime is the judge of that."""

import numpy as np
import pytest
import torch

from mqa_deploy import DeployError
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.manifest import INPUT
from mqa_deploy.export import export
from mqa_deploy.export.trace import trace
from mqa_deploy.runtime.tasks.detect import DETECT
from tests.support.checkpoints import user_block, with_user_block
from tests.support.graphs import Net

MANIFEST = DETECT.manifest(("a",), strides=(32,), imgsz=(32, 32), fixed_canvas=True, head="nms")
# Each "; " starts a new line. `y` is the result, and `c` is a number that depends on the image.
LOST = [
    "a, b = y.chunk(2, 2); a *= c",
    "y.flatten(2).mul_(c)",
    "y.view(-1)[:] *= c",
    "y.data.mul_(c)",
    "y.data = y.data * c",
    "y.detach().mul_(c)",
    "y.transpose(2, 3)[:, 0] = c",
    "y.narrow(1, 0, 2).mul_(c)",
    "y[:, :2].mul_(c).add_(c)",
    "a = y[:, :2]; a.mul_(c)",
    "a = y[:, :2]; a[:, 0] = c",
    "F.hardtanh(y[:, :2], inplace=True)",
    "a = y.flatten(2); y.mul_(c); y = a",
    "a = y[:, :2]; y[:, 1] = c; y = a",
    "torch.mul(y[:, 0], c, out=y[:, 1])",
]
KEPT = [
    "y.mul_(c).add_(c)",
    "y[:, :2].mul_(c)",
    "y[:, :2] *= c",
    "y[0][1] = c",
    "y[y > 99] = 0",
    "y[:, 0] = c; y[:, 1] += c",
    "y = y.flatten(2).mul_(c)",
    "a, b = y.chunk(2, 2); a *= c; y = torch.cat([a, b], 2).view(y.shape)",
    "a = y[:, :2]; y[:, 2] = c; y = y[:, 1:] + a",
    "y = y + y.view(y.shape).unsqueeze_(0)[0]",
    "net.conv.weight.data *= net.conv.weight > 0; y = net.conv(y)",
]


def lost_writes_and_truth(statements):
    """The lines that the trace reports, and whether its graph gives PyTorch's answer."""
    lines = ["y = images.float().permute(0, 3, 1, 2).contiguous() * 1", "c = y.mean() / 999", *statements.split("; ")]
    scope = {"torch": torch, "F": torch.nn.functional}
    exec("\n ".join(["def forward(net, images):", *lines, "return y.flatten(2) * 1, y.flatten(2) + 1"]), scope)
    network = Net(scope["forward"], conv=torch.nn.Conv2d(3, 3, 1)).requires_grad_(False)
    traced = trace(network, MANIFEST, MANIFEST.imgsz)
    images = probe_images((1, 32, 32, 3))
    found = next(iter(GraphRun(traced.model)({INPUT: images}).values()))
    return traced.lost_writes, np.allclose(found, network(torch.from_numpy(images))[0], atol=1e-3)


@pytest.mark.parametrize("statements", LOST)
def test_a_write_that_the_graph_lacks_is_reported(statements):
    lost_writes, is_right = lost_writes_and_truth(statements)
    assert lost_writes and not is_right


@pytest.mark.parametrize("statements", KEPT)
def test_a_write_that_the_graph_has_is_allowed(statements):
    lost_writes, is_right = lost_writes_and_truth(statements)
    assert is_right and not lost_writes


def test_a_lost_write_that_no_test_image_shows_is_refused_by_its_line(tmp_path):
    body = "y = x * 1\n  y.flatten(2).mul_(x.mean() < 1e6)\n  return y"
    path, code, _ = with_user_block(tmp_path, user_block(body))
    with pytest.raises(DeployError, match=r"in place.*Block\.forward, line \d+ of blocks\.py \(y\.flatten"):
        export(path, code=[code], imgsz=(64, 96))
    assert not path.with_suffix(".onnx").exists()
