"""Operators: what is computed, and nothing about any machine. Sizes may be symbolic throughout."""

from tilewright.ops.convolution import conv
from tilewright.ops.definition import operator
from tilewright.ops.elementwise import (
    abs,
    add,
    cast,
    clip,
    copy,
    divide,
    erf,
    exp,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    relu,
    sigmoid,
    sqrt,
    subtract,
    tanh,
)
from tilewright.ops.linear import dense
from tilewright.ops.movement import concat, expand_dims, pad, reshape, squeeze, transpose
from tilewright.ops.normalisation import batch_norm, softmax
from tilewright.ops.pooling import avg_pool, max_pool
from tilewright.ops.reductions import argmax, argmin, max, mean, min, prod, sum

__all__ = [
    "abs", "add", "argmax", "argmin", "avg_pool", "batch_norm", "cast", "clip", "concat", "conv", "copy", "dense",
    "divide", "erf", "exp", "expand_dims", "log", "max", "max_pool", "maximum", "mean", "min", "minimum", "multiply",
    "negative", "operator", "pad", "prod", "relu", "reshape", "sigmoid", "softmax", "sqrt", "squeeze", "subtract",
    "sum", "tanh", "transpose",
]  # fmt: skip
