"""The demo command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from mqa_deploy.cli.limits import say_agreement_limits
from mqa_deploy.cli.output import progress, say, table


def demo(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Where to write the models and images.")] = Path(
        "demo-output"
    ),
) -> None:
    """Export, build, compare and time a tiny bundled detector."""
    from mqa_deploy.jobs.demo import demo

    with progress() as step:
        done = demo(folder, step)
    rows = []
    for model in done.models:
        same = "reference"
        if model.comparison:
            same = f"{model.comparison.agreement.recall:.1%} ({model.comparison.precision} tolerance)"
        rows.append((model.name, model.runs_on, same, f"{100 * model.map:.1f}", f"{model.latency_ms:.2f}"))
    table(("Model", "Runs on", "Same boxes", "mAP50-95", "ms for 1280x720"), rows)
    comparisons = [model.comparison for model in done.models if model.comparison]
    say_agreement_limits(comparison.precision for comparison in comparisons)
    say(f"Annotated images: {done.annotated}")
    for note in done.notes:
        say(note)
    failed = [comparison for comparison in comparisons if comparison.failures]
    for comparison in failed:
        say(f"{comparison.model} disagrees: {'; '.join(comparison.failures)}.")
    if failed:
        raise Exit(1)


COMMANDS = (demo,)
