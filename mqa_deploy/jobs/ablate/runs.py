"""One run of an ablation: grafting, training, building and scoring one variant with one seed."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mqa_deploy.build import build_engine
from mqa_deploy.core.files import write_files
from mqa_deploy.core.manifest import Canvas
from mqa_deploy.core.progress import Progress
from mqa_deploy.datasets import load_dataset
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.graph_opt.flops import gflops
from mqa_deploy.jobs.ablate.study import Study
from mqa_deploy.measure.frames import USUAL_FRAME
from mqa_deploy.measure.val import validate
from mqa_deploy.models.graft import Grafted, Plan, graft
from mqa_deploy.models.guards import SETTINGS_TO_REPEAT
from mqa_deploy.models.train import RECIPE, resume, train, usual_frozen_epochs
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.letterbox import plan_letterbox


@dataclass(frozen=True)
class Run:
    """What a finished run keeps in its result.json."""

    engine: str
    """Its path from the study's folder."""
    parameters: int
    gflops: float
    padding_waste: float
    map: float | None = None
    by_size: dict[str, float | None] = field(default_factory=dict)


def rehearse(study: Study) -> None:
    """What would fail after hours of training fails now: a position that is not there, a target that cannot run."""
    imgsz = study.settings.get("imgsz")
    with TemporaryDirectory() as scratch:
        weights = Path(scratch, "model.pt")
        for plan in study.variants().values():
            if plan is not None:
                graft(study.checkpoint, weights, plan, (), 0, imgsz)
        precision = None if study.precision == "int8" else study.precision  # calibrating would take long
        built = build_engine(export(weights, imgsz=imgsz).path, target=study.target, precision=precision)
        Detector(built.path).close()


def run_variant(study: Study, name: str, seed: int, study_folder: Path, progress: Progress) -> Run:
    """A run that has finished before is read back, and one that was interrupted is resumed."""
    folder_name = name.replace(" ", "-").replace(",", "+")
    folder = study_folder / folder_name / f"seed{seed}"
    result_file = folder / "result.json"
    if result_file.exists():
        return Run(**json.loads(result_file.read_text()))
    progress(f"Working on {folder_name}, seed {seed}")
    run = _make_run(study, study.variants()[name], seed, folder, study_folder)
    write_files({result_file: json.dumps(asdict(run)).encode()})
    return run


def _make_run(study: Study, plan: Plan | None, seed: int, folder: Path, study_folder: Path) -> Run:
    imgsz = study.settings.get("imgsz")
    weights = study.checkpoint
    blocks: list[Grafted] = []
    if plan is not None:
        weights, blocks = graft(study.checkpoint, folder / "start.pt", plan, (), seed, imgsz)
    if study.data:
        weights = _train(study, weights, study.data, seed, folder, has_blocks=plan is not None)
    exported = export(weights, folder / "model.onnx", imgsz=imgsz)
    manifest = exported.manifest
    calibration = study.data if study.precision == "int8" else None
    engine = build_engine(exported.path, target=study.target, precision=study.precision, data=calibration).path
    run = Run(
        engine=str(engine.relative_to(study_folder)),
        parameters=sum(weight.numel() for weight in load_checkpoint(weights).model.parameters()),
        gflops=gflops(exported.model, manifest.input_shape(manifest.imgsz)),
        padding_waste=_padding_waste(blocks, plan_letterbox(USUAL_FRAME, manifest).canvas),
    )
    if study.data is None:
        return run
    with Detector(engine) as detector:
        accuracy = validate(detector, load_dataset(study.data))
    return replace(run, map=accuracy.map, by_size=accuracy.by_size)


def _train(study: Study, start: Path, data: Path, seed: int, folder: Path, has_blocks: bool) -> Path:
    """The last epoch's weights, not the best's: choosing by the validation score would flatter noisy variants."""
    last = folder / "train" / "weights" / "last.pt"
    if last.exists():
        if load_checkpoint(last).is_resumable:
            resume(last, **{key: value for key, value in study.settings.items() if key in SETTINGS_TO_REPEAT})
        return last
    settings = {"val": False, "plots": False, **study.settings, "seed": seed}
    epochs = settings.get("epochs", RECIPE["epochs"])
    frozen_epochs = settings.pop("frozen_epochs", None)
    if frozen_epochs is None:
        frozen_epochs = usual_frozen_epochs(epochs)
    if not has_blocks:
        # Only the blocks learn in the frozen epochs, so a model without blocks gets just the epochs after them.
        settings["epochs"] = epochs - frozen_epochs
        frozen_epochs = 0
        if settings["epochs"] < 1:
            return start
    project = str(folder.absolute())
    train(start, data, frozen_epochs=frozen_epochs, project=project, name="train", exist_ok=True, **settings)
    return last


def _padding_waste(blocks: list[Grafted], canvas: Canvas) -> float:
    """The share of the blocks' tokens that only fill a map up to whole windows."""
    if not blocks:
        return 0.0
    real_tokens = all_tokens = 0
    for block in blocks:
        stride = 2**block.beside.level
        height, width = canvas[0] // stride, canvas[1] // stride
        windows = math.ceil(height / block.window) * math.ceil(width / block.window)
        real_tokens += height * width
        all_tokens += windows * block.window**2
    return 1 - real_tokens / all_tokens
