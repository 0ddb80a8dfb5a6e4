"""What the compiler makes of the blocks that users write, checked against PyTorch."""

from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from mqa_deploy import DeployError
from mqa_deploy.build import build_engine
from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun, rms_error
from mqa_deploy.models.mobile_mqa import MobileMQA
from mqa_deploy.models.window_attention import WindowAttention
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.targets.cpu.build import SCHEME
from mqa_deploy.targets.cpu.compiler.codegen.products import safe_depth
from mqa_deploy.targets.cpu.compiler.inspection import kind_of
from mqa_deploy.targets.cpu.compiler.instruction_sets import AVX2
from mqa_deploy.targets.cpu.compiler.program import Program
from mqa_deploy.targets.cpu.run import instruction_set, open_engine
from tests.support.graphs import Net, slow_except
from tests.support.small_detectors import CHANNELS, SmallDetector, compiled_engine

pytestmark = pytest.mark.skipif(not instruction_set(), reason="kernels cannot be generated for this CPU")
CANVASES = [(192, 192), (32, 160), (96, 32)]


def conv(inputs=CHANNELS, outputs=CHANNELS, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2, **options})


def split_and_concat(net, x):
    first, second = x.split([12, 20], 1)
    return net.join(torch.cat([second, net.inner(second).relu() + second, first, x], 1))


def pyramid(net, x):
    small = net.down(x)
    return net.join(torch.cat([functional.interpolate(small, scale_factor=2), x], 1))


def pools(net, x):
    once = functional.max_pool2d(x, 5, 1, 2)
    return net.join(torch.cat([x, once, functional.max_pool2d(once, 5, 1, 2)], 1))


def feed_forward(net, x):
    tokens = x.flatten(2).transpose(1, 2)
    tokens = tokens + net.narrow(net.widen(net.norm(tokens)).relu())
    return tokens.transpose(1, 2).reshape(x.shape)


def read_before_and_after(net, x):
    """Neither the activation nor the scale may be applied to a map that is also read without it."""
    plain = net.first(x)
    active = plain.relu()
    return net.second(active * 3) + active * plain


def scaled_queries_used_twice(net, x):
    queries = net.q(x).flatten(2).transpose(1, 2) * 0.2
    weights = (queries @ x.flatten(2)).softmax(-1)
    return (weights @ x.flatten(2).transpose(1, 2) + queries).transpose(1, 2).reshape(x.shape)


def squeeze_and_excite(net, x):
    return x * net.gate(x.mean((2, 3), keepdim=True)).sigmoid()


def unknown_layer_with_two_readers(net, x):
    odd = torch.sin(net.first(x))
    return net.second(odd) + torch.cos(odd) + x


def channel_shuffle(_, x):
    return x.unflatten(1, (4, 8)).transpose(1, 2).flatten(1, 2)


def attention_on_normalised_tokens(net, x):
    tokens = functional.normalize(x.flatten(2).transpose(1, 2), dim=-1)
    return ((tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens).transpose(1, 2).reshape(x.shape)


# Each block, with the operators that OpenVINO must run for it.
BLOCKS = {
    "split and concat": (lambda: Net(split_and_concat, inner=conv(20, 20, 3), join=conv(84)), []),
    "pyramid": (lambda: Net(pyramid, down=conv(size=3, stride=2), join=conv(64, size=3)), []),
    "pools": (lambda: Net(pools, join=conv(96)), []),
    "grouped and dilated": (lambda: conv(size=3, groups=4, dilation=2, padding=2), []),
    "large depthwise": (lambda: conv(size=7, groups=CHANNELS), []),
    "roll": (lambda: Net(lambda net, x: net.after(x.roll((1, -2), (2, 3))), after=conv(size=3)), []),
    "MobileMQA": (lambda: MobileMQA(CHANNELS, CHANNELS, 2, 7), []),
    "Swin": (lambda: WindowAttention(CHANNELS, 7, 2), []),
    "shifted Swin": (lambda: WindowAttention(CHANNELS, 4, 2, shift=True), ["Add"]),
    "feed-forward": (
        lambda: Net(feed_forward, norm=nn.LayerNorm(CHANNELS), widen=nn.Linear(32, 50), narrow=nn.Linear(50, 32)),
        [],
    ),
    "read before and after": (lambda: Net(read_before_and_after, first=conv(), second=conv()), []),
    "scaled queries used twice": (lambda: Net(scaled_queries_used_twice, q=conv()), None),
    "squeeze and excite": (lambda: Net(squeeze_and_excite, gate=conv()), ["ReduceMean", "Sigmoid"]),
    "unknown layer": (lambda: Net(unknown_layer_with_two_readers, first=conv(), second=conv()), ["Sin", "Cos"]),
    "ReLU6": (lambda: Net(lambda net, x: functional.relu6(8 * net.before(x)), before=conv()), ["Clip"]),
    "almost ReLU": (lambda: Net(lambda _, x: x * (100 * x).sigmoid()), ["Sigmoid"]),
    "transposed convolution": (
        lambda: nn.Sequential(conv(size=3, stride=2), nn.ConvTranspose2d(32, 32, 3, 2, 1, output_padding=1, groups=2)),
        ["ConvTranspose"],
    ),
    "pixel shuffle": (lambda: nn.Sequential(conv(32, 128, 3, stride=2), nn.PixelShuffle(2)), ["DepthToSpace"]),
    "flip": (lambda: Net(lambda _, x: x.flip(3)), ["Slice"]),
    "channel shuffle": (lambda: Net(channel_shuffle), ["Transpose"]),
    "bilinear": (
        lambda: nn.Sequential(conv(size=3, stride=2), nn.Upsample(scale_factor=2, mode="bilinear")),
        ["Resize"],
    ),
    "reflected padding": (lambda: conv(size=3, padding_mode="reflect"), ["Pad"]),
    "attention on normalised tokens": (lambda: Net(attention_on_normalised_tokens), ["Div"]),
}
QUICK = ["split and concat", "pyramid", "Swin", "read before and after", "squeeze and excite", "unknown layer"]


def program_of(engine):
    return msgspec.json.decode(engine.program, type=Program)


def largest_error(engine, reference):
    backend = open_engine(engine, DeviceOptions())
    errors = []
    for canvas in CANVASES:
        images = probe_images((1, *canvas, 3))
        found, expected = backend.infer(images), reference(images)
        errors += [rms_error(found[name], expected[name]) for name in expected]
    return max(errors)


@pytest.mark.parametrize("name", slow_except(QUICK, BLOCKS))
def test_a_block_gives_what_pytorch_gives(name):
    make_block, for_openvino = BLOCKS[name]
    detector = SmallDetector(make_block())
    engine = compiled_engine(detector.to_graph())
    # MobileMQA has a GELU, which the kernels approximate.
    assert largest_error(engine, detector.expected) < (2e-3 if name == "MobileMQA" else 1e-4)
    program = program_of(engine)
    handed_over = {operator for step in program.foreign_steps for operator in step.operators}
    if for_openvino == []:
        assert not handed_over and "copy" not in map(kind_of, program.steps[1:])
    elif for_openvino:
        assert handed_over >= set(for_openvino) and "MatMul" not in handed_over
        assert len(engine.record.openvino_layers) == len(program.foreign_steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["split and concat", "pyramid", "shifted Swin", "scaled queries used twice"])
def test_so_does_a_graph_that_was_not_optimised(name):
    detector = SmallDetector(BLOCKS[name][0]())
    assert largest_error(compiled_engine(detector.to_graph(optimised=False)), detector.expected) < 1e-4


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh")], ids=str)
def test_an_activation_joins_its_convolution_however_it_is_written(activation):
    detector = SmallDetector(activation)
    engine = compiled_engine(detector.to_graph())
    assert not {"OpenVINO", "pointwise"} & set(map(kind_of, program_of(engine).steps[1:]))
    assert largest_error(engine, detector.expected) < 2e-3


@pytest.mark.parametrize("name", slow_except(["pools"], ["pools", "split and concat", "MobileMQA", "unknown layer"]))
@pytest.mark.parametrize("quantised", ["all", "every other", "none"])
def test_a_quantised_block_is_as_near_to_pytorch_as_its_q_dq_graph_is(name, quantised):
    detector = SmallDetector(BLOCKS[name][0]())
    quantiser = Quantiser(detector.to_graph(), SCHEME, [probe_images((1, *one, 3)) for one in CANVASES])
    sites = {"all": quantiser.sites, "every other": quantiser.sites[::2], "none": []}[quantised]
    graph = quantiser.quantise(sites)
    engine = compiled_engine(graph, float_peaks=quantiser.float_peaks(sites))
    kinds = {kind_of(step).partition(",")[0] for step in program_of(engine).steps}
    assert ("convolution int8" in kinds) == bool(sites)
    assert name == "MobileMQA" or "convolution fp32" not in kinds  # the optimiser leaves linear layers in that one
    assert ("convolution int16" in kinds) == (quantised != "all")

    images = probe_images((1, 192, 192, 3))
    expected, simulated = detector.expected(images), GraphRun(graph)({"images": images})
    for output, found in open_engine(engine, DeviceOptions()).infer(images).items():
        assert rms_error(found, expected[output]) < 1.1 * rms_error(simulated[output], expected[output]) + 4e-3


def test_weights_rounded_for_avx2_let_it_take_four_words_at_once():
    graph, depths = SmallDetector(conv(size=3)).to_graph(), {}
    for bits in (7, 8):
        quantiser = Quantiser(graph, replace(SCHEME, weight_bits=bits), [probe_images((1, 192, 192, 3))])
        engine = compiled_engine(quantiser.quantise(quantiser.sites))
        arrays = [
            step.weights.read(engine.program_data) for step in program_of(engine).steps if hasattr(step, "sources")
        ]
        words = [one.reshape(*one.shape[:3], -1, 4) for one in arrays if one.shape[3] == CHANNELS]
        depths[bits] = {safe_depth(AVX2, [one]) for one in words}
        assert min(np.abs(one).max() for one in words) > 40
    assert depths[7] == {4} and 4 not in depths[8]


def test_a_part_with_no_channels_is_quantised():
    detector = SmallDetector(Net(lambda net, x: net.after(torch.cat(x.split([0, CHANNELS], 1), 1)), after=conv()))
    quantiser = Quantiser(detector.to_graph(), SCHEME, [probe_images((1, *one, 3)) for one in CANVASES])
    assert largest_error(compiled_engine(quantiser.quantise(quantiser.sites)), detector.expected) < 0.05


def test_a_convolution_whose_input_can_be_empty_is_refused(tmp_path):
    block = Net(lambda net, x: net.after(functional.pad(x[:, :, 4:], (0, 0, 0, 4))), after=conv(size=3))
    onnx.save(SmallDetector(block).to_graph(optimised=False), tmp_path / "m.onnx")
    with pytest.raises(DeployError, match="is empty on the smallest canvases"):
        build_engine(tmp_path / "m.onnx", target="cpu")
