"""The passes that every graph gets, in order. Each target's own list builds on them."""

from mqa_deploy.graph_opt.passes import (
    einsum,
    fold_constants,
    fold_scale,
    fold_views,
    input_scaling,
    lower_attention,
    shape_arithmetic,
    split_projection,
    stack_views,
    token_layers,
    transpose_before_concat,
)

# These bring the many ways of writing one thing into the form that the other passes look for.
NORMALISE = (shape_arithmetic.PASS, fold_constants.PASS, input_scaling.PASS, einsum.PASS, stack_views.PASS)
# An export gets these. They are fast on ONNX Runtime, and do nothing that another target would have to undo.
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
