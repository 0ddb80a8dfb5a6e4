"""`ablate`: running every variant of a study, timing the engines side by side, and writing the results."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mqa_deploy.checking.timing import medians
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, write_files
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import load_dataset, size_distribution
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.jobs.ablate.results import VariantResult, summarise
from mqa_deploy.jobs.ablate.runs import rehearse, run_variant
from mqa_deploy.jobs.ablate.study import Study
from mqa_deploy.measure.frames import frame_to_time
from mqa_deploy.measure.plots import TradeOffPoint, plot_trade_off
from mqa_deploy.measure.reports import optional_path
from mqa_deploy.models.graft import Plan
from mqa_deploy.models.train import RECIPE
from mqa_deploy.runtime import Detector

TIMING_ROUNDS = 30


class ObjectSizes(NamedTuple):
    """How many objects of the training split are small, medium and large, with the longest side at `imgsz`."""

    imgsz: int
    counts: dict[str, int]


@dataclass(frozen=True)
class Ablation:
    folder: Path
    variants: list[VariantResult]
    object_sizes: ObjectSizes | None
    """None if no data set was given."""
    plot: Path | None
    """mAP against latency. None in a study of latency only."""


def ablate(
    checkpoint: PathLike,
    data: PathLike | None = None,
    output: PathLike = "ablation",
    *,
    vary: str = "window",
    values: Sequence[int | str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    latency_only: bool = False,
    at: str | Sequence[str] = ("p4", "p5"),
    window: int | Sequence[int] = 7,
    block: str = "mqa",
    mode: str = "parallel",
    epochs: int | None = None,
    freeze_epochs: int | None = None,
    target: str = "cpu",
    precision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    on_object_sizes: Callable[[ObjectSizes], None] | None = None,
    progress: Progress = silent,
) -> Ablation:
    """Compare windows or positions, changing one thing at a time. The options are those of `mqa-deploy ablate`.

    `values` are the windows, such as 7, or the positions, such as "p4,p5", to try. `settings` are Ultralytics' own.
    `on_object_sizes` is called before any training, since the sizes help to choose what is worth trying.
    After an interruption, the same call carries on.
    """
    data = optional_path(data)
    if data is None and not latency_only:
        raise DeployError("Got no data set. Add --data DATA.yaml, or --latency-only.")
    if not seeds:
        raise DeployError("Got no seeds; expected at least one, such as 0.")
    folder = Path(output).expanduser()
    places = at.split(",") if isinstance(at, str) else at
    windows = [window] if isinstance(window, int) else window
    study = Study(
        checkpoint=Path(checkpoint).expanduser(),
        vary=vary,
        values=[str(value) for value in values],
        plan=Plan(places, windows, block, mode),
        data=None if latency_only else data,
        seeds=seeds,
        target=target,
        precision=precision,
        settings=_training_settings(settings or {}, epochs, freeze_epochs),
    )
    sizes = _object_sizes(study, data) if data else None
    if sizes and on_object_sizes:
        on_object_sizes(sizes)
    variants = run_study(study, folder, progress)
    plot = None
    if study.data and sizes:
        plot = folder / "pareto.png"
        plot_trade_off([_point(variant) for variant in variants], _title(study, study.data, sizes.imgsz), plot)
    return Ablation(folder, variants, sizes, plot)


def run_study(study: Study, folder: Path, progress: Progress = silent) -> list[VariantResult]:
    """Finished runs in `folder` are kept, and an interrupted one is resumed."""
    names = list(study.variants())
    if study.data:
        progress("Trying the variants and the target before training")
        rehearse(study)
    study.claim(folder)
    seeds = study.seeds if study.data else study.seeds[:1]  # latency does not depend on the seed
    runs = {name: [run_variant(study, name, seed, folder, progress) for seed in seeds] for name in names}
    progress("Timing the engines side by side")
    latency_ms = _time_engines({name: folder / runs[name][0].engine for name in names})
    results = summarise(runs, latency_ms)
    write_files({folder / "results.json": json.dumps([asdict(result) for result in results], indent=1).encode()})
    return results


def _training_settings(settings: Mapping[str, Any], epochs: int | None, freeze_epochs: int | None) -> dict[str, Any]:
    merged = dict(settings)
    if epochs is not None:
        merged["epochs"] = epochs
    if freeze_epochs is not None:
        merged["frozen_epochs"] = freeze_epochs
    return merged


def _object_sizes(study: Study, data: Path) -> ObjectSizes:
    imgsz = study.settings.get("imgsz") or max(load_checkpoint(study.checkpoint).imgsz)
    return ObjectSizes(imgsz, size_distribution(load_dataset(data, "train"), imgsz))


def _time_engines(engines: dict[str, Path]) -> dict[str, float]:
    frame = frame_to_time()
    with ExitStack() as stack:
        detectors = {name: stack.enter_context(Detector(engine)) for name, engine in engines.items()}
        return medians({name: partial(detect, frame) for name, detect in detectors.items()}, rounds=TIMING_ROUNDS)


def _point(variant: VariantResult) -> TradeOffPoint:
    map_points = 100 * (variant.map or 0)
    spread_points = 100 * (variant.map_spread or 0)
    return TradeOffPoint(variant.name, variant.latency_ms, map_points, spread_points, variant.is_pareto)


def _title(study: Study, data: Path, imgsz: int) -> str:
    epochs = study.settings.get("epochs", RECIPE["epochs"])
    budget = f"{epochs} epochs at {imgsz} px, {len(study.seeds)} seed(s), {study.target} engine"
    return f"{study.checkpoint.name} on {data.name}: {budget}"
