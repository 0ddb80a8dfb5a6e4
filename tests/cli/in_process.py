"""Running a command without starting a process, which saves the time of its imports."""

from types import SimpleNamespace

from typer.testing import CliRunner

from mqa_deploy import DeployError
from mqa_deploy.cli import app


def run_command(*arguments, status=0):
    """As in the real program, a DeployError ends the command with its message and status 1. Other errors are raised."""
    done = CliRunner().invoke(app, list(map(str, arguments)))
    stderr = done.stderr
    if isinstance(done.exception, DeployError):
        stderr += str(done.exception)
    elif isinstance(done.exception, Exception):
        raise done.exception
    assert done.exit_code == status, done.stdout + stderr
    return SimpleNamespace(stdout=done.stdout, stderr=stderr)
