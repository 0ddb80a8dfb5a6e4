"""A compiled engine as users meet it: thresholds, threads, the cache, other CPUs and damaged files."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import build_engine
from mqa_deploy.build.precision.int8.gate import Gate
from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.build.precision.int8.search import Candidate
from mqa_deploy.build.source import as_onnx
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun, rms_error
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.measure.profile import profile_file
from mqa_deploy.models.window_attention import WindowAttention
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.targets.cpu import build, run
from mqa_deploy.targets.cpu.compiler import machine_code, workspace
from mqa_deploy.targets.cpu.compiler.codegen import generate
from mqa_deploy.targets.cpu.compiler.instruction_sets import AVX2, supported_here
from mqa_deploy.targets.cpu.engine_file import CpuEngine, CpuRecord
from tests.support.compare import assert_identical
from tests.support.guarded import fenced_copy
from tests.support.small_detectors import CHANNELS, MANIFEST, SmallDetector, compiled_engine

pytestmark = pytest.mark.skipif(not run.instruction_set(), reason="kernels cannot be generated for this CPU")
SCENES = [
    draw_scene(np.random.default_rng(seed), *size).image for seed, size in enumerate([(360, 640), (500, 400)] * 2)
]


def test_it_says_what_runs_it(int8_engine, cli):
    assert Detector(int8_engine.path).description == f"generated {run.instruction_set().name} kernels on cpu, int8"
    assert "runs_on: generated kernels" in " ".join(cli("inspect", int8_engine.path).stdout.split())


@pytest.mark.parametrize("conf", [0.001, 0.25, 0.9, 1.0])
def test_boxes_on_demand_are_those_of_a_dense_run(int8_engine, conf):
    backend = Detector(int8_engine.path).backend
    floor = float(np.log(conf / (1 - conf))) if conf < 1 else 99.0
    for scene, other in zip(SCENES, SCENES[2:] + SCENES[:2], strict=True):
        images = letterboxed(scene, backend.manifest)
        dense = backend.infer(images)
        backend.infer(letterboxed(other, backend.manifest))  # so that nothing right is left over in the memory
        with backend.runner(1, images.shape[1:3]) as runner:
            runner.images[:], runner.logit_floor = images, floor
            runner.run()
            marked, boxes = runner.execution.marks.astype(bool), runner.execution.outputs["boxes"].copy()
        np.testing.assert_array_equal(marked, dense["logits"][0].max(axis=1) >= np.float32(floor))
        np.testing.assert_array_equal(boxes[0, marked], dense["boxes"][0, marked])
        assert conf < 0.25 or (boxes != dense["boxes"]).mean() > 0.3


def test_results_do_not_depend_on_the_threads(int8_engine):
    expected = [Detector(int8_engine.path, 0.01, threads=1)(scene) for scene in SCENES]
    for threads in (2, 3, 16):
        with Detector(int8_engine.path, 0.01, threads=threads) as detect, ThreadPoolExecutor(3) as pool:
            ways = [map(detect, SCENES * 5), detect.stream(SCENES * 5), pool.map(detect, SCENES * 5)]
            for results in ways:
                for found, wanted in zip(results, expected * 5, strict=True):
                    assert_identical(found, wanted)


def test_every_canvas_runs_on_code_that_is_generated_once(int8_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("MQA_DEPLOY_CACHE", str(tmp_path))
    expected = Detector(int8_engine.path)(SCENES[0])
    (cached,) = tmp_path.iterdir()
    with monkeypatch.context() as patched:
        patched.setattr(generate, "generate", None)
        detect = Detector(int8_engine.path)
        for canvas in sorted(detect.manifest.valid_shapes.canvases):
            assert np.isfinite(detect.backend.infer(probe_images((1, *canvas, 3)))["boxes"]).all()
        assert_identical(detect(SCENES[0]), expected)
    cached.write_bytes(cached.read_bytes()[:2000] + bytes(2000) + cached.read_bytes()[4000:])
    assert_identical(Detector(int8_engine.path)(SCENES[0]), expected)


def test_a_cpu_without_the_instructions_runs_the_same_file_in_openvino(int8_engine, monkeypatch):
    expected = Detector(int8_engine.path, conf=0.5)(SCENES[0])
    monkeypatch.setattr(run, "instruction_set", lambda: None)
    with Detector(int8_engine.path, conf=0.5) as detect:
        found = detect(SCENES[0])
        assert detect.description.startswith("OpenVINO")
    assert len(found) == len(expected) > 0
    np.testing.assert_allclose(np.sort(found.xyxy, axis=0), np.sort(expected.xyxy, axis=0), atol=3)


def test_an_engine_built_with_vnni_gives_the_same_boxes_on_avx2_and_warns(onnx_file, monkeypatch):
    if AVX2 not in supported_here():
        pytest.skip("needs AVX2")
    model, manifest = as_onnx(onnx_file)
    images = [letterboxed(scene, manifest) for scene in SCENES]
    quantiser = Quantiser(model, build.SCHEME, images)
    graph = quantiser.quantise(quantiser.sites)
    engine = build.with_program(build.to_cpu_engine(graph, manifest, CpuRecord(weight_bits=8)), Candidate(graph, {}))
    monkeypatch.setattr(run, "instruction_set", lambda: AVX2)
    with pytest.warns(UserWarning, match="built on a CPU with VNNI"):
        found = run.open_engine(engine, DeviceOptions()).infer(images[0])
    assert rms_error(found["logits"], GraphRun(model)({"images": images[0]})["logits"]) < 0.1


def test_running_needs_neither_openvino_nor_the_build_tools(int8_engine, images, cli):
    imported = cli("predict", int8_engine.path, images[0], env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip().partition(".")[0] for line in imported.splitlines()}
    assert "llvmlite" in modules and not modules & {"openvino", "onnx", "onnx_ir", "torch"}


def test_the_profile_has_no_copies_and_gives_shares_of_the_peak(int8_engine):
    layers = profile_file(int8_engine.path).layers
    assert not [
        layer for layer in layers if layer.kind in ("copy", "pointwise", "OpenVINO") and "model.0" not in layer.name
    ]
    assert all(layer.peak_share > 0 for layer in layers if layer.kind in ("convolution int8", "attention"))


def test_verify_can_see_the_tensors_between_its_kernels(int8_engine, onnx_file):
    images = letterboxed(SCENES[0], int8_engine.manifest)
    expected, found = (Detector(path).backend.inner_tensors(images) for path in (onnx_file, int8_engine.path))
    errors = [rms_error(found[name], expected[name]) for name in expected if name in found]
    assert len(errors) >= 3 and max(errors) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("faster", "description"), [("OpenVINO", "OpenVINO"), ("generated", "generated")])
def test_the_gate_judges_whichever_is_faster(onnx_file, data_yaml, tmp_path, monkeypatch, faster, description):
    judged, judge = [], Gate.judge
    monkeypatch.setattr(
        Gate, "judge", lambda gate, found, drop: judged.append(found.description) or judge(gate, found, drop)
    )
    monkeypatch.setattr(build, "latencies", lambda backends: {name: 2.0 - (name == faster) for name in backends})
    built = build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=data_yaml)
    assert set(judged) == {Detector(built.path).description} and judged[0].startswith(description)


def test_a_graph_that_cannot_be_lowered_stays_on_openvino_with_the_reason():
    graph = SmallDetector(WindowAttention(CHANNELS, 4, 2)).to_graph()
    on_openvino = build.to_cpu_engine(graph, MANIFEST, CpuRecord())
    graph.graph.node[0].attribute.append(onnx.helper.make_attribute("body", onnx.GraphProto(name="body")))
    engine, notes = build.faster_engine(on_openvino, Candidate(graph, {}))
    assert engine is on_openvino and "a branch or a loop" in notes[0]


def places_in(node):
    """Each (container, key) of a JSON document."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places_in(child)


def damaged(engine, rng):
    """With one number, name or element of its program changed, or one of its sizes."""
    document, data = json.loads(engine.program), bytearray(engine.program_data)
    if rng.random() < 0.15:
        sizes = np.frombuffer(data, np.int64, offset=document["sizes"]["offset"]).reshape(document["sizes"]["shape"])
        sizes[:, rng.integers(sizes.shape[1])] += rng.choice([-1, 1, 7, -1000, 1 << 40])
        return engine._replace(program_data=bytes(data))
    places = list(places_in(document))
    container, key = places[rng.integers(len(places))]
    old = container[key]
    if isinstance(old, int):
        container[key] = int(rng.choice([0, -1, old + 1, old - 1, 2 * old, 64, 9000, 1 << 31]))
    elif isinstance(old, str):
        container[key] = str(rng.choice([*document["size_names"], "uint8", "int16", "float32"]))
    else:
        del container[key]
    return engine._replace(program=json.dumps(document).encode())


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_program_gives_an_error_or_stays_inside_its_memory(seeds, monkeypatch):
    for module in (workspace, machine_code):
        monkeypatch.setattr(module, "aligned_bytes", lambda size: fenced_copy(np.zeros(size, np.uint8)))
    engine = compiled_engine(SmallDetector(WindowAttention(CHANNELS, 4, 2, shift=True)).to_graph())
    images, survivors = probe_images((1, 64, 96, 3)), 0
    for seed in seeds:
        with suppress(DeployError):
            run.open_engine(damaged(engine, np.random.default_rng(seed)), DeviceOptions(threads=1)).infer(images)
            survivors += 1
    assert survivors < len(seeds) / 2


def test_no_flipped_bit_in_the_archives_directory_escapes_as_another_error(int8_engine, tmp_path):
    whole, refused = int8_engine.path.read_bytes(), 0
    directory = whole.index(b"PK\1\2", len(whole) - 400)
    for bit in range(8 * 60):
        changed = bytearray(whole)
        changed[directory + bit // 8] ^= 1 << bit % 8
        (tmp_path / "m.cpu").write_bytes(changed)
        try:
            CpuEngine.load(tmp_path / "m.cpu")
        except DeployError:
            refused += 1
    assert refused > 100


def test_a_file_that_lost_its_program_is_called_damaged(int8_engine, tmp_path):
    CpuEngine.load(int8_engine.path)._replace(program=b"").save(tmp_path / "m.cpu")
    with pytest.raises(DeployError, match="truncated, damaged"):
        Detector(tmp_path / "m.cpu")
