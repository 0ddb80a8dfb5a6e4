"""Checkpoint -> ONNX, checked against PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mqa_deploy.export.exporter import Exported, export

__all__ = ["Exported", "export"]


def __getattr__(name: str) -> Any:
    """The exporter is imported on first use, since `models.register` uses this package and needs no ONNX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("mqa_deploy.export.exporter"), name)
