"""The commands that measure models: val, verify, bench, profile and inspect."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from mqa_deploy.cli.arguments import (
    Bits,
    Code,
    Conf,
    Device,
    HeadName,
    JsonFile,
    Threads,
    optional_word,
    parse_canvas,
    parse_head,
    parse_size,
)
from mqa_deploy.cli.limits import say_agreement_limits
from mqa_deploy.cli.output import points, progress, say, table

if TYPE_CHECKING:
    from mqa_deploy.measure.bench import Benchmark
    from mqa_deploy.measure.val import Validation
    from mqa_deploy.verify import Comparison

MAX_ITEMS_SHOWN = 30
MAX_CHARACTERS_SHOWN = 300

Model = Annotated[Path, Argument(metavar="MODEL", help="A checkpoint, an ONNX file or an engine.")]
Data = Annotated[
    Path, Option(metavar="FILE_OR_FOLDER", help="The images: a data YAML, a folder, a list of images or a COCO JSON.")
]
FrameFile = Annotated[
    Path | None, Option("--image", metavar="FILE", help="The image to time. Default: a generated one of --size.")
]
FrameSize = Annotated[str, Option("--size", metavar="HxW", help="The size of the generated image.")]


def val(
    model: Model,
    data: Data,
    split: Annotated[str, Option(metavar="NAME", help="The split of a data YAML to score.")] = "val",
    annotations: Annotated[
        Path | None, Option(metavar="FILE", help="A COCO JSON to use in place of YOLO labels.")
    ] = None,
    canvas: Annotated[
        str | None, Option(metavar="HxW", help="Pad every image to this input size, such as 640x640.")
    ] = None,
    max_det: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The most detections to score in an image. Default: 300, or the most objects in one.",
        ),
    ] = None,
    bits: Bits = None,
    json_file: JsonFile = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Write the precision-recall plot here. Default: beside --json.")
    ] = None,
    code: Code = None,
    head: HeadName = None,
    imgsz: Annotated[str | None, Option(metavar="N", help="The input's longest side, for a checkpoint.")] = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Measure a model's COCO mAP: overall, by object size and by class."""
    from mqa_deploy.measure.val import val

    with progress() as step:
        done = val(
            model,
            data,
            split=split,
            annotations=annotations,
            canvas=parse_canvas(canvas) if canvas else None,
            max_det=max_det,
            bits=bits,
            json_file=json_file,
            plot=plot,
            code=code or (),
            head=parse_head(head),
            imgsz=None if imgsz is None else parse_size(imgsz),
            device=optional_word(device),
            threads=threads,
            progress=step,
        )
    _report_accuracy(done)


def _report_accuracy(done: "Validation") -> None:
    accuracy = done.accuracy
    labelled_classes = [row for row in accuracy.by_class if row["objects"]]
    rows = [(row["name"], row["objects"], points(row["map"]), points(row["map50"])) for row in labelled_classes]
    table(("Class", "Objects", "mAP50-95", "mAP50"), rows)
    sizes = ", ".join(f"{size} {points(value)}" for size, value in accuracy.by_size.items())
    say(f"mAP50-95 {points(accuracy.map)}, mAP50 {points(accuracy.map50)} ({sizes})")
    left_out = f" ({len(accuracy.unreadable)} more could not be read)" if accuracy.unreadable else ""
    say(f"{accuracy.images} images{left_out}, {done.head} head, {done.runs_on}.")
    if accuracy.capped_images:
        say(
            f"{accuracy.capped_images} of them reached the cap of {accuracy.max_det} detections, which may have "
            f"dropped scores of up to {accuracy.capped_confidence:.3f}. --max-det raises it."
        )


def verify(
    models: Annotated[
        list[Path], Argument(metavar="MODELS", help="The reference, and then each model to compare with it.")
    ],
    data: Data,
    code: Code = None,
    conf: Conf = 0.25,
    bits: Bits = None,
    save: Annotated[Path, Option(metavar="FOLDER", help="Where to draw the images on which models disagree.")] = Path(
        "verify-output"
    ),
) -> None:
    """Check that models give the same detections as a reference.

    The exit status is 1 if any model disagrees with the first.
    """
    from mqa_deploy.verify import verify

    with progress() as step:
        comparisons = verify(models, data, code=code or (), conf=conf, bits=bits, save=save, progress=step)
    header = (f"Against {models[0].name}", "Tolerance", "Found", "Extra", "Score drift", "")
    table(header, [_comparison_row(comparison, conf) for comparison in comparisons])
    say_agreement_limits(comparison.precision for comparison in comparisons)
    failed = [comparison for comparison in comparisons if comparison.failures]
    for comparison in failed:
        say(f"{comparison.model}: {'; '.join(comparison.failures)}.")
        say(f"  First diverging layer: {comparison.first_layer}")
        if comparison.drawings:
            say(f"  Worst images (green: only the reference; red: only this model): {comparison.drawings[0].parent}")
    if failed:
        raise Exit(1)


def _comparison_row(comparison: "Comparison", conf: float) -> tuple[object, ...]:
    agreement = comparison.agreement
    drift, _ = agreement.drift(conf)
    return (
        comparison.model,
        comparison.precision,
        f"{agreement.recall:.2%} of {agreement.expected}",
        f"{agreement.extra_share:.2%}",
        f"{drift:.4f}",
        "FAIL" if comparison.failures else "pass",
    )


def bench(
    models: Annotated[list[Path], Argument(metavar="MODELS", help="The ONNX files and engines to time.")],
    image: FrameFile = None,
    size: FrameSize = "720x1280",
    frames: Annotated[int, Option(metavar="N", help="How many frames to time for each model.")] = 200,
    json_file: JsonFile = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Measure latency, throughput, peak memory and start-up time."""
    from mqa_deploy.measure.bench import bench

    with progress() as step:
        results = bench(
            models,
            image=image,
            size=parse_canvas(size),
            frames=frames,
            json_file=json_file,
            device=optional_word(device),
            threads=threads,
            progress=step,
        )
    _report_latency(results)
    _report_throughput(results)


def _report_latency(results: "list[Benchmark]") -> None:
    rows = []
    for result in results:
        for stage, percentiles in result.latency_ms.items():
            rows.append([result.model, stage, *(f"{ms:.2f}" for ms in percentiles.values())])
    table(("Model", "Stage", "p50 ms", "p95 ms", "p99 ms"), rows)


def _report_throughput(results: "list[Benchmark]") -> None:
    rows = []
    for result in results:
        peak = "" if result.peak_mib is None else f"{result.peak_mib:.0f}"
        rate = f"{result.frames_per_second:.0f}"
        rows.append((result.model, result.runs_on, rate, f"{result.start_seconds:.2f}", peak))
    table(("Model", "Runs on", "Streamed frames/s", "Start to first result, s", "Peak MiB"), rows)


def profile(
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX file or an engine.")],
    image: FrameFile = None,
    size: FrameSize = "720x1280",
    top: Annotated[int, Option(min=1, metavar="N", help="How many of the slowest layers to list.")] = 15,
    json_file: JsonFile = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Show where a model's time goes: by layer, by kind of layer and by block."""
    from mqa_deploy.measure.profile import profile_file

    found = profile_file(
        model, image=image, size=parse_canvas(size), json_file=json_file, device=optional_word(device), threads=threads
    )
    total = sum(found.blocks.values())
    header, rows = ["Layer", "Kind", "ms"], [[one.name, one.kind, f"{one.ms:.3f}"] for one in found.layers[:top]]
    has_peaks = any(layer.peak_share for layer in found.layers)
    if has_peaks:
        header.append("Of INT8 peak")
        for row, layer in zip(rows, found.layers, strict=False):
            row.append(f"{layer.peak_share:.0%}" if layer.peak_share else "")
    table(header, rows)
    for title, times in (("Kind", found.kinds), ("Block", found.blocks)):
        table((title, "ms", "Share"), [(name, f"{ms:.3f}", f"{ms / total:.1%}") for name, ms in times.items() if ms])
    say(f"{total:.2f} ms in all at {found.canvas[0]}x{found.canvas[1]}, with {found.runs_on}.")
    if has_peaks:
        say("Each kernel was timed on one core, and is compared with the most multiply-adds that one core can do.")


def inspect(model: Model, code: Code = None, json_file: JsonFile = None) -> None:
    """Show what a model file holds, with the state of each attention block."""
    from mqa_deploy.measure.inspect import inspect

    facts = inspect(model, code or (), json_file)
    blocks = facts.pop("attention")
    table((model.name, ""), [(name, _shortened(fact)) for name, fact in facts.items() if fact])
    if not blocks:
        say("Found no attention blocks.")
        return
    columns = [name.capitalize() for name in blocks[0] if name != "layer"]
    table(("Attention in", *columns), [list(block.values()) for block in blocks])


def _shortened(fact: Any) -> str:
    """A fact of any type as the text of one table cell."""
    if isinstance(fact, dict):
        lines = [f"{name}: {_shortened(item)}" for name, item in fact.items() if item not in (None, (), [])]
        return "\n".join(line.replace("\n", ", ") for line in lines)
    if isinstance(fact, list | tuple):
        shown = ", ".join(map(str, fact[:MAX_ITEMS_SHOWN]))
        return f"{shown}, ... ({len(fact)} in all)" if len(fact) > MAX_ITEMS_SHOWN else shown
    if isinstance(fact, float):
        return f"{fact:.3g}"
    return str(fact)[:MAX_CHARACTERS_SHOWN]


COMMANDS = (val, verify, bench, profile, inspect)
