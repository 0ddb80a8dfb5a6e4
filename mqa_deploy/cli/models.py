"""The commands that change or study a checkpoint: graft, train, ablate and heatmap."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mqa_deploy.cli.arguments import Code, Output, choices, optional_word, parse_list, word
from mqa_deploy.cli.output import points, remark, say, table
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.targets import engine_targets

if TYPE_CHECKING:
    from mqa_deploy.jobs.ablate import ObjectSizes, VariantResult

At = Annotated[
    str,
    Option(
        metavar="PLACES",
        help="Where to add blocks, joined by commas: p3, p4, p5, backbone-p4, neck-p5 or a layer's index.",
    ),
]
Window = Annotated[
    str, Option(metavar="SIZES", help="The window size: one for all places, one for each, or three for P3, P4 and P5.")
]
BlockName = Annotated[str, Option(metavar="mqa|window", help="The kind of block: MobileMQA or WindowAttention.")]
Mode = Annotated[
    str,
    Option(
        metavar="parallel|insert|replace", help="How a block joins the model. Only parallel starts with its accuracy."
    ),
]
Heads = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The number of attention heads. Default: 4 for mqa, up to 8 for window."),
]
Shift = Annotated[bool, Option("--shift", help="Shift the grid of windows. It needs --block window.")]
Settings = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", help="Any of Ultralytics' training settings, such as device=0.")
]
DataYaml = Annotated[Path | None, Option(metavar="FILE", help="The data YAML to train on.")]
Epochs = Annotated[int | None, Option(min=1, metavar="N", help="How many epochs to train for. Default: 300.")]
FreezeEpochs = Annotated[
    int | None,
    Option(metavar="N", help="For this many epochs, only the blocks learn. Default: 20, or half of a shorter run."),
]


def graft(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A trained YOLO26 checkpoint.")],
    output: Output = None,
    at: At = "p5",
    window: Window = "7",
    block: BlockName = "mqa",
    mode: Mode = "parallel",
    heads: Heads = None,
    shift: Shift = False,
    seed: Annotated[int, Option(metavar="N", help="The random seed for the new weights.")] = 0,
    code: Code = None,
) -> None:
    """Add attention blocks to a trained model, keeping all its weights."""
    from mqa_deploy.models.graft import Plan, graft

    plan = Plan(parse_list(at), _parse_numbers(window, "--window"), word(block), word(mode), heads, shift)
    path, blocks = graft(checkpoint, output, plan, code or (), seed)
    rows = []
    for added in blocks:
        stage = added.beside
        rows.append(
            (added.layer, f"{stage.section} P{stage.level}, {stage.name}", added.window, f"{added.parameters:,}")
        )
    table(("Layer", "In place of" if plan.mode == "replace" else "After", "Window", "Parameters"), rows)
    state = "It gives the base model's detections" if plan.mode == "parallel" else "Its accuracy is lost"
    say(f"Wrote {path}. {state} until trained: mqa-deploy train {path} --data DATA.yaml")


def train(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A checkpoint, or a model YAML such as yolo26n-mqa-p4p5.yaml.")
    ],
    settings: Settings = None,
    data: DataYaml = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FOLDER", help="The run's folder. Default: a new one in ./runs/detect."),
    ] = None,
    epochs: Epochs = None,
    freeze_epochs: FreezeEpochs = None,
    block_lr: Annotated[float, Option(metavar="FACTOR", help="Multiply the blocks' learning rate by this.")] = 1.0,
    windows: Annotated[
        str | None,
        Option(metavar="SCHEDULE", help="Change the window in training. 14:50,8 means 14 for 50 epochs, then 8."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on an interrupted run, whose last.pt is MODEL.")] = False,
) -> None:
    """Train a model with attention: the new blocks first, then everything."""
    from mqa_deploy.models import train as recipe

    options = {"output": output} | _parse_settings(settings or [])
    if epochs:
        options["epochs"] = epochs
    # Ultralytics' own spellings, data=FILE and resume=True, work too.
    data = data or options.pop("data", None)
    if resume or options.pop("resume", False):
        best = recipe.resume(model, data=data, **options)
    elif data is None:
        raise DeployError("Got no data set. Add --data DATA.yaml.")
    else:
        schedule = _parse_window_schedule(windows or "")
        best = recipe.train(model, data, frozen_epochs=freeze_epochs, block_lr=block_lr, windows=schedule, **options)
    say(f"Wrote {best}. Next: mqa-deploy export {best}")


def ablate(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="The trained base model.")],
    settings: Settings = None,
    data: DataYaml = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="The study's folder. Run again to resume.")
    ] = Path("ablation"),
    vary: Annotated[
        str, Option(metavar="window|position", help="What to change from one variant to the next.")
    ] = "window",
    value: Annotated[
        list[str] | None, Option(metavar="SIZE_OR_PLACES", help="A window or position to try. Repeatable.")
    ] = None,
    seeds: Annotated[str, Option(metavar="LIST", help="Train each variant once with each of these seeds.")] = "0,1,2",
    latency_only: Annotated[bool, Option("--latency-only", help="Only time the variants, and train nothing.")] = False,
    at: At = "p4,p5",
    window: Window = "7",
    block: BlockName = "mqa",
    mode: Mode = "parallel",
    epochs: Epochs = None,
    freeze_epochs: FreezeEpochs = None,
    target: Annotated[
        str, Option(metavar=choices(engine_targets()), help="The kind of engine that is timed and scored.")
    ] = "cpu",
    precision: Annotated[
        str | None, Option(metavar="fp32|fp16|int8", help="The engines' precision. Default: the target's own.")
    ] = None,
) -> None:
    """Compare window sizes or block positions on your data and hardware."""
    from mqa_deploy.jobs.ablate import ablate

    done = ablate(
        checkpoint,
        data,
        output,
        vary=word(vary),
        values=_parse_values(value or [], word(vary)),
        seeds=_parse_numbers(seeds, "--seeds"),
        latency_only=latency_only,
        at=parse_list(at),
        window=_parse_numbers(window, "--window"),
        block=word(block),
        mode=word(mode),
        epochs=epochs,
        freeze_epochs=freeze_epochs,
        target=word(target),
        precision=optional_word(precision),
        settings=_parse_settings(settings or []),
        on_object_sizes=_report_object_sizes,
        progress=lambda step: remark(f"Ablation: {step}"),  # a spinner would fight with Ultralytics' progress bars
    )
    _report_variants(done.variants, with_accuracy=not latency_only)
    say(f"Latency and padding are for a 1280x720 frame. The results are in {done.folder}.")


def _report_object_sizes(sizes: "ObjectSizes") -> None:
    total = max(sum(sizes.counts.values()), 1)
    rows = [(size, count, f"{count / total:.0%}") for size, count in sizes.counts.items()]
    table((f"Objects at {sizes.imgsz} px (small is under 32x32, large over 96x96)", "Count", "Share"), rows)


def _report_variants(variants: "list[VariantResult]", with_accuracy: bool) -> None:
    header = ["Variant", "Parameters", "GFLOPs", "Padding", "ms"]
    if with_accuracy:
        header += ["mAP50-95", "+-", "Small", "Medium", "Large", "Pareto"]
    rows = []
    for variant in variants:
        row = [variant.name, f"{variant.parameters:,}", f"{variant.gflops:.2f}"]
        row += [f"{variant.padding_waste:.0%}", f"{variant.latency_ms:.2f}"]
        if with_accuracy:
            row += [points(score) for score in (variant.map, variant.map_spread, *variant.by_size.values())]
            row.append("yes" if variant.is_pareto else "")
        rows.append(row)
    table(header, rows)


def heatmap(
    checkpoints: Annotated[list[Path], Argument(metavar="CHECKPOINTS", help="The checkpoints to show side by side.")],
    image: Annotated[Path, Option(metavar="FILE", help="The image to draw on.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The image file to write.")] = Path(
        "heatmap.jpg"
    ),
    at: Annotated[
        str,
        Option(metavar="PLACE", help="The feature map to draw: p3, p4 or p5 as the head reads it, or a layer's index."),
    ] = "p4",
    code: Code = None,
) -> None:
    """Draw activation maps over an image."""
    from mqa_deploy.models.heatmap import heatmap

    say(f"Wrote {heatmap(checkpoints, image, output, at, code or ())}.")


def _parse_numbers(text: str, option: str) -> list[int]:
    items = parse_list(text)
    if not items or not all(item.isdecimal() for item in items):
        raise DeployError(f"Got {option} {text}; expected whole numbers.")
    return [int(item) for item in items]


def _parse_values(texts: list[str], vary: str) -> list[str]:
    """Commas separate windows, whereas a position such as "p4,p5" is one value."""
    if vary == "window":
        return [window for text in texts for window in parse_list(text)]
    return texts


def _parse_window_schedule(text: str) -> list[tuple[int, int | None]]:
    """For example, "14:50,8" gives [(14, 50), (8, None)]: window 14 for 50 epochs, then window 8."""
    schedule = []
    for step in parse_list(text):
        window, *epochs = _parse_numbers(step.replace(":", ","), "--windows")
        schedule.append((window, epochs[0] if epochs else None))
    return schedule


def _parse_settings(pairs: list[str]) -> dict[str, Any]:
    from ultralytics.cfg import parse_key_value_pair

    for pair in pairs:
        key, _, value = pair.partition("=")
        if not key or not value:
            raise DeployError(f"Got {pair!r}; expected an Ultralytics setting as key=value, such as imgsz=640.")
    return dict(parse_key_value_pair(pair) for pair in pairs)


COMMANDS = (graft, train, ablate, heatmap)
