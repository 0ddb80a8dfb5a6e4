"""The doctor command."""

import tempfile
import textwrap
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mqa_deploy.cli.arguments import optional_word
from mqa_deploy.cli.output import progress, say, table
from mqa_deploy.core.errors import DeployError


def doctor(
    test: Annotated[bool, Option("--test", help="Also build, check and time engines of the bundled model.")] = False,
    device: Annotated[str | None, Option(metavar="cpu|cuda", help="What to test. Default: the GPU, if any.")] = None,
) -> None:
    """Show which backends work here, and how to fix those that do not."""
    from mqa_deploy.doctor.abilities import examine

    if device and not test:
        raise DeployError("--device chooses what --test tests. Add --test, or leave it out.")
    findings = examine()
    rows = [(one.ability, "yes" if one.works else "no", _without_paths(one.detail)) for one in findings]
    table(("", "Works", "Detail"), rows)
    if test:
        _test(optional_word(device))
        return
    for finding in findings:
        if not finding.works:
            say(f"{finding.ability}: {finding.fix}")


def _test(device: str | None) -> None:
    """Each result is printed as it comes, so that an interrupted run still leaves a report."""
    from mqa_deploy.doctor.machine import describe_machine
    from mqa_deploy.doctor.results import FAILED, NOT_RUN, PASSED
    from mqa_deploy.doctor.self_test import self_test

    for name, fact in describe_machine().items():
        say(f"{name}: {fact}")
    say()
    outcomes = Counter[str]()
    with progress() as step:
        for result in self_test(device, step):
            outcomes[result.outcome] += 1
            first_line, _, rest = _without_paths(result.detail).partition("\n")
            say(f"{result.outcome:8}{result.subject:22}{result.check:15}{first_line}")
            if rest:
                say(textwrap.indent(rest, " " * 8))
    say(f"\nChecks: {outcomes[PASSED]} pass, {outcomes[FAILED]} fail, {outcomes[NOT_RUN]} not run.")
    if outcomes[FAILED]:
        say("Please paste all of this output into a bug report.")
    if outcomes[FAILED] or not outcomes[PASSED]:
        raise Exit(1)


def _without_paths(text: str) -> str:
    """The report is meant to be shared, and a home folder gives away its user's name."""
    for folder, label in ((tempfile.gettempdir(), "$TMPDIR"), (str(Path.home()), "~")):
        text = text.replace(f"{folder}/", f"{label}/")
    return text


COMMANDS = (doctor,)
