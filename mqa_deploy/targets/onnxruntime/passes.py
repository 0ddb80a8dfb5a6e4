"""The graph rewrites that pay on ONNX Runtime, in order. docs/optimiser.md has the measurement behind each."""

from mqa_deploy.graph_opt.common_passes import PORTABLE
from mqa_deploy.graph_opt.passes import (
    conv_before_upsample,
)

PASSES = (*PORTABLE, conv_before_upsample.PASS)
