"""Operators: what is computed, and nothing about any machine. Sizes may be symbolic throughout."""

from tilewright.ops.attention import attention
from tilewright.ops.broadcast import broadcast_to
from tilewright.ops.convolution import conv, conv2d_nchw, conv2d_nhwc, conv3d_ndhwc, depthwise_conv2d, group_conv2d
from tilewright.ops.convolution_variants import conv2d_nchwc, conv2d_transpose, deformable_conv2d
from tilewright.ops.definition import operator
from tilewright.ops.elementwise import (
    abs,
    add,
    bias_add,
    cast,
    clip,
    copy,
    divide,
    equal,
    erf,
    exp,
    gelu,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    relu,
    sigmoid,
    sqrt,
    subtract,
    tanh,
    where,
)
from tilewright.ops.indexing import dilate, flip, slice, take, take_along_axis
from tilewright.ops.layouts import layout_transform
from tilewright.ops.linear import batch_matmul, dense, matmul
from tilewright.ops.movement import batch_flatten, concat, expand_dims, pad, reshape, reshape_like, squeeze, transpose
from tilewright.ops.normalisation import batch_norm, cross_entropy, cross_entropy_with_logits, layer_norm, softmax
from tilewright.ops.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool
from tilewright.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, sum, variance
from tilewright.ops.sized import arange, argwhere, shape_of
from tilewright.ops.winograd import conv2d_winograd_nhwc, winograd_weights

__all__ = [
    "abs", "add", "all", "any", "arange", "argmax", "argmin", "argwhere", "attention", "avg_pool", "batch_flatten",
    "batch_matmul", "batch_norm", "bias_add", "broadcast_to", "cast", "clip", "concat", "conv", "conv2d_nchw",
    "conv2d_nchwc", "conv2d_nhwc", "conv2d_transpose", "conv2d_winograd_nhwc", "conv3d_ndhwc", "copy", "cross_entropy",
    "cross_entropy_with_logits", "deformable_conv2d", "dense", "depthwise_conv2d", "dilate", "divide", "equal", "erf",
    "exp", "expand_dims", "flip", "gelu", "global_avg_pool", "global_max_pool", "greater", "greater_equal",
    "group_conv2d", "layer_norm", "layout_transform", "less", "less_equal", "log", "logical_and", "logical_not",
    "logical_or", "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "multiply", "negative", "not_equal",
    "operator", "pad", "power", "prod", "relu", "reshape", "reshape_like", "shape_of", "sigmoid", "slice", "softmax",
    "sqrt", "squeeze", "subtract", "sum", "take", "take_along_axis", "tanh", "transpose", "variance", "where",
    "winograd_weights",
]  # fmt: skip
