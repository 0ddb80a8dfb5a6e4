"""The commands that turn one kind of model file into another: export, optimize, build-engine and quantize."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mqa_deploy.cli.arguments import (
    AllowUnusedWeights,
    Bits,
    Code,
    HeadName,
    MaxDrop,
    Optimize,
    Output,
    choices,
    parse_canvas,
    parse_head,
    parse_size,
    word,
)
from mqa_deploy.cli.limits import say_engine_match, say_fp32_match, say_int8_limits
from mqa_deploy.cli.output import progress, say, table
from mqa_deploy.core.build_record import Int8Record
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.targets import TARGETS, engine_targets

if TYPE_CHECKING:
    from mqa_deploy.build.report import Built

CALIBRATION_DATA = Option(
    metavar="YAML_OR_FOLDER", help="The images to calibrate INT8 on: a data YAML's train split, or a folder."
)


def export(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A YOLO26 detection checkpoint (.pt).")],
    output: Output = None,
    code: Code = None,
    head: HeadName = None,
    imgsz: Annotated[
        str | None,
        Option(metavar="N|HxW", help="The input's longest side, or one fixed input size. Default: the checkpoint's."),
    ] = None,
    batch: Annotated[int, Option(metavar="N", help="The largest batch that the model must accept.")] = 1,
    layout: Annotated[
        str, Option(metavar="native|ultralytics", help="Choose ultralytics for a file that Ultralytics can load.")
    ] = "native",
    optimize: Optimize = True,
    allow_unused_weights: AllowUnusedWeights = False,
) -> None:
    """Export a checkpoint to ONNX, and check it against PyTorch."""
    chosen_head = parse_head(head)
    size = None if imgsz is None else parse_size(imgsz)
    with progress() as step:
        step("Loading PyTorch")
        from mqa_deploy.export import export

        done = export(
            checkpoint,
            output,
            code=code or (),
            head=chosen_head,
            imgsz=size,
            batch=batch,
            layout=word(layout),
            optimize=optimize,
            allow_unused_weights=allow_unused_weights,
            progress=step,
        )
    manifest = done.manifest
    canvas = "one canvas," if manifest.fixed_canvas else f"{len(manifest.valid_shapes.canvases)} canvases up to"
    say(
        f"Wrote {done.path}: {manifest.head} head, {len(manifest.names)} classes, "
        f"{canvas} {manifest.imgsz[0]}x{manifest.imgsz[1]}."
    )
    say_fp32_match("PyTorch", done.error, len(done.checked_shapes))
    for note in done.notes:
        say(note)


def optimize(
    model: Annotated[Path, Argument(metavar="MODEL", help="Any ONNX file.")],
    output: Output = None,
    target: Annotated[str, Option(metavar=choices(TARGETS), help="The library that will run the model.")] = "tensorrt",
) -> None:
    """Rewrite an ONNX file to run faster on one target.

    Its inputs, outputs and metadata stay the same, and the result is checked against the original.
    """
    from mqa_deploy.graph_opt.pipeline import optimize_file

    with progress() as step:
        step("Optimising and checking the graph")
        path, done = optimize_file(model, output, word(target))
    rows = []
    for report in done.reports:
        reasons = dict.fromkeys(reason for _, reason in report.declined)
        rows.append((report.name, len(report.fired), len(report.declined), "; ".join(reasons)))
    table(("Pass", "Applied", "Declined", "Because"), rows)
    say(f"Wrote {path}.")
    say_fp32_match(model.name, done.error, len(done.checked_shapes))


def build_engine(
    model: Annotated[
        Path | None,
        Argument(metavar="MODEL", help="An ONNX file or a checkpoint. Default: the only .onnx file in this folder."),
    ] = None,
    output: Output = None,
    target: Annotated[
        str, Option(metavar=choices(engine_targets()), help="The library that will run the engine.")
    ] = "tensorrt",
    fp16: Annotated[
        bool, Option("--fp16", help="Build a TensorRT engine in FP16. What would overflow stays in FP32.")
    ] = False,
    fp32: Annotated[
        bool, Option("--fp32", help="Build in FP32, which is TensorRT's default. For cpu, turn BF16 off.")
    ] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise to INT8 on --data, and fail if accuracy is lost.")] = False,
    data: Annotated[Path | None, CALIBRATION_DATA] = None,
    max_drop: MaxDrop = 1.0,
    bits: Bits = None,
    sm: Annotated[
        int | None, Option(metavar="N", help="Build with no GPU, for a compute capability such as 86 (TensorRT-RTX).")
    ] = None,
    profile: Annotated[list[str] | None, Option(metavar="HxW", help="An input size to tune for. Repeatable.")] = None,
    workspace: Annotated[int | None, Option(min=1, metavar="MIB", help="Limit TensorRT's scratch memory.")] = None,
    timing_cache: Annotated[
        Path | None, Option(metavar="FILE", help="Keep TensorRT's kernel timings here, for quicker rebuilds.")
    ] = None,
    dla: Annotated[int | None, Option(metavar="CORE", help="Use this core of a Jetson's DLA. It needs --fp16.")] = None,
    save_onnx: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the exact graph given to the builder.")
    ] = None,
    code: Code = None,
    optimize: Optimize = True,
) -> None:
    """Build a TensorRT or CPU engine, and check it against the ONNX file.

    An engine for a GPU that this machine lacks is built but not run. Check it on that GPU with verify.
    """
    precision = _chosen_precision(fp32, fp16, int8)
    from mqa_deploy import build

    canvases = tuple(parse_canvas(text) for text in profile or [])
    options = build.TensorRTOptions(sm, canvases, workspace, timing_cache, dla)
    with progress() as step:
        built = build.build_engine(
            model,
            output,
            target=word(target),
            precision=precision,
            data=data,
            max_drop=max_drop,
            bits=bits,
            tensorrt=options,
            code=code or (),
            optimize=optimize,
            save_onnx=save_onnx,
            progress=step,
        )
    _report_engine(built)


def _chosen_precision(fp32: bool, fp16: bool, int8: bool) -> str | None:
    """None leaves it to the target. --int8 may come with --fp16, since an INT8 engine's other layers are FP16."""
    if fp32 and (fp16 or int8):
        raise DeployError("Got --fp32 with a lower precision; expected one of --fp32, --fp16 and --int8.")
    if int8:
        return "int8"
    if fp16:
        return "fp16"
    return "fp32" if fp32 else None


def quantize(
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX file or a checkpoint.")],
    data: Annotated[Path, CALIBRATION_DATA],
    output: Output = None,
    max_drop: MaxDrop = 1.0,
    bits: Bits = None,
    code: Code = None,
) -> None:
    """Quantise a model to INT8 on a PC, for build-engine to build on the device.

    The result is an ONNX file for TensorRT. This machine does not need TensorRT.
    """
    from mqa_deploy import build

    with progress() as step:
        built = build.quantize(model, data, output, max_drop=max_drop, bits=bits, code=code or (), progress=step)
    say(f"Wrote {built.path}. On the device, run: mqa-deploy build-engine {built.path.name}")
    _report_int8(built.manifest.build.int8)


def _report_engine(built: "Built") -> None:
    record = built.manifest.build
    say(f"Wrote {built.path}: {built.manifest.precision}, built with {record.library}.")
    for detail in built.details:
        if isinstance(detail, str):
            say(detail)
        else:
            table(detail.header, detail.rows)
    if record.fp32_nodes:
        say(f"{len(record.fp32_nodes)} node(s) stay in fp32, starting with {record.fp32_nodes[0]}.")
    _report_int8(record.int8)
    if built.error is not None:
        say_engine_match(built.error, built.manifest.precision, built.was_run)
    if not built.was_run:
        say("The engine was built and NOT run: there is no GPU for it here. Check it there with mqa-deploy verify.")
    if built.latency_ms:
        times = ", ".join(f"{ms:.1f} ms in {precision}" for precision, ms in built.latency_ms.items())
        say(f"A 1280x720 frame takes {times}.")


def _report_int8(record: Int8Record | None) -> None:
    if record is None:
        return
    say(f"{record.share:.0%} of the convolution arithmetic is INT8, calibrated on {record.calibration_images} images.")
    rows = []
    for name, figures in record.judged_on.items():
        on_labels = ""
        if figures.labelled_drop is not None:
            on_labels = f"{figures.labelled_drop:.2f} +- {figures.labelled_error:.2f}"
        estimated = f"{figures.estimated_drop:.2f}"
        rows.append((f"{figures.images} {name}", estimated, on_labels, f"{figures.drift:.3f}", f"{figures.recall:.1%}"))
    table(("Judged on", "mAP lost, estimated", "mAP lost on the labels", "Score drift", "Recall of FP32"), rows)
    if record.max_drop is not None:
        say_int8_limits(record.max_drop)
    if record.narrow_images:
        say(
            "The calibration images are much alike, so made-up ones were added. More varied ones would be more precise."
        )


COMMANDS = (export, optimize, build_engine, quantize)
