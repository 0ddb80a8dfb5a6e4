"""graft, train, ablate and heatmap."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mqa_deploy.cli.arguments import Code, Output, choices, optional_word, parse_list, word
from mqa_deploy.cli.output import complain, say, table
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.targets import engine_targets

if TYPE_CHECKING:
    from mqa_deploy.models.graft import Plan

At = Annotated[str, Option(help="Places, with commas: p3, p4, p5, backbone-p4, neck-p5 or a layer's index.")]
Window = Annotated[str, Option(help="One size, one for each place, or three for P3,P4,P5.")]
BlockName = Annotated[str, Option(metavar="mqa|window", help="MobileMQA or WindowAttention.")]
Mode = Annotated[str, Option(metavar="parallel|insert|replace", help="parallel starts with the base's accuracy.")]
Heads = Annotated[int | None, Option(min=1, help="Default: 4 for mqa, up to 8 for window.")]
Shift = Annotated[bool, Option("--shift", help="Shift the window grid (--block window).")]
Settings = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Ultralytics settings, e.g. device=0.")]
Epochs = Annotated[int | None, Option(min=1, help="Default: 300.")]
FreezeEpochs = Annotated[int | None, Option(help="Epochs in which only the blocks learn. Default: 20, or half.")]


def graft(
    checkpoint: Annotated[Path, Argument(help="A trained YOLO26 checkpoint.")],
    output: Output = None,
    at: At = "p5",
    window: Window = "7",
    block: BlockName = "mqa",
    mode: Mode = "parallel",
    heads: Heads = None,
    shift: Shift = False,
    seed: int = 0,
    code: Code = None,
) -> None:
    """Add attention blocks to a trained model, keeping all its weights."""
    from mqa_deploy.models.graft import graft

    plan = _plan(at, window, block, mode, heads, shift)
    path, blocks = graft(checkpoint, output, plan, code or (), seed)
    rows = [
        (one.layer, f"{one.beside.section} P{one.beside.level}, {one.beside.name}", one.window, f"{one.parameters:,}")
        for one in blocks
    ]
    table(("Layer", "In place of" if plan.mode == "replace" else "After", "Window", "Parameters"), rows)
    state = "It gives the base model's detections" if plan.mode == "parallel" else "Its accuracy is lost"
    say(f"Wrote {path}. {state} until trained: mqa-deploy train {path} --data DATA.yaml")


def train(
    model: Annotated[Path, Argument(help="A checkpoint, or a model YAML such as yolo26n-mqa-p4p5.yaml.")],
    settings: Settings = None,
    data: Annotated[Path | None, Option(help="A data YAML.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The run's folder. Default: a new one in ./runs/detect.")
    ] = None,
    epochs: Epochs = None,
    freeze_epochs: FreezeEpochs = None,
    block_lr: Annotated[float, Option(help="Multiplies the blocks' learning rate.")] = 1.0,
    windows: Annotated[str | None, Option(metavar="14:50,8", help="Window 14 for 50 epochs, then 8.")] = None,
    resume: Annotated[bool, Option("--resume", help="MODEL is the last.pt of an interrupted run.")] = False,
) -> None:
    """Train with the attention recipe: the new blocks first, then everything."""
    from mqa_deploy.models import train as recipe

    options = {"output": output} | _settings(settings, epochs)
    data = data or options.pop("data", None)
    if resume or options.pop("resume", False):
        best = recipe.resume(model, data=data, **options)
    elif data is None:
        raise DeployError("Got no data set. Add --data DATA.yaml.")
    else:
        steps = [_numbers(step.replace(":", ","), "--windows") for step in parse_list(windows or "")]
        schedule = [(step[0], step[1] if step[1:] else None) for step in steps]
        best = recipe.train(model, data, frozen_epochs=freeze_epochs, block_lr=block_lr, windows=schedule, **options)
    say(f"Wrote {best}. Next: mqa-deploy export {best}")


def ablate(
    checkpoint: Annotated[Path, Argument(help="The trained base model.")],
    settings: Settings = None,
    data: Annotated[Path | None, Option(help="A data YAML.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The study's folder. Run again to resume.")] = Path(
        "ablation"
    ),
    vary: Annotated[str, Option(metavar="window|position")] = "window",
    value: Annotated[list[str] | None, Option(help="A window or position to try. Repeatable.")] = None,
    seeds: str = "0,1,2",
    latency_only: Annotated[bool, Option("--latency-only", help="Train nothing.")] = False,
    at: At = "p4,p5",
    window: Window = "7",
    block: BlockName = "mqa",
    mode: Mode = "parallel",
    epochs: Epochs = None,
    freeze_epochs: FreezeEpochs = None,
    target: Annotated[
        str, Option(metavar=choices(engine_targets()), help="The engine that is timed and scored.")
    ] = "cpu",
    precision: Annotated[str | None, Option(metavar="fp32|fp16|int8", help="Default: the target's own.")] = None,
) -> None:
    """Compare windows or positions on your data and hardware, changing one thing at a time."""
    from mqa_deploy.datasets import load_dataset, size_distribution
    from mqa_deploy.export.loading.checkpoint import load_checkpoint
    from mqa_deploy.jobs.ablate import Study, ablate
    from mqa_deploy.measure.plots import plot_trade_off

    options = _settings(settings, epochs) | ({} if freeze_epochs is None else {"frozen_epochs": freeze_epochs})
    if data is None and not latency_only:
        raise DeployError("Got no data set. Add --data DATA.yaml, or --latency-only.")
    if data:
        imgsz = options.get("imgsz") or max(load_checkpoint(checkpoint).imgsz)
        sizes = size_distribution(load_dataset(data, "train"), imgsz)
        shares = [(size, count, f"{count / max(sum(sizes.values()), 1):.0%}") for size, count in sizes.items()]
        table((f"Objects at {imgsz} px (small is under 32x32, large over 96x96)", "Count", "Share"), shares)
    values = [one for text in value or () for one in (parse_list(text) if word(vary) == "window" else [text])]
    plan, data = _plan(at, window, block, mode, None, False), None if latency_only else data
    seed_list = _numbers(seeds, "--seeds")
    study = Study(
        checkpoint, word(vary), values, plan, data, seed_list, word(target), optional_word(precision), options
    )
    results = ablate(study, output, lambda step: complain(step, "Ablation"))
    rows = [
        [one.name, f"{one.parameters:,}", f"{one.gflops:.2f}", f"{one.padding_waste:.0%}", f"{one.latency_ms:.2f}"]
        for one in results
    ]
    header = ["Variant", "Parameters", "GFLOPs", "Padding", "ms"]
    if data:
        header += ["mAP50-95", "+-", "Small", "Medium", "Large", "Pareto"]
        for row, one in zip(rows, results, strict=True):
            scores = (one.map, one.map_spread, *one.by_size.values())
            row += ["-" if score is None else f"{100 * score:.2f}" for score in scores] + ["yes" * one.is_pareto]
        points = [(r.name, r.latency_ms, 100 * (r.map or 0), 100 * (r.map_spread or 0), r.is_pareto) for r in results]
        budget = f"{options.get('epochs', 300)} epochs at {imgsz} px, {len(seed_list)} seed(s), {study.target} engine"
        plot_trade_off(points, f"{checkpoint.name} on {data.name}: {budget}", output / "pareto.png")
    table(header, rows)
    say(f"Latency and padding are for a 1280x720 frame. The results are in {output}.")


def heatmap(
    checkpoints: Annotated[list[Path], Argument(help="The checkpoints to show side by side.")],
    image: Annotated[Path, Option(help="The image.")],
    output: Annotated[Path, Option("--output", "-o")] = Path("heatmap.jpg"),
    at: Annotated[str, Option(help="p3, p4 or p5 for a map that the head reads, or a layer's index.")] = "p4",
    code: Code = None,
) -> None:
    """Draw activation maps over an image."""
    from mqa_deploy.models.heatmap import heatmap

    say(f"Wrote {heatmap(checkpoints, image, output, at, code or ())}.")


def _plan(at: str, window: str, block: str, mode: str, heads: int | None, shift: bool) -> "Plan":
    from mqa_deploy.models.graft import Plan

    return Plan(parse_list(at), _numbers(window, "--window"), word(block), word(mode), heads, shift)


def _numbers(text: str, option: str) -> list[int]:
    items = parse_list(text)
    if not items or not all(item.isdecimal() for item in items):
        raise DeployError(f"Got {option} {text}; expected whole numbers.")
    return [int(item) for item in items]


def _settings(pairs: list[str] | None, epochs: int | None) -> dict[str, Any]:
    from ultralytics.cfg import parse_key_value_pair

    if stray := next((pair for pair in pairs or () if not all(pair.partition("="))), None):
        raise DeployError(f"Got {stray!r}; expected an Ultralytics setting as key=value, such as imgsz=640.")
    return dict(map(parse_key_value_pair, pairs or ())) | ({"epochs": epochs} if epochs else {})


COMMANDS = (graft, train, ablate, heatmap)
