"""Everything that needs a GPU: `make test-gpu`, or `make test-gpu MODEL=m.onnx` where there is no PyTorch.

With PyTorch on CUDA, the CUDA layer is checked and timed around a PyTorch network. With TensorRT, an FP16 engine is
built, run and compared with its ONNX. The command fails if a check fails, or if neither could run.
"""

import importlib.util
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mqa_deploy import DeployError, Detector
from mqa_deploy.cli import explained
from mqa_deploy.demo import CHECKPOINT
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.measure.agreement import TOLERANCES, agree
from mqa_deploy.measure.bench import StageClock
from mqa_deploy.runtime.backends.cuda import CudaBackend, Profile
from mqa_deploy.runtime.cuda.driver import Gpu, Stream
from mqa_deploy.runtime.decode import anchor_grid
from mqa_deploy.runtime.tensorrt_library import TITLES, find_library

SIZES = [(1080, 1920)] * 12 + [(720, 1280), (640, 480), (333, 517), (1080, 1920)]
FRAMES = [draw_scene(np.random.default_rng(index), *size).image for index, size in enumerate(SIZES)]


class TorchNetwork:
    """A PyTorch network on our buffers and our stream."""

    def __init__(self, network: Any, manifest: Any) -> None:
        self._network, self._manifest = network, manifest

    def bind(self, shape: tuple[int, ...], images: int, boxes: int, logits: int, stream: Stream) -> None:
        import torch

        def tensor(address: int, size: tuple[int, ...], kind: str) -> Any:
            interface = {"data": (address, False), "shape": size, "typestr": kind, "version": 3}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

        rows = (shape[0], len(anchor_grid(shape[1:3], self._manifest.strides)))
        self._images = tensor(images, shape, "|u1")
        self._outputs = tensor(boxes, (*rows, 4), "<f4"), tensor(logits, (*rows, len(self._manifest.names)), "<f4")
        # PyTorch's allocator needs its own capture, so its graph is made here and nested in ours.
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        self._forward()
        torch.cuda.synchronize()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._forward()
        self._graph.instantiate()

    def enqueue(self, stream: Stream) -> None:
        from mqa_deploy.runtime.cuda.driver import api, call

        status, state, _, graph, before, *_ = api().cuStreamGetCaptureInfo(stream.handle)
        if int(status) or not int(state):
            call("cuGraphLaunch", self._graph.raw_cuda_graph_exec(), stream.handle)
            return
        node = call("cuGraphAddChildGraphNode", graph, before, len(before), self._graph.raw_cuda_graph())
        replaces = int(api().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        call("cuStreamUpdateCaptureDependencies", stream.handle, [node], None, 1, replaces)

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        raise DeployError("Use PyTorch's own profiler.")

    def _forward(self) -> None:
        for target, result in zip(self._outputs, self._network(self._images), strict=True):
            target.copy_(result)


def check(what: str, holds: bool) -> None:
    print(f"{'pass' if holds else 'FAIL'}: {what}")
    if not holds:
        sys.exit(1)


def check_backend(name: str, detect: Detector, reference: Detector, precision: str) -> None:
    options = {"conf": 0.05}
    serial: list[Any] = [detect(frame, **options) for frame in FRAMES]
    agreement = agree([reference(frame, **options) for frame in FRAMES], serial, TOLERANCES[precision])
    check(f"{name} finds {agreement.recall:.1%} of {agreement.expected} reference boxes", agreement.recall >= 0.97)
    with ThreadPoolExecutor(8) as pool:
        threaded: list[Any] = list(pool.map(partial(detect, **options), FRAMES * 4))
    same = all(np.array_equal(a.xyxy, b.xyxy) for a, b in zip(threaded, serial * 4, strict=True))
    check(f"{name} gives eight threads the serial results", same)


def around_the_network(backend: CudaBackend) -> float:
    """Median milliseconds outside the network, for a 1080p frame."""
    clock = StageClock(backend)
    detect = Detector(clock)
    for _ in range(200):
        clock.timed_call(detect, FRAMES[0])
    return float(np.median([stage["pre"] + stage["post"] for stage in clock.stages[50:]]))


def with_pytorch(gpu: Gpu) -> None:
    import torch
    from ultralytics import YOLO

    from mqa_deploy.export.backend import TorchBackend
    from mqa_deploy.export.checkpoint import load_checkpoint
    from mqa_deploy.export.exporter import describe
    from mqa_deploy.export.network import Network
    from mqa_deploy.runtime.backends import Placing

    def open_network() -> TorchNetwork:
        return TorchNetwork(Network(load_checkpoint(CHECKPOINT), manifest.head).cuda(), manifest)

    checkpoint = load_checkpoint(CHECKPOINT)
    manifest, _ = describe(checkpoint, imgsz=640)
    profiles = [Profile(manifest.input_shape((32, 32)), manifest.input_shape(manifest.imgsz), open_network)]
    reference = Detector(TorchBackend(checkpoint, Placing(), imgsz=640))
    fast, plain = (CudaBackend(manifest, gpu, profiles, "PyTorch", is_fast) for is_fast in (True, False))
    for name, backend in {"the plain path": plain, "the fast path": fast}.items():
        check_backend(name, Detector(backend), reference, "half")  # cuDNN computes in TF32
    on_gpu, on_host = Detector(fast)(torch.from_numpy(FRAMES[0]).cuda()), Detector(fast)(FRAMES[0])
    check("a frame on the GPU gives the host frame's boxes", agree([on_host], [on_gpu], TOLERANCES["half"]).recall == 1)
    model: Any = YOLO(CHECKPOINT)
    speeds = [model(FRAMES[0], imgsz=640, device=0, verbose=False)[0].speed for _ in range(200)][50:]
    theirs, ours = np.median([one["preprocess"] + one["postprocess"] for one in speeds]), around_the_network(fast)
    print(f"Outside the network, 1080p: Ultralytics {theirs:.2f} ms, ours {ours:.2f} ms, {theirs / ours:.1f}x")


def with_tensorrt(model: Path | None, folder: Path) -> None:
    from mqa_deploy.build import build_engine

    if model is None:
        from mqa_deploy.export import export

        model = export(CHECKPOINT, folder / "shapes.onnx").path or Path()
    built = build_engine(model, folder / "m.engine", precision="fp16")
    check(f"{built.manifest.build['library']} ran its engine, in {built.latency_ms} ms", built.was_run)
    with Detector(built.path) as detect:
        check_backend("the engine", detect, Detector(model), "half")


def main() -> None:
    warnings.filterwarnings("error", "The fast GPU path is off")
    gpu, ran = Gpu(), False
    print(f"On {gpu.name}, SM {gpu.sm}")
    if importlib.util.find_spec("ultralytics") and importlib.import_module("torch").cuda.is_available():
        with_pytorch(gpu)
        ran = True
    if any(map(find_library, TITLES)):
        with tempfile.TemporaryDirectory() as folder:
            with_tensorrt(Path(sys.argv[1]) if sys.argv[1:] else None, Path(folder))
        ran = True
    check("PyTorch with CUDA, or TensorRT, is installed", ran)


if __name__ == "__main__":
    with explained():
        main()
