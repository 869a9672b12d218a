"""Operators: what is computed, and nothing about any machine. Sizes may be symbolic throughout."""

from tilewright.ops.attention import attention
from tilewright.ops.blocks import dequantise_blocks, round_to_int8, unpack_bits
from tilewright.ops.broadcast import broadcast_to
from tilewright.ops.convolution import (
    conv,
    conv2d_nchw,
    conv2d_nchwc,
    conv2d_nhwc,
    conv3d_ndhwc,
    depthwise_conv2d,
    group_conv2d,
)
from tilewright.ops.definition import operator
from tilewright.ops.deformable import deformable_conv2d
from tilewright.ops.determinant import determinant
from tilewright.ops.einsum import einsum
from tilewright.ops.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atanh,
    bias_add,
    cast,
    ceil,
    clip,
    copy,
    cosh,
    divide,
    elu,
    equal,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    greater,
    greater_equal,
    leaky_relu,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    relu,
    round,
    sigmoid,
    sinh,
    softplus,
    sqrt,
    subtract,
    tanh,
    where,
)
from tilewright.ops.fourier import dft
from tilewright.ops.gguf import dequantise_gguf
from tilewright.ops.grouped_attention import grouped_attention
from tilewright.ops.indexing import dilate, flip, slice, split, take, take_along_axis, take_nd
from tilewright.ops.layouts import layout_transform
from tilewright.ops.linear import batch_matmul, dense, matmul
from tilewright.ops.movement import (
    batch_flatten,
    concat,
    expand_dims,
    pad,
    reshape,
    reshape_like,
    squeeze,
    tile,
    transpose,
)
from tilewright.ops.normalisation import (
    batch_norm,
    cross_entropy,
    cross_entropy_with_logits,
    group_norm,
    layer_norm,
    log_softmax,
    softmax,
)
from tilewright.ops.numbers import power, remainder
from tilewright.ops.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool
from tilewright.ops.recurrence import recurrent
from tilewright.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, sum, variance
from tilewright.ops.resizing import resize
from tilewright.ops.rotary import rotary
from tilewright.ops.sampling import grid_sample, roi_align
from tilewright.ops.scans import cumprod, cumsum, log_cumsum_exp
from tilewright.ops.scatters import scatter_along_axis, scatter_nd
from tilewright.ops.sized import arange, argwhere, shape_of
from tilewright.ops.sorting import argsort, sort, top_k, unique
from tilewright.ops.suppression import non_max_suppression
from tilewright.ops.transposed import conv2d_transpose, conv_transpose
from tilewright.ops.trigonometry import cos, sin, tan
from tilewright.ops.winograd import conv2d_winograd_nhwc, winograd_weights

__all__ = [
    "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "argwhere", "asin", "asinh",
    "atan", "atanh", "attention", "avg_pool", "batch_flatten", "batch_matmul", "batch_norm", "bias_add", "broadcast_to",
    "cast", "ceil", "clip", "concat", "conv", "conv2d_nchw", "conv2d_nchwc", "conv2d_nhwc", "conv2d_transpose",
    "conv2d_winograd_nhwc", "conv3d_ndhwc", "conv_transpose", "copy", "cos", "cosh", "cross_entropy",
    "cross_entropy_with_logits", "cumprod", "cumsum", "deformable_conv2d", "dense", "depthwise_conv2d",
    "dequantise_blocks", "dequantise_gguf", "determinant", "dft", "dilate", "divide", "einsum", "elu", "equal", "erf",
    "exp", "expand_dims", "expm1", "flip", "floor", "gelu", "global_avg_pool", "global_max_pool", "greater",
    "greater_equal", "grid_sample", "group_conv2d", "group_norm", "grouped_attention", "layer_norm", "layout_transform",
    "leaky_relu", "less", "less_equal", "log", "log1p", "log_cumsum_exp", "log_softmax", "logical_and", "logical_not",
    "logical_or", "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "multiply", "negative",
    "non_max_suppression", "not_equal", "operator", "pad", "power", "prod", "recurrent", "relu", "remainder", "reshape",
    "reshape_like", "resize", "roi_align", "rotary", "round", "round_to_int8", "scatter_along_axis", "scatter_nd",
    "shape_of", "sigmoid", "sin", "sinh", "slice", "softmax", "softplus", "sort", "split", "sqrt", "squeeze",
    "subtract", "sum", "take", "take_along_axis", "take_nd", "tan", "tanh", "tile", "top_k", "transpose", "unique",
    "unpack_bits", "variance", "where", "winograd_weights",
]  # fmt: skip
