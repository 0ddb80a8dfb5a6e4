"""Results go to standard output; progress and problems to standard error. Users' text is never read as markup."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from mqa_deploy.core.progress import Progress

LOG_EVERY_SECONDS = 5


def printable(text: object) -> str:
    """The text without control characters, with which a class name or a file name could drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", str(text))


def say(text: object = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def complain(text: str, label: str = "Error") -> None:
    remark(f"{label}: {text}")


def remark(text: str) -> None:
    """Print to standard error. If nobody reads that any more, the work still goes on."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(grid)


def points(fraction: float | None) -> str:
    """An mAP figure, out of 100."""
    return "-" if fraction is None else f"{100 * fraction:.2f}"


def json_line(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False)


def progress() -> AbstractContextManager[Progress]:
    """A spinner on a terminal, and plain lines in a log."""
    return _spinner() if sys.stderr.isatty() else nullcontext(_ProgressLog())


@contextmanager
def _spinner() -> Iterator[Progress]:
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    display = Display(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty())
    with display:
        task = display.add_task("Starting")
        yield lambda step: display.update(task, description=printable(step))


class _ProgressLog:
    """Prints each new step. A step that only counts on, as from "image 7" to "image 8", is shown every few seconds."""

    def __init__(self) -> None:
        self._last_heading = ""
        self._last_time = 0.0

    def __call__(self, step: str) -> None:
        heading = re.sub(r"\d+|:.*", "", step)  # without its numbers, and without the details after a colon
        now = time.monotonic()
        if heading != self._last_heading or now - self._last_time > LOG_EVERY_SECONDS:
            self._last_heading = heading
            self._last_time = now
            remark(step)
