"""Rewrites for norms and softmaxes: batch norm goes into the weights before it, and spelled-out forms are gathered."""

import numpy as np

from tilewright import ops
from tilewright.dispatch.rewrites import Const, Match, OneOf, Op, Value, rewrite
from tilewright.evaluate import evaluate
from tilewright.graph.graph import call_of
from tilewright.ir.index import ZERO, as_index
from tilewright.ir.tensor import Tensor, stages
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.normalisation import BatchNormTerms
from tilewright.ops.reductions import reduced_axes

_MOST_DEVIATIONS = 16
"""A folded batch norm rounds its sums before their mean is taken off. A mean this far out costs about 1e-6."""
_ORDINARY_FACTORS = (1e-20, 1e9)


@rewrite("keep_sum_wide", Op(["log", "sqrt"], Op("sum", Value("x"), name="sum", shared=True)), phase="imported")
def keep_sum_wide(match: Match) -> Tensor | None:
    """16-bit floats are summed in float32. Rounding the sum would lose a logarithm near 0, or overflow a norm."""
    x = match["x"]
    if x.dtype.widened is x.dtype:
        return None
    total = call_of(match["sum"]).apply([ops.cast(x, x.dtype.widened)])
    return ops.cast(call_of(match.result).apply([total]), x.dtype)


_PRODUCT = Op(None, Value("x"), Const("weights"), name="product")


@rewrite(
    "fold_batch_norm",
    Op("batch_norm", OneOf(Op("add", _PRODUCT, Const("bias")), _PRODUCT), Const(), Const(), Const(), Const()),
)
def fold_batch_norm(match: Match) -> Tensor | None:
    """`batch_norm(conv(x, w) + b)` becomes `conv(x, w * factor) + shift`."""
    norm, conv, weights = call_of(match.result), call_of(match["product"]), match["weights"]
    if "weight_layout" not in conv.attrs or len(conv.inputs) != 2 or match["product"].shape != match.result.shape:
        return None
    terms = BatchNormTerms(*norm.inputs, **norm.attrs)
    factor = terms.factor
    is_along_channels = conv.attrs["out_layout"][-factor.ndim] == "C"
    if not is_along_channels or not weights.dtype is match["product"].dtype is factor.dtype:
        return None
    offset = ops.subtract(match["bias"], terms.mean) if "bias" in match else ops.negative(terms.mean)
    if not _folds_accurately(terms, offset):
        return None
    per_filter = [factor.shape[0] if letter == "O" else 1 for letter in conv.attrs["weight_layout"]]
    scaled = conv.apply([match["x"], ops.multiply(weights, ops.reshape(factor, per_filter))])
    return ops.add(scaled, ops.add(ops.multiply(offset, factor), terms.bias))


def _folds_accurately(terms: BatchNormTerms, offset: Tensor) -> bool:
    """Whether the scaled weights stay in range, and their sums need not cancel a large `offset`."""
    if any(stage.dims for stage in stages([offset, terms.factor])):
        return False
    offsets, deviations, factors = map(np.abs, evaluate([offset, terms.deviation, terms.factor]))
    least, most = _ORDINARY_FACTORS
    is_ordinary = (factors == 0) | ((factors > least) & (factors < most))
    return bool(is_ordinary.all() and (offsets / _MOST_DEVIATIONS <= deviations).all())


_GROUPED = Op("reshape", Value("image"), shared=True)
_INSTANCE_NORM = Op("group_norm", OneOf(_GROUPED, Op("cast", _GROUPED)), name="norm", layout=None)


@rewrite("gather_group_norm", Op("add", Op("multiply", _INSTANCE_NORM, Value("scale")), Value("bias")))
def gather_group_norm(match: Match) -> Tensor | None:
    """Exporters spell group norm as instance norm between reshapes. Those would hide the channels from layouts."""
    image, grouped, attrs = match["image"], match["norm"], call_of(match["norm"]).attrs
    if not 3 <= image.ndim <= 5 or image.shape[0] != grouped.shape[0] or match.result.shape != grouped.shape:
        return None
    groups, channels = attrs["groups"], image.shape[1]
    if groups == 0 or groups != grouped.shape[1] or as_index(channels) % groups is not ZERO:
        return None
    per_group = (groups, *[1] * (grouped.ndim - 2))
    if not all(isinstance(match[name], Tensor) and match[name].shape == per_group for name in ("scale", "bias")):
        return None

    def per_channel(vector: Tensor) -> Tensor:
        repeated = ops.broadcast_to(ops.reshape(vector, [groups, 1]), [groups, as_index(channels) // groups])
        return as_vector(ops.reshape(repeated, [channels]), channels, image.ndim - 1)

    normalised = call_of(grouped).apply([converted(image, grouped.dtype)])
    result = ops.add(ops.multiply(normalised, per_channel(match["scale"])), per_channel(match["bias"]))
    return ops.reshape(result, grouped.shape)


_SHIFTED = Op("subtract", Value("x"), Op("max", Value("x"), name="max", keepdims=True))
_EXPONENTIALS = Op("exp", _SHIFTED, name="exp")


@rewrite("gather_softmax", Op("divide", _EXPONENTIALS, Op("sum", Value("exp"), name="sum", keepdims=True)))
def gather_softmax(match: Match) -> Tensor | None:
    """`exp(x - max(x)) / sum(exp(x - max(x)))` is a softmax, if both reductions are along one and the same axis."""
    axes = _reduced_axes(match["max"])
    return ops.softmax(match["x"], axes[0]) if len(axes) == 1 and axes == _reduced_axes(match["sum"]) else None


@rewrite("skip_shift_of_softmax", Op("softmax", _SHIFTED))
def skip_shift_of_softmax(match: Match) -> Tensor | None:
    """A softmax takes off each row's largest element itself."""
    softmax, x = call_of(match.result), match["x"]
    return softmax.apply([x]) if _reduced_axes(match["max"]) == [softmax.attrs["axis"] % x.ndim] else None


def _reduced_axes(reduction: Tensor) -> list[int]:
    call = call_of(reduction)
    return reduced_axes(call.op, call.inputs[0], call.attrs["axis"], call.attrs["exclude"])
