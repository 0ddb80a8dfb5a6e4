"""The graph rewrites that pay on TensorRT, in order. docs/optimiser.md has the measurement behind each."""

from mqa_deploy.graph_opt.common_passes import NORMALISE
from mqa_deploy.graph_opt.passes import (
    concat_pools,
    fold_constants,
    fold_scale,
    fold_views,
    keep_convolutions,
    lower_attention,
    merge_projections,
    pair_head_convs,
    residual_into_conv,
    share_partition,
    slice_into_conv,
    split_projection,
    token_layers,
    transpose_before_concat,
    widen_depthwise,
)

PASSES = (
    *NORMALISE,
    lower_attention.WIDENING_PASS,
    fold_scale.PASS,
    token_layers.PASS,
    transpose_before_concat.PASS,
    fold_views.PASS,
    residual_into_conv.PASS,
    share_partition.PASS,
    widen_depthwise.PASS,
    merge_projections.PASS,
    share_partition.PASS,  # again, for the slices that merging left
    slice_into_conv.PASS,
    split_projection.PLAIN_PASS,
    concat_pools.PASS,
    pair_head_convs.PASS,
    keep_convolutions.PASS,
    fold_constants.PASS,
)
