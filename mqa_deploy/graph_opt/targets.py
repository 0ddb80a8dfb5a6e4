"""Which passes each target gets, in order. docs/optimiser.md has the measurement behind each choice."""

from typing import Literal, get_args

from mqa_deploy.graph_opt.editor import Pass
from mqa_deploy.graph_opt.passes import (
    concat_pools,
    conv_before_upsample,
    einsum,
    flat_cast,
    fold_constants,
    fold_scale,
    fold_views,
    input_scaling,
    keep_convolutions,
    lower_attention,
    merge_projections,
    pair_head_convs,
    residual_into_conv,
    shape_arithmetic,
    share_partition,
    slice_into_conv,
    split_projection,
    stack_views,
    token_layers,
    transpose_before_concat,
    widen_depthwise,
)

Target = Literal["tensorrt", "cpu", "onnxruntime"]
TARGETS: tuple[Target, ...] = get_args(Target)

NORMALISE = (shape_arithmetic.PASS, fold_constants.PASS, input_scaling.PASS, einsum.PASS, stack_views.PASS)
# What an export gets: fast on ONNX Runtime, and nothing that another target would have to undo.
PORTABLE = (
    *NORMALISE,
    lower_attention.PASS,
    fold_scale.PASS,
    token_layers.PASS,
    split_projection.PASS,
    transpose_before_concat.PASS,
    fold_views.PASS,
    fold_constants.PASS,
)
PASSES: dict[Target, tuple[Pass, ...]] = {
    "onnxruntime": (*PORTABLE, conv_before_upsample.PASS),
    "cpu": (*PORTABLE, conv_before_upsample.PASS, flat_cast.PASS),
    "tensorrt": (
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
    ),
}
