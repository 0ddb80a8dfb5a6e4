"""Arguments and printing only. Each command imports its part of the library when it runs, so that start-up is quick."""

import io
import math
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from mqa_deploy import __version__
from mqa_deploy.cli import convert, demo, doctor, measure, models, predict
from mqa_deploy.cli.help_page import CommandWithPlainHelp, summary_of
from mqa_deploy.cli.output import complain, say
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import explain_import_error

REPEATED_SIGNAL_SECONDS = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (demo, convert, predict, measure, doctor, models):
    for command in group.COMMANDS:
        app.command(cls=CommandWithPlainHelp, short_help=summary_of(command))(command)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"mqa-deploy {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Ship YOLO26 with window attention on a GPU, a Jetson or a CPU, with the same boxes as training."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the console cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    with explained():
        app(predict.with_ray_default(sys.argv[1:]), prog_name="mqa-deploy")


@contextmanager
def explained() -> Iterator[None]:
    """Turns any failure into one message and exit status 1."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    warnings.showwarning = lambda message, *_, **__: complain(str(message), "Warning")
    _stop_on_signals()
    try:
        yield
    except Exception as error:
        if os.environ.get("MQA_DEPLOY_DEBUG"):
            raise
        complain(_explain(error))
        sys.exit(1)


def _stop_on_signals() -> None:
    """As Ctrl-C does, a service manager's stop or a closed terminal unwinds the stack, which leaves files in order."""
    last_stop = -math.inf

    def stop(*_: object) -> None:
        nonlocal last_stop
        # One stop often arrives twice, at the process and at its group. The second must not break the tidying up.
        if time.monotonic() - last_stop > REPEATED_SIGNAL_SECONDS:
            last_stop = time.monotonic()
            raise KeyboardInterrupt

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice to ignore it stands
            signal.signal(number, stop)


def _explain(error: Exception) -> str:
    if isinstance(error, DeployError):
        return str(error)
    if isinstance(error, ImportError):
        return str(explain_import_error(error))
    if isinstance(error, OSError):
        return f"{error.filename or 'The system'}: {error.strerror or error}."
    if isinstance(error, MemoryError):
        return "Out of memory. Try a smaller --imgsz or --batch."
    return f"Unexpected {type(error).__name__}: {brief(error)}. Set MQA_DEPLOY_DEBUG=1 for a traceback, and report it."
