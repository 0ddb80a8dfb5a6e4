"""Stop TensorRT-RTX from turning wide 1x1 convolutions into matrix products.

Before: Conv(x, W) with a 1x1 kernel
After:  Conv(x, W, dilations=2), which for a 1x1 kernel is the same function

A matrix product cannot read or write part of a Concat in place, or absorb a residual, so copies would appear around it.

Preconditions:
- The convolution is 1x1, with no stride or padding.
- It has at least MIN_CHANNELS input channels and as many output channels.
"""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection

# TensorRT-RTX leaves narrower ones as convolutions anyway.
MIN_CHANNELS = 256


def match(editor: Editor, node: ir.Node) -> Projection | None:
    conv = Projection.at(node)
    if conv is None or not conv.is_per_token or min(conv.in_channels, conv.out_channels) < MIN_CHANNELS:
        return None
    return conv


def rewrite(editor: Editor, conv: Projection) -> None:
    editor.replace(conv.output, replace(conv, geometry={"dilations": [2, 2]}).apply(editor))


PASS = Pass("keep convolutions", {"Conv"}, match, rewrite)
