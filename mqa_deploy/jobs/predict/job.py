"""`predict`: checking the options, and running on files, on a live source or on Ray."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.jobs.predict.folder import FORMATS, Saving, job_id
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.inputs import Inputs, find_inputs, remote_input
from mqa_deploy.jobs.predict.report import Predicted, Reporter
from mqa_deploy.jobs.predict.run import PredictRun
from mqa_deploy.runtime import Detector, LiveSource
from mqa_deploy.runtime.media.live import is_live
from mqa_deploy.runtime.media.urls import redact
from mqa_deploy.runtime.media.video import finite_video_at

Source = PathLike | int
RAY_FOLDER = "detections"


def predict(
    model: PathLike,
    sources: Source | Iterable[Source],
    *,
    save: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    formats: str | Sequence[str] = "json",
    draw: bool = True,
    conf: float = 0.25,
    iou: float = 0.7,
    max_det: int = 300,
    classes: int | str | Iterable[int | str] | None = None,
    agnostic: bool = False,
    bits: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    ray: bool | str = False,
    on_record: Callable[[Record], None] | None = None,
    on_error: Callable[[DeployError], None] | None = None,
    on_stop: Callable[[Predicted], None] | None = None,
    progress: Progress = silent,
) -> Predicted:
    """Detect objects in images, videos, folders and globs, or in one camera, URL or pipeline.

    The options are those of `mqa-deploy predict`. `ray` is a cluster's address, or True to start Ray on this machine.

    `on_record` gets the JSON record of each image, page or frame, after it has been saved.
    `on_error` gets each bad input. The other inputs are still processed, and the result lists the bad ones too.
    `on_stop` gets the totals so far if an exception ends a job that has begun. That exception is then raised.

    A live source runs until KeyboardInterrupt (Ctrl-C), which is its normal end. `on_record` may raise that too.
    """
    model = Path(model).expanduser()
    names = [str(source) for source in _as_list(sources)]
    chosen_formats = _as_list(formats)
    _check_formats(chosen_formats, can_choose=bool(save) and not ray)
    folder = _output_folder(save, on_ray=bool(ray))
    if folder is None and (overwrite or resume):
        raise DeployError("--overwrite and --resume concern saved results, and there is no --save. Add --save FOLDER.")
    detector_options: dict[str, Any] = {
        "conf": conf,
        "iou": iou,
        "max_det": max_det,
        "classes": None if classes is None else _as_list(classes),
        "agnostic": agnostic,
        "bits": bits,
        "device": device,
        "threads": threads,
    }
    reporter = Reporter(Predicted(folder), max_det, on_record, on_error, on_stop, progress)

    inputs = _finite_inputs(names, folder)
    if inputs is None:
        _run_live(model, names[0], detector_options, reporter)
        return reporter.totals

    saving = None
    if folder:
        saving = Saving(folder, job_id(model, names, detector_options), chosen_formats, draw, overwrite, resume)
    if ray and saving:
        from mqa_deploy.jobs.predict.ray_job import run_on_ray

        address = ray if isinstance(ray, str) else None
        run_on_ray(model, inputs, saving, address, detector_options, reporter)
    else:
        _run_here(model, inputs, saving, detector_options, reporter)
    for problem in inputs.problems:
        reporter.skipped(problem)
    return reporter.totals


def _as_list(one_or_many: Any) -> list[Any]:
    is_many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str)
    return list(one_or_many) if is_many else [one_or_many]


def _check_formats(formats: list[str], can_choose: bool) -> None:
    are_known = bool(formats) and set(formats) <= set(FORMATS)
    is_default = formats == ["json"]
    if not are_known or not (is_default or can_choose):
        raise DeployError(
            f"Got --format {','.join(formats)}; expected some of {', '.join(FORMATS)}, with --save and without --ray."
        )


def _output_folder(save: PathLike | None, on_ray: bool) -> Path | None:
    if save:
        return Path(save).expanduser()
    return Path(RAY_FOLDER) if on_ray else None


def _finite_inputs(sources: list[str], folder: Path | None) -> Inputs | None:
    """The images and videos that the sources name, or None for one live source."""
    if not sources:
        raise DeployError("Got no sources; expected images, videos, folders or globs, or one camera, URL or pipeline.")
    address = next(filter(is_live, sources), None)
    if address is None:
        return find_inputs(sources, folder)
    if len(sources) > 1:
        raise DeployError(
            f"{redact(address)} is no file here, so it is taken for a camera, URL or pipeline. Give it alone."
        )
    if video := finite_video_at(address):
        return remote_input(video)
    if folder:
        raise DeployError(
            f"{redact(address)} is live or cannot be opened; --save and --ray need a source that has an end. "
            "Check the address, or leave them out and redirect --json."
        )
    return None


def _run_here(
    model: Path, inputs: Inputs, saving: Saving | None, detector_options: dict[str, Any], reporter: Reporter
) -> None:
    totals = reporter.totals
    with Detector(model, **detector_options) as detector:
        totals.runs_on = detector.description
        start = time.perf_counter()
        run = PredictRun(detector, inputs, saving, reporter.bad_input, detector_options["bits"])
        is_complete = False
        try:
            with closing(run.records()) as records:
                for record in records:
                    reporter.progress(run.step)
                    reporter.record(record)
            is_complete = True
        finally:
            totals.how_far = run.how_far
            totals.seconds = time.perf_counter() - start
            if run.has_begun and not is_complete:
                reporter.stopped()


def _run_live(model: Path, source: str, detector_options: dict[str, Any], reporter: Reporter) -> None:
    totals = reporter.totals
    totals.is_live = True
    with Detector(model, **detector_options) as detector, LiveSource(source) as frames:
        totals.runs_on = detector.description
        start = time.perf_counter()
        with suppress(KeyboardInterrupt):
            reporter.progress(f"Reading {frames.name}")
            for index, found in enumerate(detector.stream(frames)):
                reporter.record({**found.to_dict(), "path": frames.name, "frame": index})
        totals.how_far = f"{totals.images} frames of {frames.name}"
        totals.seconds = time.perf_counter() - start
