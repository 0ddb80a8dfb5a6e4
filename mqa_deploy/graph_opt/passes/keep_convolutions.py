"""Stop TensorRT-RTX from turning wide 1x1 convolutions into matrix products.

Before: Conv(x, W) with a 1x1 kernel
After:  Conv(x, W, dilations=2), which for one tap is the same function

As a matrix product it cannot read or write an in-place Concat, or absorb a residual, so copies appear around it.
"""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection

# Narrower ones are left as convolutions anyway.
MIN_CHANNELS = 256


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    conv = Projection.at(node)
    if conv is None or not conv.is_per_token or min(conv.weight.shape[:2]) < MIN_CHANNELS:
        return False
    editor.replace(conv.output, replace(conv, geometry={"dilations": [2, 2]}).apply(editor))
    return True


PASS = Pass("keep convolutions", {"Conv"}, _rewrite)
