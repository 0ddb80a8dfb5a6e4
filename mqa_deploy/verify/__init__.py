"""Comparing checkpoints, ONNX files and engines, detection by detection."""

from mqa_deploy.verify.comparison import Comparison, verify

__all__ = ["Comparison", "verify"]
