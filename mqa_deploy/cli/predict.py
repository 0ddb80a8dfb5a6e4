"""The predict command."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from mqa_deploy.cli.arguments import Bits, Conf, Device, Threads, optional_word, parse_list, word
from mqa_deploy.cli.output import complain, json_line, progress, remark, say

if TYPE_CHECKING:
    from mqa_deploy.jobs.predict import Predicted, Record

LOCAL_RAY = "local"


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .cpu or .engine file.")],
    sources: Annotated[
        list[str], Argument(metavar="SOURCES", help="Images, videos, folders or globs; or one camera, URL or pipeline.")
    ],
    save: Annotated[Path | None, Option(metavar="FOLDER", help="Write results and annotated copies here.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that another job wrote.")] = False,
    resume: Annotated[bool, Option("--resume", help="Carry on where the same job stopped.")] = False,
    formats: Annotated[
        str,
        Option("--format", metavar="LIST", help="Save the results of images as json, coco or yolo, joined by commas."),
    ] = "json",
    draw: Annotated[bool, Option(help="Save annotated images and videos.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each image or frame.")] = False,
    conf: Conf = 0.25,
    iou: Annotated[
        float, Option(metavar="FRACTION", help="NMS drops a box that overlaps a better one by more than this.")
    ] = 0.7,
    max_det: Annotated[int, Option(metavar="N", help="The most detections to keep in one image.")] = 300,
    classes: Annotated[
        str | None, Option(metavar="LIST", help="Keep only these classes: names or indices, joined by commas.")
    ] = None,
    agnostic: Annotated[bool, Option("--agnostic", help="Let boxes of different classes suppress each other.")] = False,
    bits: Bits = None,
    device: Device = None,
    threads: Threads = None,
    ray: Annotated[
        str | None,
        Option(metavar="[ADDRESS]", help="Run on a Ray cluster, by default a new one here, and save Parquet files."),
    ] = None,
) -> None:
    """Detect objects in images, videos or a live source.

    If an input cannot be read, the others are still processed and the exit status is 1.
    """
    from mqa_deploy.jobs.predict import predict

    printer = _RecordPrinter(as_json, max_det, is_saved=save is not None)
    with progress() as step:
        done = predict(
            model,
            sources,
            save=save,
            overwrite=overwrite,
            resume=resume,
            formats=[word(name) for name in parse_list(formats)],
            draw=draw,
            conf=conf,
            iou=iou,
            max_det=max_det,
            classes=parse_list(classes) if classes else None,
            agnostic=agnostic,
            bits=bits,
            device=optional_word(device),
            threads=threads,
            ray=ray or False,
            on_record=None if ray else printer.show,
            on_error=lambda error: complain(str(error)),
            on_stop=_say_how_far,
            progress=step,
        )
    if ray:
        _summarise_ray(done, max_det)
    elif not done.is_live:
        _summarise(done, max_det, resume, as_json)
    if done.errors:
        complain(f"{len(done.errors)} input(s) could not be read in full; the rest were processed.")
    if done.errors or done.skipped:
        raise Exit(1)


def with_ray_default(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one."""
    if "--ray" in arguments:
        after = arguments.index("--ray") + 1
        if after == len(arguments) or arguments[after].startswith("-"):
            return [*arguments[:after], LOCAL_RAY, *arguments[after:]]
    return arguments


class _RecordPrinter:
    """Prints each record, and warns of the first one that reaches --max-det."""

    def __init__(self, as_json: bool, max_det: int, is_saved: bool) -> None:
        self._as_json = as_json
        self._max_det = max_det
        self._is_saved = is_saved
        self._has_warned = False

    def show(self, record: "Record") -> None:
        if not self._has_warned and len(record["detections"]) >= self._max_det:
            self._has_warned = True
            _warn_of_cap(_where(record), self._max_det)
        if self._as_json:
            say(json_line(record))
        elif not self._is_saved:
            say(f"{_where(record)}: {_objects_in(record)}")


def _where(record: "Record") -> str:
    positions = [f"{unit} {record[unit]}" for unit in ("page", "frame") if unit in record]
    return ", ".join([record["path"], *positions])


def _objects_in(record: "Record") -> str:
    counts = Counter(detection["class_name"] for detection in record["detections"])
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"


def _warn_of_cap(what: str, max_det: int) -> None:
    complain(f"{what} reached --max-det {max_det}, so objects may be missing. Raise --max-det.", "Warning")


def _say_how_far(so_far: "Predicted") -> None:
    message = f"Stopped after {so_far.how_far}."
    if so_far.folder:
        message += f" Those results are in {so_far.folder}. Add --resume to the command to carry on."
    remark(message)


def _summarise(done: "Predicted", max_det: int, resume: bool, as_json: bool) -> None:
    if done.capped > 1:  # the first has had a warning of its own
        _warn_of_cap(f"In all, {done.capped} images or frames", max_det)
    summary = f"{done.objects} objects in {done.images} image(s), {done.seconds:.1f} s, with {done.runs_on}."
    if resume:
        summary += f" Saved in {done.folder}, which now holds {done.how_far}."
    elif done.folder:
        summary += f" Saved in {done.folder}."
    if as_json:  # standard output must hold nothing but JSON
        remark(summary)
    else:
        say(summary)


def _summarise_ray(done: "Predicted", max_det: int) -> None:
    if done.capped:
        _warn_of_cap(f"{done.capped} image(s)", max_det)
    say(f"Wrote {done.images} rows of Parquet to {done.folder}.")


COMMANDS = (predict,)
