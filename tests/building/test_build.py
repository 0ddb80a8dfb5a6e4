"""Real TensorRT-RTX and OpenVINO builds. Faults 11, 13, 14, 15 and 22."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from ultralytics import YOLO

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import TensorRTOptions, build_engine, checks
from mqa_deploy.build.precision.fp16 import HalfGraph, to_fp16
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.progress import silent
from mqa_deploy.export import export
from mqa_deploy.graph_opt import optimize
from mqa_deploy.models import MobileMQA, WindowAttention
from mqa_deploy.models.graft import Plan, graft
from mqa_deploy.targets.cpu import build as cpu
from mqa_deploy.targets.cpu import convert
from mqa_deploy.targets.tensorrt import builder as tensorrt_builder
from mqa_deploy.targets.tensorrt import graph as tensorrt_graph
from mqa_deploy.targets.tensorrt.builder import Builder
from mqa_deploy.targets.tensorrt.kernels import from_inspector, share_in
from tests.support.checkpoints import with_user_block
from tests.support.compare import assert_like_ultralytics
from tests.support.graphs import Net, assert_same, randomised, to_onnx
from tests.support.records import tensorrt_record
from tests.support.spellings import MultiQuery, Swin, between_convs

SM86 = TensorRTOptions(sm=86)


def test_a_real_fp16_engine(rtx, onnx_file, tmp_path):
    steps, output, graph = [], tmp_path / "模型.engine", tmp_path / "graph.onnx"
    built = build_engine(onnx_file, output, precision="fp16", tensorrt=SM86, save_onnx=graph, progress=steps.append)
    assert (
        not built.was_run and "Jetson" in str(built.details) and any("Building the engine: " in step for step in steps)
    )
    assert tensorrt_record(built).precision_share > 0.99
    # Both window blocks. The demo's PSA has a single head, which TensorRT-RTX does not fuse.
    assert [sum(kernel.is_attention for kernel in profile) for profile in built.kernels] == [2, 2]
    assert output.read_bytes()[1:4] == b"trt"  # a plain plan, with nothing in front
    assert json.loads((tmp_path / "模型.engine.json").read_bytes())["build"]["engine"]["module"] == "tensorrt_rtx"
    nodes = onnx.load(graph).graph.node
    assert [node.op_type for node in nodes if "images" in node.input] == ["Cast"]  # TensorRT's rule for uint8
    again = build_engine(graph, tmp_path / "again.engine", tensorrt=SM86)
    assert (again.manifest.precision, tensorrt_record(again).kernels) == ("fp16", tensorrt_record(built).kernels)


def test_an_fp32_engine_is_not_passed_off_as_fp16(rtx, onnx_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt_graph, "to_fp16", lambda model, _: HalfGraph(model, []))
    with pytest.raises(DeployError, match="only 0% of the engine's convolution arithmetic"):
        build_engine(onnx_file, tmp_path / "m.engine", precision="fp16", tensorrt=SM86)
    assert not list(tmp_path.iterdir())


def test_a_mistyped_name_is_reported_before_a_missing_library(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt_builder, "find_library", lambda _: None)
    with pytest.raises(DeployError, match="does not exist"):
        build_engine(tmp_path / "nope.onnx")


@pytest.mark.parametrize(
    "block",
    [
        MobileMQA(64, 64),
        MobileMQA(64, 64, merge="scrambled"),
        WindowAttention(64, 7, 4),
        WindowAttention(64, 8, 4, shift=True),
        MultiQuery(64, (7, 7), "einops", "einsum"),
        Swin(64, (7, 7), shift=3, mask=-1e9),
    ],
    ids=["mqa", "scrambled", "window", "shifted", "einops", "swin"],
)
def test_a_window_block_has_one_copy_in_one_fused_kernel_and_one_copy_out(rtx, block):
    shape = (1, 64, 20, 20)
    model = optimize(to_onnx(randomised(between_convs(block, 64)), shape), "tensorrt").model
    half = to_fp16(model, [{"x": np.ones(shape, np.float32)}]).model
    (kernels,) = Builder(SM86).build(half, [], "fp16", (), silent).kernels
    letters = "".join(
        "A" if k.is_attention else "C" if k.name.startswith(("__myl_Corr", "/")) else "-" for k in kernels
    )
    assert letters.strip("-").replace("C", "") in ("-A-", "A-", "-A", "A"), letters


def test_one_window_on_one_image_is_fused_after_an_earlier_fold(rtx):
    shape, net = (1, 64, 7, 7), randomised(between_convs(MobileMQA(64, 64), 64))
    model = optimize(optimize(to_onnx(net, shape), "onnxruntime").model, "tensorrt").model
    half = to_fp16(model, [{"x": np.ones(shape, np.float32)}]).model
    (kernels,) = Builder(SM86).build(half, [], "fp16", (), silent).kernels
    assert sum(kernel.is_attention for kernel in kernels) == 1


def test_bad_options_are_refused_before_any_work(rtx, onnx_file, tmp_path):
    for arguments, cause in [
        ({"tensorrt": TensorRTOptions(sm=87)}, "on that device"),
        ({"tensorrt": TensorRTOptions(sm=86, dla=0)}, "no DLA"),
        ({"tensorrt": TensorRTOptions(sm=86, profiles=[(640, 640)])}, "up to 256x256"),
        ({"target": "cpu", "precision": "fp16"}, "no FP16"),
        ({"target": "cpu", "tensorrt": SM86}, "for TensorRT"),
        ({"precision": "int8"}, "--data"),
        ({"save_onnx": onnx_file}, "would overwrite"),
        ({"output": tmp_path / "m.cpu"}, r"ending in \.engine"),
    ]:
        with pytest.raises(DeployError, match=cause):
            build_engine(onnx_file, **arguments)


def test_with_no_tensorrt_the_error_names_both_ways_on(onnx_file, monkeypatch):
    monkeypatch.setattr(tensorrt_builder, "find_library", lambda _: None)
    with pytest.raises(DeployError, match=r"\[tensorrt\].*\[tensorrt-rtx\].*--target cpu"):
        build_engine(onnx_file, precision="fp16")


def test_an_inspectors_listing_is_read():
    tensor = {"Dimensions": [1, 8, 4, 4], "Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}
    layer = {
        "LayerType": "CaskConvolution",
        "Inputs": [tensor],
        "Outputs": [tensor],
        "Metadata": "[ONNX Layer: /a/Conv]",
    }
    layers = [{**layer, "Name": "/a/Conv + PWN"}, {**layer, "Name": "/a/Conv [profile 1] + PWN"}]
    ((first,), (_,)) = from_inspector(json.dumps({"Layers": layers}))
    assert (first.precision, first.nodes, first.bytes_moved) == ("fp16", ("/a/Conv",), 512)


def test_precision_is_read_from_a_listing_without_metadata():
    def layer(name, datatype):
        return {"Name": name, "LayerType": "CaskConvolution", "Inputs": [{"Dimensions": [1], "Datatype": datatype}]}

    layers = [layer("/a/Conv [profile 1] + PWN(x) || /b/Conv", "Half"), layer("/c/Conv [profile 1]", "Float")]
    (kernels,) = from_inspector(json.dumps({"Layers": layers}))
    assert share_in("fp16", kernels, {"/a/Conv": 0.5, "/b/Conv": 0.3, "/c/Conv": 0.2}) == pytest.approx(0.8)
    assert share_in("fp16", kernels, {"renamed": 1.0}) == 0.5
    assert share_in("int8", kernels, {"renamed": 1.0}) == 0


def test_a_cpu_engine_is_run_timed_and_folded(onnx_file, tmp_path):
    built = build_engine(onnx_file, tmp_path / "m.cpu", target="cpu")
    assert built.was_run and built.error < checks.ALLOWED_ERROR[built.manifest.precision]
    assert list(built.latency_ms) == [built.manifest.precision]
    assert [block.state for block in built.manifest.build.attention] == ["folded"] * 3
    assert Detector(built.path).description.endswith(built.manifest.precision)


def test_an_engine_that_detects_nothing_is_not_written(onnx_file, tmp_path, monkeypatch):
    convert = cpu.to_cpu_engine

    def zeroed(model, *arguments):
        weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        weight.raw_data = bytes(len(weight.raw_data))
        return convert(model, *arguments)

    monkeypatch.setattr(cpu, "to_cpu_engine", zeroed)
    with pytest.raises(DeployError, match="does not match the ONNX"):
        build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="fp32")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"nms": False}, {"dynamic": True}], ids=["default", "nms-free", "dynamic"])
def test_an_onnx_that_ultralytics_exported(checkpoint, images, tmp_path, options):
    theirs = YOLO(shutil.copy(checkpoint, tmp_path)).export(format="onnx", **options)
    engine = build_engine(theirs, target="cpu", precision="fp32")
    assert engine.manifest.strides == (8, 16, 32)
    for model in (theirs, engine.path):
        with Detector(model) as detect:
            for image in images[:3]:
                assert_like_ultralytics(detect(image), YOLO(theirs)(image, imgsz=256, verbose=False)[0])


@pytest.mark.parametrize("has_bias", [True, False])
def test_openvino_keeps_the_reshapes_around_windows_whose_outer_shapes_agree(has_bias):
    def attend(net, x):
        tiles = net.qkv(x).permute(0, 2, 3, 1).roll(2, 1).reshape(3, 4, 2, 4, 48).transpose(1, 2)
        queries, keys, values = tiles.reshape(6, 16, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
        scores = queries @ keys.transpose(2, 3)
        if has_bias:
            scores = scores + torch.arange(6 * 2 * 256.0).sin().reshape(6, 2, 16, 16)
        mixed = (scores.softmax(-1) @ values).transpose(1, 2)
        return mixed.reshape(3, 2, 4, 4, 16).transpose(1, 2).reshape(1, 12, 8, 16).roll(-2, 1).permute(0, 3, 1, 2)

    net, maps = randomised(Net(attend, qkv=torch.nn.Conv2d(16, 48, 1))), torch.randn(1, 16, 12, 8)
    converted = convert._convert(optimize(to_onnx(net, maps.shape), "cpu").model)
    compiled = convert.ov.Core().compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    (found,) = compiled(maps.numpy()).values()
    np.testing.assert_allclose(found, net(maps).detach(), atol=1e-4)


@pytest.mark.slow
def test_a_window_that_covers_the_largest_map_builds(rtx, checkpoint, tmp_path):
    grafted, _ = graft(checkpoint, tmp_path / "g.pt", Plan(("p4", "p5"), (8,)))
    built = build_engine(export(grafted, imgsz=256).path, precision="fp16", tensorrt=SM86)
    assert len(built.kernels) == 2 and tensorrt_record(built).precision_share > 0.99


def test_a_padding_as_release_0_1_0_wrote_it_is_computed_without_negative_numbers():
    def pad(_, x):
        def remainder(number):
            return number - torch.div(number, 8, rounding_mode="trunc") * 8

        return torch.nn.functional.pad(x, (0, remainder(remainder(0 - torch.as_tensor(x.shape[3])) + 8))).relu()

    model = optimize(to_onnx(Net(pad), (1, 2, 3, 5), varying=(3,)), "tensorrt").model
    assert_same(model, Net(pad), (1, 2, 3, 1), (1, 2, 3, 8), (1, 2, 3, 13))
    dividends = [node.input[0] for node in model.graph.node if node.op_type == "Div"]
    found = GraphRun(model, dividends)({"x": np.ones((1, 2, 3, 5), np.float32)})
    assert dividends and all(found[name].min() >= 0 for name in dividends)


def test_a_size_used_as_a_number_makes_no_profile_of_its_own(rtx, tmp_path):
    source = "class Block(nn.Module):\n    def forward(self, x):\n        return x / (x.shape[2] * x.shape[3] + 1) * 40"
    path, code, _ = with_user_block(tmp_path, source)
    built = build_engine(export(path, code=[code]).path, precision="fp16", tensorrt=SM86)
    assert len(built.kernels) == 2 and tensorrt_record(built).precision_share > 0.99


def test_compiled_regions_are_counted_with_their_profiles():
    def layer(name, kind, node="", tensor="x"):
        inputs = [{"Name": tensor, "Dimensions": [1], "Datatype": "Half"}]
        return {"Name": name, "LayerType": kind, "Inputs": inputs, "Metadata": f"[ONNX Layer: {node}]"}

    layers = [
        layer("[ShapeHostToDeviceCopy 0]", "ShapeHostToDevice"),
        layer("/a", "CaskConvolution", "/a"),
        layer("_gemm_mha_v2_myl1_0", "gemm", "/attention"),
        layer("__myl_Add_myl3_0", "kgen", "/add"),
        layer("__myl_Cast_myl4_0", "kgen", "/cast", "images [profile 1]"),
        layer("/a [profile 1]", "CaskConvolution", "/a"),
        layer("_gemm_mha_v2_myl5_0", "gemm", "/attention"),
        layer("_gemm_mha_v2_myl6_0", "gemm", "/attention"),
        layer("Reformat [profile 3]", "Reformat"),
    ]
    assert [len(profile) for profile in from_inspector(json.dumps({"Layers": layers}))] == [3, 3, 1]


def test_bf16_is_used_only_where_the_cpu_computes_in_it():
    def core(default):
        answers = {"OPTIMIZATION_CAPABILITIES": ["BF16", "FP32"], "INFERENCE_PRECISION_HINT": default}
        return SimpleNamespace(get_property=lambda device, name: answers[name])

    assert [cpu.has_bf16(core(kind)) for kind in (cpu.ov.Type.bf16, cpu.ov.Type.f32, cpu.ov.Type.f16)] == [1, 0, 0]
    assert cpu.has_bf16(cpu.ov.Core()) == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
