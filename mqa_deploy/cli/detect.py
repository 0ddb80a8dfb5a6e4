"""predict."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from mqa_deploy.cli.arguments import Bits, Device, Threads, parse_list, word
from mqa_deploy.cli.output import complain, progress, remark, say
from mqa_deploy.core.errors import DeployError

if TYPE_CHECKING:
    from mqa_deploy.jobs.predict.folder import Saving
    from mqa_deploy.jobs.predict.inputs import Inputs
    from mqa_deploy.jobs.predict.run import PredictRun
    from mqa_deploy.jobs.ray_predict import RayProgress

LOCAL_RAY = "local"


def predict(
    model: Annotated[Path, Argument(help="An .onnx, .cpu or .engine file.")],
    sources: Annotated[list[str], Argument(help="Images, videos, folders or globs; or one camera, URL or pipeline.")],
    save: Annotated[Path | None, Option(metavar="FOLDER", help="Write results and annotated copies here.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that another job wrote.")] = False,
    resume: Annotated[bool, Option("--resume", help="Carry on where the same job stopped.")] = False,
    formats: Annotated[str, Option("--format", help="For images: json, coco, yolo, or several with commas.")] = "json",
    draw: Annotated[bool, Option(help="Save annotated images and videos.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each image or frame.")] = False,
    conf: float = 0.25,
    iou: float = 0.7,
    max_det: int = 300,
    classes: Annotated[str | None, Option(help="Names or indices to keep, with commas.")] = None,
    agnostic: Annotated[bool, Option("--agnostic", help="Let boxes of different classes suppress each other.")] = False,
    bits: Bits = None,
    device: Device = None,
    threads: Threads = None,
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray and write Parquet to --save.")] = None,
) -> None:
    """Detect objects. Exits with 1 if any input could not be read; the others are still processed."""
    from mqa_deploy.jobs.predict.folder import Saving, job_id

    options: dict[str, Any] = {"conf": conf, "iou": iou, "max_det": max_det, "agnostic": agnostic, "bits": bits}
    options |= {"classes": parse_list(classes) if classes else None, "device": word(device), "threads": threads}
    kinds = _parse_formats(formats, can_choose=bool(save and not ray))
    folder = save or (Path("detections") if ray else None)
    if (overwrite or resume) and folder is None:
        raise DeployError("--overwrite and --resume concern saved results, and there is no --save. Add --save FOLDER.")
    inputs = _find_inputs(sources, folder)
    if inputs is None:
        _run_live(model, sources[0], options, as_json)
        return
    saving = Saving(folder, job_id(model, sources, options), kinds, draw, overwrite, resume) if folder else None
    if ray and saving:
        failures = _run_on_ray(model, inputs, saving, ray, options)
    else:
        failures = _run_here(model, inputs, saving, options, as_json)
    for problem in inputs.problems:
        complain(problem)
    if failures:
        complain(f"{failures} input(s) could not be read in full; the rest were processed.")
    if failures or inputs.problems:
        raise Exit(1)


def _parse_formats(text: str, can_choose: bool) -> list[str]:
    from mqa_deploy.jobs.predict.folder import FORMATS

    kinds = [word(name) or "" for name in parse_list(text)]
    if not kinds or not set(kinds) <= set(FORMATS) or (kinds != ["json"] and not can_choose):
        raise DeployError(f"Got --format {text}; expected some of {', '.join(FORMATS)}, with --save and without --ray.")
    return kinds


def _find_inputs(sources: list[str], folder: Path | None) -> "Inputs | None":
    """None for a live source."""
    from mqa_deploy.jobs.predict.inputs import find_inputs, remote_input
    from mqa_deploy.runtime.media.live import is_live
    from mqa_deploy.runtime.media.urls import redact
    from mqa_deploy.runtime.media.video import finite_video_at

    live = next(filter(is_live, sources), None)
    if live is None:
        return find_inputs(sources, folder)
    if len(sources) > 1:
        raise DeployError(
            f"{redact(live)} is no file here, so it is taken for a camera, URL or pipeline. Give it alone."
        )
    if video := finite_video_at(live):
        return remote_input(video)
    if folder:
        raise DeployError(
            f"{redact(live)} is live or cannot be opened; --save and --ray need a source that has an end. "
            "Check the address, or leave them out and redirect --json."
        )
    return None


def _run_here(model: Path, inputs: "Inputs", saving: "Saving | None", options: dict[str, Any], as_json: bool) -> int:
    from mqa_deploy.jobs.predict.run import PredictRun
    from mqa_deploy.runtime import Detector
    from mqa_deploy.runtime.media.video import VideoShortfall

    warnings.simplefilter("ignore", VideoShortfall)  # it is reported as an error instead
    tally = _Tally(options["max_det"])
    with Detector(model, **options) as detector:
        start = time.perf_counter()
        run = PredictRun(detector, inputs, saving, tally.add_failure, options["bits"])
        with _saying_how_far(run, saving), progress() as show, closing(run.records()) as records:
            for record in records:
                show(run.step)
                tally.add(record)
                if as_json or not saving:
                    _print(record, as_json)
    if tally.capped > 1:
        _warn_of_cap(f"In all, {tally.capped} images or frames", tally.max_det)
    seconds = time.perf_counter() - start
    summary = f"{tally.objects} objects in {tally.images} image(s), {seconds:.1f} s, with {detector.description}."
    if saving:
        summary += f" Saved in {saving.folder}" + (f", which now holds {run.how_far}." if saving.resume else ".")
    if as_json:
        remark(summary)
    else:
        say(summary)
    return tally.failures


def _run_live(model: Path, source: str, options: dict[str, Any], as_json: bool) -> None:
    from mqa_deploy.runtime import Detector, LiveSource

    tally = _Tally(options["max_det"])
    # Ctrl-C is the normal way to end it.
    with Detector(model, **options) as detector, LiveSource(source) as frames, suppress(KeyboardInterrupt):
        for index, found in enumerate(detector.stream(frames)):
            record = {**found.to_dict(), "path": frames.name, "frame": index}
            tally.add(record)
            _print(record, as_json)


def _run_on_ray(model: Path, inputs: "Inputs", saving: "Saving", address: str, options: dict[str, Any]) -> int:
    from mqa_deploy.jobs.ray_predict import RayProgress, predict_on_ray

    if inputs.videos:
        raise DeployError(f"--ray takes images only, and {inputs.videos[0].path} is a video. Run videos without it.")
    outcome, cluster = RayProgress(), None if address == LOCAL_RAY else address
    with _saying_how_far(outcome, saving):
        predict_on_ray(model, inputs.files, saving, cluster, options, outcome)
    for error in outcome.errors:
        complain(error)
    if outcome.capped:
        _warn_of_cap(f"{outcome.capped} image(s)", options["max_det"])
    say(f"Wrote {outcome.images} rows of Parquet to {saving.folder}.")
    return len(outcome.errors)


@contextmanager
def _saying_how_far(work: "PredictRun | RayProgress", saving: "Saving | None") -> Iterator[None]:
    """Whatever stops the work early: a signal, a full disk, a closed pipe or a failed GPU."""
    try:
        yield
    except BaseException:
        if work.has_begun:
            advice = (
                f" Those results are in {saving.folder}. Add --resume to the command to carry on." if saving else ""
            )
            remark(f"Stopped after {work.how_far}.{advice}")
        raise


@dataclass
class _Tally:
    max_det: int
    images: int = 0
    objects: int = 0
    capped: int = 0
    failures: int = 0

    def add(self, record: dict[str, Any]) -> None:
        self.images += 1
        self.objects += len(record["detections"])
        if len(record["detections"]) >= self.max_det:
            self.capped += 1
            if self.capped == 1:
                _warn_of_cap(_where(record), self.max_det)

    def add_failure(self, error: DeployError) -> None:
        self.failures += 1
        complain(str(error))


def _warn_of_cap(what: str, max_det: int) -> None:
    complain(f"{what} reached --max-det {max_det}, so objects may be missing. Raise --max-det.", "Warning")


def _print(record: dict[str, Any], as_json: bool) -> None:
    from mqa_deploy.jobs.predict.growing import to_json

    if as_json:
        say(to_json(record))
        return
    counts = Counter(one["class_name"] for one in record["detections"])
    say(f"{_where(record)}: {', '.join(f'{count} {name}' for name, count in counts.items()) or 'nothing'}")


def _where(record: dict[str, Any]) -> str:
    return record["path"] + "".join(f", {part} {record[part]}" for part in ("page", "frame") if part in record)


def with_ray_default(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one."""
    if "--ray" in arguments:
        after = arguments.index("--ray") + 1
        if after == len(arguments) or arguments[after].startswith("-"):
            return [*arguments[:after], LOCAL_RAY, *arguments[after:]]
    return arguments


COMMANDS = (predict,)
