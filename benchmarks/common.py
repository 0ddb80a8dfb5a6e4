"""The models that benchmarks compare, each made once and kept under build/bench."""

import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mqa_deploy.build import build_engine
from mqa_deploy.build.precision.int8 import search
from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.build.precision.int8.sensitivity import choose_int8_sites
from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.build.source import as_onnx
from mqa_deploy.core.files import write_files
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.progress import silent
from mqa_deploy.datasets import load_dataset
from mqa_deploy.export import export
from mqa_deploy.export.check import images_to_check
from mqa_deploy.graph_opt import optimize
from mqa_deploy.runtime.media.images import load_image
from mqa_deploy.runtime.media.video import VideoFile
from mqa_deploy.targets.cpu.build import faster_engine, scheme_for_this_cpu, to_cpu_engine
from mqa_deploy.targets.cpu.engine_file import CpuEngine, CpuRecord

WORK = Path("build/bench")
FEW_IMAGES = 8


class Models:
    """`data` is a folder with checkpoints/ and data/, laid out as docs/benchmarks.md describes."""

    def __init__(self, data: Path, checkpoint: Path | None = None, imgsz: int = 640) -> None:
        self.data, self.imgsz = data.resolve(), imgsz
        self.is_only_timed = checkpoint is not None or imgsz != 640
        """Whether its accuracy is never reported, so that both tools may calibrate it on a few images."""
        self.code = self.data / "checkpoints" / "user_blocks.py"
        self.coco, self.calibration = self.data / "data/coco/coco.yaml", self.data / "data/coco/images/calib"
        source = checkpoint or self.data / "checkpoints" / "yolo26n-mqa.pt"
        self.folder = WORK / f"{source.stem}-{imgsz}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.checkpoint = Path(shutil.copyfile(source, self.folder / "model.pt"))
        paste_blocks(self.code)

    def ours(self, kind: str) -> Path:
        """`kind` is "onnx", "cpu" or "int8"."""
        path = self.folder / {"onnx": "ours.onnx", "cpu": "ours.cpu", "int8": "ours-int8.cpu"}[kind]
        if not path.exists() and kind == "onnx":
            export(self.checkpoint, path, code=[self.code], imgsz=self.imgsz)
        elif not path.exists() and kind == "int8" and self.is_only_timed:
            quantised_for_timing(self.ours("onnx"), self.calibration).save(path)
        elif not path.exists():
            int8: dict[str, Any] = {"precision": "int8", "data": self.calibration} if kind == "int8" else {}
            build_engine(self.ours("onnx"), path, target="cpu", **int8)
        return path

    def theirs(self, kind: str) -> Path:
        """`kind` is "pt", "onnx", "openvino", "int8" or "engine", exported with Ultralytics' defaults."""
        from ultralytics import YOLO

        from mqa_deploy.export.ultralytics_internals import no_downloads

        if kind == "pt":
            return self.checkpoint
        suffix = {"onnx": ".onnx", "engine": ".engine"}.get(kind, f"_{kind}_openvino_model")
        path = self.folder / f"theirs{suffix}"
        if not path.exists():
            options: dict[str, Any] = {"format": kind, "quantize": 16 if kind == "engine" else None}
            if kind == "int8":
                options = {"format": "openvino", "quantize": 8, "data": self._calibration_yaml()}
                options["fraction"] = FEW_IMAGES / 128 if self.is_only_timed else 1.0
            with no_downloads():
                Path(YOLO(self.checkpoint).export(imgsz=self.imgsz, **options)).rename(path)
        return path

    def frame(self, size: tuple[int, int] = (720, 1280)) -> np.ndarray:
        """A ball game, with about nine objects."""
        return cv2.resize(load_image(self.calibration / "000000000544.jpg", 3), size[::-1])

    def video(self) -> VideoFile:
        return VideoFile(self.data / "data/video/car-detection.mp4")

    def _calibration_yaml(self) -> Path:
        """A copy, since Ultralytics calibrates on `val` and writes a cache beside the labels."""
        for kind in ("images", "labels"):
            shutil.copytree(self.coco.parent / kind / "calib", WORK / "calib" / kind, dirs_exist_ok=True)
        names = self.coco.read_text().partition("names:")[2]
        path = (WORK / "calib" / "calib.yaml").resolve()
        path.write_text(f"train: images\nval: images\nnames:{names}")
        return path


def quantised_for_timing(onnx_file: Path, images: Path) -> CpuEngine:
    """With the usual share in INT8, but with the other layers chosen at random, and no gate.

    An untrained model finds no objects to judge by.
    """
    model, manifest = as_onnx(onnx_file)
    graph, scheme, dataset = optimize(model, "cpu").model, scheme_for_this_cpu(), load_dataset(images)
    quantiser = search.calibrate(graph, manifest, dataset.subset(dataset.images[:FEW_IMAGES]), scheme, silent)
    rng = np.random.default_rng(0)
    sensitivity = {site: rng.random() * site.share for site in quantiser.sites}
    sites = choose_int8_sites(sensitivity, search.SHARES[0], thorough=True)
    return engine_without_gate(quantiser, sites, manifest)


def engine_without_gate(quantiser: Quantiser, sites: list[Site], manifest: Manifest) -> CpuEngine:
    candidate = search.Candidate(quantiser.quantise(sites), quantiser.float_peaks(sites))
    record = CpuRecord("f32", scheme_for_this_cpu().weight_bits)
    return faster_engine(to_cpu_engine(candidate.model, replace(manifest, precision="int8"), record), candidate)[0]


def paste_blocks(code: Path) -> None:
    """What an Ultralytics user does to open the checkpoint, without editing site-packages."""
    from ultralytics.nn.modules import block

    if not hasattr(block, "MobileMQA"):
        vars(block)["MobileMQA"] = runpy.run_path(str(code))["MobileMQA"]
        vars(block)["MobileMQA"].__module__ = block.__name__


def markdown(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def publish(page: Path, name: str, text: str) -> None:
    """Print `text`, and put it between the page's markers of that name."""
    print(text)
    pattern = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
    updated, count = re.subn(pattern, lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text(), flags=re.S)
    if count != 1:
        raise SystemExit(f"{page} has {count} places marked <!-- {name} -->; expected one.")
    write_files({page: updated.encode()})


def machine() -> str:
    import openvino
    import ultralytics

    from mqa_deploy.runtime.backends import DeviceOptions
    from mqa_deploy.runtime.backends.onnxruntime import ort

    cpu = openvino.Core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    libraries = f"OpenVINO {openvino.__version__.partition('-')[0]}, ONNX Runtime {ort.__version__}"
    return f"{DeviceOptions().cores} cores of an {cpu}; Ultralytics {ultralytics.__version__}, {libraries}"


def scaled_up(scale: str) -> Path:
    """An untrained model with two MobileMQA blocks: the right arithmetic for a scale whose weights we lack."""
    import torch
    from ultralytics.nn.tasks import DetectionModel

    from mqa_deploy.models import register

    path = WORK / f"yolo26{scale}-mqa.pt"
    if not path.exists():
        register()
        torch.manual_seed(0)
        model = DetectionModel(f"yolo26{scale}-mqa-p4p5.yaml", verbose=False)
        # With BatchNorm's initial statistics the signal dies out, and with a gain of 1 it amplifies rounding errors.
        for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
            torch.nn.init.constant_(norm.weight, 0.25)
        # The statistics cover the extreme images of the export's check too, which would otherwise blow it up.
        images = torch.from_numpy(np.concatenate(list(images_to_check([(1, 320, 320, 3)])))).permute(0, 3, 1, 2) / 255
        torch.optim.swa_utils.update_bn([images], model)
        torch.save({"model": model.half(), "train_args": {"imgsz": 640}}, path)
    return path


def with_swin_block(data: Path) -> Path:
    """Stock yolo26n with a WindowAttention block beside its neck's P4 stage."""
    from mqa_deploy.models.graft import Plan, graft

    path = WORK / "yolo26n-swin.pt"
    if not path.exists():
        graft(data / "checkpoints/yolo26n.pt", path, Plan(at=["neck-p4"], block="window"))
    return path
