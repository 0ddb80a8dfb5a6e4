"""ONNX -> ONNX: the same function, with less data movement, in the form that each target runs fastest."""

from mqa_deploy.graph_opt.pipeline import Optimised, optimize, rewrite
from mqa_deploy.graph_opt.targets import TARGETS, Target

__all__ = ["TARGETS", "Optimised", "Target", "optimize", "rewrite"]
