"""ONNX -> an engine, checked against the ONNX. Each target's own builder is in its folder under `targets`."""

from mqa_deploy.build.engine import build_engine, quantize
from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.build.report import Built

__all__ = ["Built", "TensorRTOptions", "build_engine", "quantize"]
