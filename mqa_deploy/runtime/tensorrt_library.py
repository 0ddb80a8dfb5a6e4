"""Finding TensorRT or TensorRT-RTX, and hearing what it has to say."""

import importlib
from collections import deque
from functools import cache
from typing import Any

from mqa_deploy.errors import brief

NATIVE, RTX = "tensorrt", "tensorrt_rtx"
TITLES = {NATIVE: "TensorRT", RTX: "TensorRT-RTX"}


class Library:
    """TensorRT keeps the first logger that it is given for the whole process, so there is one of these for each."""

    def __init__(self, name: str, trt: Any) -> None:
        self.name, self.trt, self.title = name, trt, f"{TITLES[name]} {trt.__version__}"
        errors: deque[str] = deque(maxlen=4)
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

    def last_errors(self) -> str:
        text = "; ".join(brief(RuntimeError(message)) for message in self.errors)
        self.errors.clear()
        return text or "it gave no reason"


@cache
def find_library(name: str) -> Library | None:
    try:
        return Library(name, importlib.import_module(name))
    except (ImportError, OSError):
        return None
