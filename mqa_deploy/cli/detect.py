"""predict."""

import sys
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from mqa_deploy.cli.arguments import Device, Threads, parse_list, word
from mqa_deploy.cli.output import complain, progress, say
from mqa_deploy.errors import DeployError

if TYPE_CHECKING:
    from mqa_deploy.predict import Inputs, Saving
    from mqa_deploy.runtime import Detector


def predict(
    model: Annotated[Path, Argument(help="An .onnx, .cpu or .engine file.")],
    sources: Annotated[list[str], Argument(help="Pictures, videos, folders or globs; or one camera, URL or pipeline.")],
    save: Annotated[Path | None, Option(metavar="FOLDER", help="Write results and annotated copies here.")] = None,
    formats: Annotated[
        str, Option("--format", help="For pictures: json, coco, yolo, or several with commas.")
    ] = "json",
    draw: Annotated[bool, Option(help="Save annotated pictures and videos.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each picture or frame.")] = False,
    conf: float = 0.25,
    iou: float = 0.7,
    max_det: int = 300,
    classes: Annotated[str | None, Option(help="Names or indices to keep, with commas.")] = None,
    agnostic: Annotated[bool, Option("--agnostic", help="Let boxes of different classes suppress each other.")] = False,
    device: Device = None,
    threads: Threads = None,
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray and write Parquet to --save.")] = None,
) -> None:
    """Detect objects. Exits with 1 if any input could not be read; the others are still processed."""
    from mqa_deploy.predict import FORMATS, Inputs, Saving
    from mqa_deploy.runtime import Detector
    from mqa_deploy.runtime.live import is_live

    kinds = [word(name) or "" for name in parse_list(formats)]
    if not kinds or not set(kinds) <= set(FORMATS) or (kinds != ["json"] and (save is None or ray)):
        raise DeployError(
            f"Got --format {formats}; expected some of {', '.join(FORMATS)}, with --save and without --ray."
        )
    options: dict[str, Any] = {"conf": conf, "iou": iou, "max_det": max_det, "agnostic": agnostic}
    options |= {"classes": parse_list(classes) if classes else None, "device": word(device), "threads": threads}
    if any(is_live(source) and not Path(source).is_dir() for source in sources):
        if len(sources) > 1 or save or ray:
            raise DeployError("A live source has no end: give it alone, without --save or --ray, and redirect --json.")
        with Detector(model, **options) as detector:
            _live(detector, sources[0], as_json)
        return
    saving = Saving(save, kinds, draw) if save and not ray else None
    inputs = Inputs(sources, saving)
    if ray:
        failures = _on_ray(model, inputs, save or Path("detections"), ray, options)
    else:
        with Detector(model, **options) as detector:
            failures = _here(detector, inputs, saving, as_json)
    if failures:
        complain(f"{failures} input(s) could not be read; the rest were processed.")
        raise Exit(1)


def _here(detector: "Detector", inputs: "Inputs", saving: "Saving | None", as_json: bool) -> int:
    from mqa_deploy.predict import predict_pictures, predict_video
    from mqa_deploy.runtime.video import VideoFile

    failures, frames, objects, start = 0, 0, 0, time.perf_counter()

    def report(error: DeployError) -> None:
        nonlocal failures
        failures += 1
        complain(str(error))

    def show(records: Iterable[dict[str, Any]], what: str, total: int) -> None:
        nonlocal frames, objects
        for index, record in enumerate(records, 1):
            step(f"Detecting in {what} {index} of {total}")
            frames, objects = frames + 1, objects + len(record["detections"])
            if as_json or not saving:
                _print(record, as_json)

    with progress() as step:
        pictures = predict_pictures(detector, inputs, saving, report)
        show((found.to_dict() for found in pictures), "picture", len(inputs.pictures))
        for path in inputs.videos:
            try:
                video = VideoFile(path)
                show(predict_video(detector, video, inputs, saving), "frame", video.frame_count)
                video.check_complete()
            except DeployError as error:
                report(error)
    summary = (
        f"{objects} objects in {frames} picture(s), {time.perf_counter() - start:.1f} s, with {detector.description}."
    )
    print(summary, file=sys.stderr) if as_json else say(summary + (f" Saved in {saving.folder}." if saving else ""))
    return failures


def _live(detector: "Detector", source: str, as_json: bool) -> None:
    from mqa_deploy.predict import predict_live
    from mqa_deploy.runtime import LiveSource

    with LiveSource(source) as frames:
        try:
            for record in predict_live(detector, frames):
                _print(record, as_json)
        except KeyboardInterrupt:  # the normal way to end it
            return


def _on_ray(model: Path, inputs: "Inputs", folder: Path, address: str, options: dict[str, Any]) -> int:
    from mqa_deploy.distributed import predict_on_ray

    if inputs.videos:
        raise DeployError(f"--ray takes pictures only, and {inputs.videos[0]} is a video. Run videos without it.")
    outcome = predict_on_ray(model, inputs.pictures, folder, None if address == LOCAL_RAY else address, options)
    for error in outcome.errors:
        complain(error)
    say(f"Wrote {outcome.pictures} rows of Parquet to {folder}.")
    return len(outcome.errors)


def _print(record: dict[str, Any], as_json: bool) -> None:
    from mqa_deploy.predict import json_line

    if as_json:
        say(json_line(record), end="")
        return
    counts = Counter(one["class_name"] for one in record["detections"])
    where = record["path"] + (f", frame {record['frame']}" if "frame" in record else "")
    say(f"{where}: {', '.join(f'{count} {name}' for name, count in counts.items()) or 'nothing'}")


LOCAL_RAY = "local"


def with_ray_default(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one."""
    if "--ray" in arguments:
        after = arguments.index("--ray") + 1
        if after == len(arguments) or arguments[after].startswith("-"):
            return [*arguments[:after], LOCAL_RAY, *arguments[after:]]
    return arguments


COMMANDS = (predict,)
