"""Pointing Polygraphy at one of our libraries. This is the only module that touches its private names."""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import polygraphy.backend.tensorrt_rtx
import polygraphy.backend.trt
from polygraphy.logger import G_LOGGER

from mqa_deploy.targets.tensorrt.library import RTX, Library

_lock = threading.RLock()


@contextmanager
def polygraphy_for(library: Library) -> Iterator[None]:
    """Inside the block, Polygraphy drives `library`, prints nothing and logs TensorRT's messages to us.

    Left alone, it picks TensorRT or TensorRT-RTX once for the whole process, from an environment variable.
    Everything is put back afterwards, for an app that uses Polygraphy itself.
    """
    settings: list[tuple[Any, str, Any]] = [
        (polygraphy.config, "USE_TENSORRT_RTX", library.name == RTX),
        (polygraphy.backend.trt.util, "TRT_LOGGER", library.logger),
        *((module, "trt", polygraphy.mod.lazy_import(library.name)) for module in _modules_that_import_tensorrt()),
    ]
    with _lock, G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
        try:
            for setting in settings:
                setattr(*setting)
            yield
        finally:
            for setting in before:
                setattr(*setting)


def show_polygraphy_the_cuda_runtime() -> None:
    """Its runner needs libcudart, and looks along LD_LIBRARY_PATH but not where pip puts that of CUDA 13."""
    with suppress(ImportError, RuntimeError):  # it may still find a system's own
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
        folders = [str(Path(found.abs_path).parent), os.environ.get("LD_LIBRARY_PATH", "")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def _modules_that_import_tensorrt() -> list[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("polygraphy.")]
    return [module for module in modules if type(vars(module).get("trt")).__name__ == "LazyModule"]
