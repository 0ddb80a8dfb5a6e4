"""Checkpoint -> ONNX, checked against PyTorch."""

from mqa_deploy.export.exporter import Exported, export

__all__ = ["Exported", "export"]
