"""From a quantised ONNX graph to a program. This is the only part of the compiler that needs onnx."""

from mqa_deploy.targets.cpu.compiler.lowering.graph import NotLowered, lower

__all__ = ["NotLowered", "lower"]
