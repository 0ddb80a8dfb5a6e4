"""Calling a function in a fresh Python process.

After some CUDA errors every later call in the process fails, and a faulty library can crash it outright. Unlike
`multiprocessing`, this does not run the caller's main script again.
"""

import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import explain_import_error

Result = TypeVar("Result")


def call_isolated(function: Callable[..., Result], *arguments: Any, timeout: float | None = None) -> Result:
    """`function(*arguments)`. Whatever goes wrong there, even a crash, is raised here as a DeployError."""
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job"), Path(folder, "answer")
        job.write_bytes(pickle.dumps((function, arguments)))
        # With this process's search path, and not the working folder, where any file could shadow a module.
        script = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _serve; _serve(*sys.argv[1:3])"
        command = [sys.executable, "-c", script, str(job), str(answer), *map(str, sys.path)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
        except subprocess.TimeoutExpired as error:
            raise DeployError(f"It did not finish within {timeout:g} seconds.") from error
        if done.returncode != 0:
            ending = signal.Signals(-done.returncode).name if done.returncode < 0 else f"status {done.returncode}"
            raise DeployError(f"The process ended with {ending}. {' '.join(done.stderr.split())[-300:]}".strip())
        result, problem = pickle.loads(answer.read_bytes())
    if problem is not None:
        raise DeployError(problem)
    return result


def _serve(job: str, answer: str) -> None:
    result = problem = None
    try:
        function, arguments = pickle.loads(Path(job).read_bytes())
        result = function(*arguments)
    except DeployError as error:
        problem = str(error)
    except ImportError as error:
        problem = str(explain_import_error(error))
    except Exception as error:
        problem = f"{type(error).__name__}: {brief(error)}"
    Path(answer).write_bytes(pickle.dumps((result, problem)))
