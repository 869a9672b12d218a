"""Folds operators on constants, batch norm into the weights before it, and pads into the windows after them."""

import re
from collections.abc import Sequence

import numpy as np

from tilewright import ops
from tilewright.evaluate import evaluate
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, made_by
from tilewright.ir.tensor import Call, Tensor, stages
from tilewright.ops.movement import transposed_order
from tilewright.ops.normalisation import BatchNormTerms
from tilewright.ops.windows import default_layout, pad_widths, spatial_letters

_MOST_DEVIATIONS = 16
"""A folded batch norm rounds its sums before their mean is taken off. A mean this far out costs about 1e-6."""
_ORDINARY_FACTORS = (1e-20, 1e9)


def fold_batch_norm(graph: Graph) -> Graph:
    """`batch_norm(conv(x, w) + b)` becomes `conv(x, w * factor) + shift`. Any other becomes its elementwise steps."""
    readers = graph.readers()

    def is_private(tensor: Tensor) -> bool:
        return is_node(tensor) and len(readers[tensor]) == 1

    def fold(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        call = call_of(node)
        if call.op != "batch_norm":
            return None
        terms = BatchNormTerms(*inputs, **call.attrs)
        old, product, bias = call.inputs[0], inputs[0], None
        if is_private(old) and call_of(old).op == "add" and is_constant(call_of(product).inputs[-1]):
            old, product, bias = call_of(old).inputs[0], call_of(product).inputs[0], call_of(product).inputs[-1]
        if is_private(old) and product.shape == node.shape and all(map(is_constant, inputs[1:])):
            scaled = _scale_filters(product, terms.factor)
            offset = ops.negative(terms.mean) if bias is None else ops.subtract(bias, terms.mean)
            if scaled is not None and _folds_accurately(terms, offset):
                return ops.add(scaled, ops.add(ops.multiply(offset, terms.factor), terms.bias))
        return terms.applied_to(inputs[0])

    return graph.rewritten(fold)


def _folds_accurately(terms: BatchNormTerms, offset: Tensor) -> bool:
    """Whether the scaled weights stay in range, and their sums need not cancel a large `offset`."""
    if any(stage.dims for stage in stages([offset, terms.factor])):
        return False
    offsets, deviations, factors = map(np.abs, evaluate([offset, terms.deviation, terms.factor]))
    least, most = _ORDINARY_FACTORS
    is_ordinary = (factors == 0) | ((factors > least) & (factors < most))
    return bool(is_ordinary.all() and (offsets / _MOST_DEVIATIONS <= deviations).all())


def _scale_filters(product: Tensor, factor: Tensor) -> Tensor | None:
    """A convolution with `factor` folded into its weights, if they are constant and it runs along the channels."""
    call = call_of(product)
    if "weight_layout" not in call.attrs or not is_constant(call.inputs[1]) or call.inputs[1].dtype is not factor.dtype:
        return None
    if product.dtype is not factor.dtype or call.attrs["out_layout"][-factor.ndim] != "C":
        return None
    per_filter = [factor.shape[0] if letter == "O" else 1 for letter in call.attrs["weight_layout"]]
    return call.apply([call.inputs[0], ops.multiply(call.inputs[1], ops.reshape(factor, per_filter))])


def fold_moves(graph: Graph) -> Graph:
    """A chain of reshapes becomes one or none, and a pad becomes the padding of a convolution or a pool."""

    def fold(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        call = call_of(node)
        if call.op == "reshape" and (earlier := made_by(inputs[0], "reshape")):
            source = earlier.inputs[0]
            return source if source.shape == node.shape else call.apply([source], shape=node.shape)
        is_window = re.fullmatch(r"(group_|depthwise_)?conv\dd|max_pool|avg_pool", call.op)
        return _with_padding(call, inputs) if is_window and inputs[0].dtype.is_float else None

    return graph.rewritten(fold)


def _with_padding(call: Call, inputs: Sequence[Tensor]) -> Tensor | None:
    """A window on a pad's input, in place of its result. There may be a transpose between them."""
    move = made_by(inputs[0], "transpose")
    padded = move.inputs[0] if move else inputs[0]
    layout, own = call.attrs["layout"] or default_layout(call.op, padded), call.attrs["padding"]
    pad = made_by(padded, "pad")
    if pad is None or not layout.isalpha() or own in ("SAME", "SAME_LOWER") or call.attrs.get("ceil_mode"):
        return None
    spatial = spatial_letters(layout)
    order = transposed_order(move.attrs["axes"], padded.ndim) if move else range(padded.ndim)
    widths = {letter: pad.attrs["widths"][axis] for letter, axis in zip(layout, order, strict=True)}
    added = [widths[letter][side] for side in (0, 1) for letter in spatial]
    if pad.attrs["mode"] != "constant" or not widths["N"] == widths["C"] == (0, 0):
        return None
    if not all(isinstance(width, int) and width >= 0 for width in added):
        return None
    pairs = pad_widths(call.op, 0 if own == "VALID" else own, len(spatial))
    old = [pair[side] for side in (0, 1) for pair in pairs]
    attrs: dict[str, object] = {"padding": [a + b for a, b in zip(old, added, strict=True)]}
    if call.op == "max_pool" and not any(old):
        attrs["fill"] = pad.attrs["value"]
    elif call.op == "max_pool" or pad.attrs["value"] != 0:
        return None
    elif call.op == "avg_pool":
        if any(old) and not call.attrs["count_include_pad"]:
            return None
        attrs["count_include_pad"] = True
    return call.apply([move.apply(pad.inputs) if move else pad.inputs[0], *inputs[1:]], **attrs)
