"""Which position and which window, on this data and this hardware."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mqa_deploy.build import build_engine
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.timing import medians
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import existing_file, sha256, write_files
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import load_dataset
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.graph_opt.flops import gflops
from mqa_deploy.measure.val import validate
from mqa_deploy.models.graft import Grafted, Plan, graft
from mqa_deploy.models.guards import SETTINGS_TO_REPEAT
from mqa_deploy.models.train import RECIPE, resume, train, usual_frozen_epochs
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.letterbox import plan_letterbox

POSITIONS = ("p5", "p4", "backbone-p4", "p4,p5")
WINDOWS = (4, 7, 8, 14)
FRAME = (720, 1280)


@dataclass(frozen=True)
class Study:
    """`plan` holds what stays fixed. `values` are the windows or positions to try; empty for the usual ones."""

    checkpoint: Path
    vary: str = "window"
    values: Sequence[str] = ()
    plan: Plan = field(default_factory=lambda: Plan(at=("p4", "p5")))
    data: Path | None = None
    """None measures latency only."""
    seeds: Sequence[int] = (0, 1, 2)
    target: str = "cpu"
    precision: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def variants(self) -> dict[str, Plan | None]:
        """The model without blocks, each value, and attention over the whole map as a control."""
        if self.vary == "position":
            plans = {f"at {at}": replace(self.plan, at=at.split(",")) for at in self.values or POSITIONS}
        elif self.vary == "window" and all(str(value).isdecimal() for value in self.values):
            plans = {f"window {size}": replace(self.plan, windows=(int(size),)) for size in self.values or WINDOWS}
        else:
            raise DeployError(f"Got --vary {self.vary} {list(self.values)}; expected window with sizes, or position.")
        return {"no attention": None, **plans, "global": replace(self.plan, windows=(None,), shift=False)}


@dataclass(frozen=True)
class VariantResult:
    """mAP figures are fractions, averaged over the seeds; None for a latency-only study."""

    name: str
    parameters: int
    gflops: float
    padding_waste: float
    """The share of the blocks' tokens that is padding, on the timed frame's canvas."""
    latency_ms: float
    map: float | None = None
    map_spread: float | None = None
    by_size: dict[str, float | None] = field(default_factory=dict)
    is_pareto: bool = False


def ablate(study: Study, folder: Path, progress: Progress = silent) -> list[VariantResult]:
    """Finished runs in `folder` are kept and an interrupted one is resumed, so the same call carries on."""
    variants = study.variants()
    _rehearse(study, variants, progress)
    _claim(folder, study)
    runs = {
        name: [
            _run(study, plan, seed, folder / name.replace(" ", "-").replace(",", "+") / f"seed{seed}", progress)
            for seed in (study.seeds if study.data else study.seeds[:1])
        ]
        for name, plan in variants.items()
    }
    progress("Timing the engines side by side")
    frame = probe_images((1, *FRAME, 3))[0]
    detectors = {name: Detector(folder / records[0]["engine"]) for name, records in runs.items()}
    latency = medians({name: partial(detect, frame) for name, detect in detectors.items()}, rounds=30)
    for detector in detectors.values():
        detector.close()
    results = [_summarise(name, records, latency[name]) for name, records in runs.items()]
    results = [replace(one, is_pareto=_is_pareto(one, results)) for one in results]
    write_files({folder / "results.json": json.dumps([asdict(one) for one in results], indent=1).encode()})
    return results


def _rehearse(study: Study, variants: dict[str, Plan | None], progress: Progress) -> None:
    """What would fail after hours of training fails now: a position that is not there, a target that cannot run."""
    if not study.data:
        return
    progress("Trying the variants and the target before training")
    imgsz = study.settings.get("imgsz")
    with TemporaryDirectory() as scratch:
        weights = Path(scratch, "model.pt")
        for plan in filter(None, variants.values()):
            graft(study.checkpoint, weights, plan, (), 0, imgsz)
        precision = None if study.precision == "int8" else study.precision
        Detector(build_engine(export(weights, imgsz=imgsz).path, target=study.target, precision=precision).path).close()


def _claim(folder: Path, study: Study) -> None:
    """Runs made under other settings must not be mixed in. More seeds or values may be added."""
    digest = sha256(existing_file(study.checkpoint, "a checkpoint").read_bytes())
    fixed = {
        **asdict(study),
        "checkpoint": digest,
        "data": study.data and study.data.resolve(),
        "seeds": 0,
        "values": 0,
    }
    text, path = json.dumps(fixed, default=str, sort_keys=True), folder / "study.json"
    if path.exists() and path.read_text() != text:
        raise DeployError(
            f"{folder} holds a study with other settings. Repeat those to resume, or choose a new folder."
        )
    write_files({path: text.encode()})


def _run(study: Study, plan: Plan | None, seed: int, folder: Path, progress: Progress) -> dict[str, Any]:
    record_path = folder / "result.json"
    if record_path.exists():
        return json.loads(record_path.read_text())
    progress(f"Working on {folder.parent.name}, seed {seed}")
    imgsz = study.settings.get("imgsz")
    weights, blocks = (
        graft(study.checkpoint, folder / "start.pt", plan, (), seed, imgsz) if plan else (study.checkpoint, [])
    )
    if study.data:
        weights = _train(study, weights, plan is not None, seed, folder)
    exported = export(weights, folder / "model.onnx", imgsz=imgsz)
    data = study.data if study.precision == "int8" else None
    engine = build_engine(exported.path, target=study.target, precision=study.precision, data=data).path
    record = {
        "engine": str(engine.relative_to(folder.parent.parent)),
        "parameters": sum(weight.numel() for weight in load_checkpoint(weights).model.parameters()),
        "gflops": gflops(exported.model, exported.manifest.input_shape(exported.manifest.imgsz)),
        "padding_waste": _padding_waste(blocks, plan_letterbox(FRAME, exported.manifest).canvas),
    }
    if study.data:
        with Detector(engine) as detector:
            accuracy = validate(detector, load_dataset(study.data))
        record |= {"map": accuracy.map, "by_size": accuracy.by_size}
    write_files({record_path: json.dumps(record).encode()})
    return record


def _train(study: Study, start: Path, has_blocks: bool, seed: int, folder: Path) -> Path:
    """The last epoch is scored, not the best: choosing one by its validation score would flatter noisy variants."""
    assert study.data is not None
    last = folder / "train" / "weights" / "last.pt"
    if last.exists():
        if load_checkpoint(last).is_resumable:
            resume(last, **{key: value for key, value in study.settings.items() if key in SETTINGS_TO_REPEAT})
        return last
    settings = {"val": False, "plots": False, **study.settings, "seed": seed}
    epochs = settings.get("epochs", RECIPE["epochs"])
    frozen = settings.pop("frozen_epochs", None)
    frozen = usual_frozen_epochs(epochs) if frozen is None else frozen
    if not has_blocks:  # it has nothing to learn in stage one, so it gets stage two alone
        settings["epochs"], frozen = epochs - frozen, 0
        if settings["epochs"] < 1:
            return start
    train(
        start, study.data, frozen_epochs=frozen, project=str(folder.absolute()), name="train", exist_ok=True, **settings
    )
    return last


def _padding_waste(blocks: list[Grafted], canvas: tuple[int, int]) -> float:
    real = padded = 0
    for block in blocks:
        height, width = (side >> block.beside.level for side in canvas)
        real += height * width
        padded += (height + -height % block.window) * (width + -width % block.window)
    return 1 - real / padded if blocks else 0.0


def _summarise(name: str, records: list[dict[str, Any]], latency: float) -> VariantResult:
    first = records[0]
    result = VariantResult(name, first["parameters"], first["gflops"], first["padding_waste"], latency)
    if "map" not in first:
        return result
    scores = [record["map"] for record in records]
    by_size = {
        size: None if value is None else float(np.mean([record["by_size"][size] for record in records]))
        for size, value in first["by_size"].items()
    }
    spread = float(np.std(scores, ddof=1)) if len(scores) > 1 else None
    return replace(result, map=float(np.mean(scores)), map_spread=spread, by_size=by_size)


def _is_pareto(one: VariantResult, every: list[VariantResult]) -> bool:
    return one.map is not None and not any(
        (other.map or 0) >= one.map and other.latency_ms < one.latency_ms for other in every
    )
