"""ONNX -> ONNX: the same function, with less data movement, in the form that each target runs fastest."""

from mqa_deploy.graph_opt.pipeline import Optimised, optimize, rewrite

__all__ = ["Optimised", "optimize", "rewrite"]
