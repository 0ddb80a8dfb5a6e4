"""Finding TensorRT or TensorRT-RTX, and hearing what it has to say."""

import importlib
from collections import deque
from functools import cache
from typing import Any

from mqa_deploy.core.errors import DeviceError, brief

NATIVE, RTX = "tensorrt", "tensorrt_rtx"
TITLES = {NATIVE: "TensorRT", RTX: "TensorRT-RTX"}


class Library:
    """TensorRT keeps the first logger that it is given for the whole process, so there is one of these for each."""

    def __init__(self, name: str, trt: Any) -> None:
        self.name, self.trt, self.title = name, trt, f"{TITLES[name]} {trt.__version__}"
        errors: deque[str] = deque(maxlen=16)
        layers: deque[str] = deque(maxlen=1)

        class Logger(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)
                elif message.startswith("Layers:"):
                    layers.append(message)

        self.logger, self.errors, self.layer_listings = Logger(), errors, layers

    def check(self, succeeded: object, action: str) -> None:
        """TensorRT reports a failure by its return value, and logs the reason."""
        if not succeeded:
            raise DeviceError(f"{self.title} could not {action}: {summary(self.take_errors())}")

    def take_errors(self) -> list[str]:
        messages = list(self.errors)
        self.errors.clear()
        return messages


def summary(messages: list[str]) -> str:
    reasons = [message for message in messages if " node ---" not in message]  # the parser's dump of a node
    return "; ".join(brief(RuntimeError(message)) for message in reasons[-3:]) or "it gave no reason"


def find_library(name: str) -> Library | None:
    found = _load(name)
    return found if isinstance(found, Library) else None


def import_problem(name: str) -> str | None:
    """What is wrong with a library that is installed but cannot be imported."""
    found = _load(name)
    if isinstance(found, Library) or (isinstance(found, ModuleNotFoundError) and found.name == name):
        return None
    return f"a {TITLES[name]} that cannot be imported ({brief(found)})"


@cache
def _load(name: str) -> Library | Exception:
    try:
        return Library(name, importlib.import_module(name))
    except (ImportError, OSError) as error:
        return error
