"""Every fact about sizes holds at every valid input shape, not only at those that were sampled."""

import itertools
import random

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

from mqa_deploy.core.onnx_files import write_manifest
from mqa_deploy.graph_opt import optimize, rewrite
from mqa_deploy.graph_opt.analysis.algebra import Algebra
from mqa_deploy.graph_opt.analysis.dims import ARITHMETIC, Sym, SymTable, at_most, compute, divides
from mqa_deploy.graph_opt.analysis.input_sizes import InputSizes
from mqa_deploy.graph_opt.analysis.shapes import Shapes
from mqa_deploy.graph_opt.common_passes import PORTABLE
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.runtime.tasks.detect import DETECT
from tests.support.graphs import TARGETS, Net, assert_same, ops, randomised, slow_except, to_onnx
from tests.support.size_programs import Program
from tests.support.spellings import MultiQuery, between_convs

SMALL = [(1, height, width) for height in (1, 2, 3, 4, 6, 12) for width in (1, 2, 3, 4, 5, 7, 12)]
RARE = [(2, 5, 37), (37, 4, 4), (33, 1, 2), (1, 2, 2500), (1, 4, 2508), (1, 2502, 3), (1, 3, 4101), (2, 12, 8196)]


def open_as_written(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def runs_of(model):
    """(input, outputs by name) at each shape at which ONNX Runtime can run the graph."""
    try:
        session = open_as_written(model)
    except Exception:  # it runs at no shape
        return
    for batch, height, width in SMALL + RARE:
        x = np.random.default_rng(0).random((batch, 2, height, width), np.float32)
        try:
            outputs = session.run(None, {"x": x})
        except Exception:
            continue
        yield x, {output.name: array for output, array in zip(model.graph.output, outputs, strict=True)}


def value_at(dim, shape):
    """What a size's recipe gives for one input shape."""
    if not isinstance(dim, Sym):
        return dim
    if dim.op == "Shape":
        return np.array([shape[dim.args[1]]])
    return ARITHMETIC[dim.op](*(value_at(arg, shape) for arg in dim.args))


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("block", slow_except([0], range(2)))
def test_the_analysis_agrees_with_onnx_runtime(block, is_listed):
    by_axis = dict(zip(("batch", "height", "width"), np.array(SMALL + RARE).T, strict=True))
    compared = 0
    for seed in range(100 * block, 100 * block + 100):
        model = Program(seed).model()
        editor = Editor(ir.from_proto(model))
        shapes = Shapes(editor.graph, InputSizes(by_axis, is_complete=True)) if is_listed else editor.shapes
        for (x, outputs), value in itertools.product(runs_of(model), editor.graph.outputs):
            (_, shape, content), array = shapes[value], outputs[value.name]
            if shape is not None:
                assert [value_at(dim, x.shape) for dim in shape] == list(array.shape), (seed, x.shape, value.name)
                compared += 1
            if content is not None:
                assert value_at(content.item(), x.shape) == array.item(), (seed, x.shape, value.name)
    assert compared > 5000  # knowing nothing would pass too


@pytest.mark.parametrize("block", slow_except([0], range(5)))
def test_a_rewritten_program_gives_the_same_at_every_shape(block):
    for seed in range(1000 + 40 * block, 1040 + 40 * block):
        program = Program(seed)
        runs = [(x, outputs) for x, outputs in runs_of(program.model()) if program.concats_fit({"x": x, **outputs})]
        if runs:
            session = open_as_written(rewrite(program.model(every_output=False), PORTABLE)[0])
        for x, outputs in runs:
            (found,), expected = session.run(None, {"x": x}), outputs[program.maps[-1]]
            assert found.shape == expected.shape and np.allclose(found, expected, atol=1e-5), (seed, x.shape)


@pytest.mark.parametrize("block", slow_except([0], range(4)))
def test_what_the_algebra_proves_is_true(block):
    """With one sample, which refutes little, nearly every claim is left to the algebra."""
    grid = [side.ravel() for side in np.meshgrid(*[[*range(1, 41), 97, 1000, 5003]] * 2)]
    for seed in range(50 * block, 50 * block + 50):
        rng, table = random.Random(seed), SymTable(Algebra())
        sizes = [(table.side(str(axis), np.array([12]), (None, axis)), grid[axis]) for axis in (0, 1)]
        while len(sizes) < 12:
            op, number = rng.choice(["Add", "Sub", "Mul", "Div", "Div", "Min", "Max"]), rng.randint(1, 8)
            (a, true_a), (b, true_b) = rng.choice(sizes), rng.choice([rng.choice(sizes), (number, number)])
            true = ARITHMETIC[op](true_a, true_b)
            if np.abs(true).max() < 1e9 and (op != "Div" or np.all(true_b)):
                sizes.append((compute(op, a, b), true))
        for (a, true_a), (b, true_b) in itertools.product([*sizes, (0, 0), (1, 1), (2, 2)], repeat=2):
            assert a != b or np.all(true_a == true_b), seed
            assert not at_most(a, b) or np.all(true_a <= true_b), seed
            assert not divides(a, b) or not np.any(true_b % true_a), seed


def halved_at_width(width):
    return lambda _, x: x * torch.where(torch.as_tensor(x.shape[3]) == width, 0.5, 1.0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "rare_shape"),
    [
        (lambda _, x: x[..., :3000] + 1, (1, 2, 3, 3001)),
        (lambda _, x: x[:, :, -5000:] + 1, (1, 2, 5003, 2)),
        (lambda _, x: x[:20] + 1, (21, 2, 3, 3)),
        (halved_at_width(1999), (1, 2, 3, 1999)),
        (lambda _, x: x[..., : x.shape[3] % 4099 + 1] + 1, (1, 2, 3, 4200)),
        (lambda _, x: x[..., ::4096].transpose(2, 3).flatten(2) + 1, (1, 2, 3, 9000)),
    ],
)
def test_what_differs_only_at_rare_sizes_is_kept(function, rare_shape, target):
    net = Net(function)
    model = optimize(to_onnx(net, (2, 2, 5, 6), varying=(0, 2, 3)), target).model
    assert_same(model, net, (2, 2, 5, 6), rare_shape)


def test_windows_that_must_fit_exactly_are_folded_at_any_size():
    net = randomised(between_convs(MultiQuery(pads=False)))
    done = optimize(to_onnx(net, (2, 32, 8, 12), varying=(0, 2, 3)), "cpu")
    assert_same(done.model, net, (1, 32, 4, 4), (3, 32, 12, 8), (1, 32, 4, 2400))
    assert {"lower attention", "fold views"} <= {report.name for report in done.reports if report.fired}


def test_a_pyramids_concat_proves_that_its_levels_agree():
    def pyramid(net, x):
        both = torch.cat([nn.functional.interpolate(net.down(x), scale_factor=2.0), x], 1)
        return both[:, :, : x.shape[2], : x.shape[3]] + 1

    net = randomised(Net(pyramid, down=nn.Conv2d(2, 2, 3, 2, 1)))
    folded = optimize(to_onnx(net, (1, 2, 8, 12), varying=(2, 3)), "cpu").model
    assert_same(folded, net, (1, 2, 2, 3000))
    assert "Slice" not in ops(folded)


@pytest.mark.parametrize(("imgsz", "max_batch", "slices"), [(96, 1, 0), (96, 4, 0), (128, 1, 1), (8192, 1, 1)])
def test_a_manifest_tells_the_optimiser_which_shapes_are_valid(imgsz, max_batch, slices):
    net = Net(lambda _, x: x.float()[:, :100] + 1)
    model = to_onnx(net, (1, 32, 32, 3), varying=(0, 1, 2), dtype=torch.uint8)
    for node in model.graph.node:
        node.input[:] = ["images" if name == "x" else name for name in node.input]
    model.graph.input[0].name = "images"
    write_manifest(
        model,
        DETECT.manifest(
            ("a",), strides=(32,), imgsz=(imgsz, imgsz), fixed_canvas=False, head="nms", max_batch=max_batch
        ),
    )
    assert ops(rewrite(model, PORTABLE)[0])["Slice"] == slices
