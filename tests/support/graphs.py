"""Making small ONNX graphs with PyTorch, and checking rewrites of them against PyTorch."""

import io
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

from mqa_deploy.core import targets
from mqa_deploy.graph_opt import rewrite
from mqa_deploy.graph_opt.common_passes import NORMALISE
from mqa_deploy.graph_opt.simplify import simplify


class Net(nn.Module):
    """`function(net, x)` with named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


TARGETS = [target.name for target in targets.TARGETS]


def slow_except(quick, cases):
    """Parameters for a long matrix, of which only the `quick` cases run without the slow tests."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def randomised(module, seed=0):
    """Weights and biases large enough that a misplaced one shows."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        fan_in = parameter[0].numel() if parameter.ndim > 1 else 4
        parameter.data = torch.randn(parameter.shape, generator=generator) * fan_in**-0.5
    return module.eval()


def to_onnx(module, shape, varying=(), dtype=torch.float32, opset=17, fold=True):
    """Trace a module whose input is named "x". `varying` lists the input's axes that may take any size."""
    buffer = io.BytesIO()
    axes = {"x": {axis: f"size{axis}" for axis in varying}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.zeros(shape, dtype=dtype),)
        torch.onnx.export(
            module.eval(),
            example,
            buffer,
            dynamo=False,
            opset_version=opset,
            input_names=["x"],
            dynamic_axes=axes,
            do_constant_folding=fold,
        )
    return onnx.load_from_string(buffer.getvalue())


def assert_same(model, module, *shapes, dtype=torch.float32):
    """The graph is valid, and gives the module's outputs at each input shape."""
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for shape in shapes:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        x = x if dtype.is_floating_point else (x.abs() * 80).clamp(0, 255).to(dtype)
        with torch.no_grad():
            expected = module(x)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for found, wanted in zip(session.run(None, {"x": x.numpy()}), expected, strict=True):
            assert found.shape == wanted.shape
            assert np.abs(found - wanted.numpy()).max() <= 1e-4 * wanted.abs().max().item()


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def with_watched_match(step):
    """The same pass, which fails if its `match` changes the graph, whether it matches, misses or declines."""

    def match(editor, node):
        before = ir.to_proto(editor.model)
        try:
            return step.match(editor, node)
        finally:
            is_unchanged = ir.to_proto(editor.model) == before
            assert is_unchanged, f"matching for {step.name} changed the graph"

    return replace(step, match=match)


def run_pass(step, module, shape, before=NORMALISE, varying=(), dtype=torch.float32):
    """Apply one pass, check that the function is unchanged, and return the graph and the pass's report."""
    module = randomised(module)
    model, reports = rewrite(simplify(to_onnx(module, shape, varying, dtype)), [*before, with_watched_match(step)])
    assert_same(model, module, shape, dtype=dtype)
    return model, reports[-1]


def reasons(report):
    return " ".join(reason for _, reason in report.declined)
