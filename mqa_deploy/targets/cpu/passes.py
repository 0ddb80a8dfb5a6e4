"""The graph rewrites that pay on OpenVINO, in order. docs/optimiser.md has the measurement behind each."""

from mqa_deploy.graph_opt.common_passes import PORTABLE
from mqa_deploy.graph_opt.passes import (
    conv_before_upsample,
    flat_cast,
)

PASSES = (*PORTABLE, conv_before_upsample.PASS, flat_cast.PASS)
