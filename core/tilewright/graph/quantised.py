"""Multiplies quantised operands as the bytes that they are, where a template does that faster.

    conv(dequantise(x, sx, zx), dequantise(w, sw, zw))  ->  (conv(x, w) - zx * sum(w - zw) - zw * sum(x)) * (sx * sw)

The weights are constant, and so are their sums. They are made signed, which mostly leaves `zw` at 0 and no need for
the sums of `x`. Padding stands for the real number 0, so it is filled with `zx`. The scales, the bias, a clip and
the next `quantise` are an elementwise tail, which fusion makes the product's epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import ops
from tilewright.dispatch.template import Workload
from tilewright.graph.fold import fold_constants, folded, value_of
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, made_by, reapply, stages_of
from tilewright.graph.layout import Choose
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, volume
from tilewright.ir.tensor import Call, Tensor, constant
from tilewright.ops.convolution import Convolution
from tilewright.ops.quantisation import BYTES, add_dequantised, dequantise, flip_sign, quantise
from tilewright.target import Target

_WIDENING = ("dequantise", "centre")
_MOVES = ("reshape", "squeeze", "expand_dims", "slice", "transpose")
_DEEPEST = 2**31 // 255**2
"""The most terms whose sum is sure to fit int32."""
_SHORT_BITS = 14


@dataclass(frozen=True)
class _Quantised:
    """`(values - zero) * scale`; with no scale, an int32."""

    values: Tensor
    zero: Tensor
    scale: Tensor | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [self.zero, self.scale] if self.scale else [self.zero]

    def with_parameters(self, change: Callable[[Tensor], Tensor]) -> _Quantised:
        return _Quantised(self.values, change(self.zero), self.scale and change(self.scale))

    def varies_only_along(self, axes: Sequence[int]) -> bool:
        sizes = (pair for x in self.parameters for pair in enumerate(x.shape, self.values.ndim - x.ndim))
        return all(size == 1 or axis in axes for axis, size in sizes)


def narrow_products(graph: Graph, target: Target, choose: Choose) -> Graph:
    """Run this before constants are folded."""
    if not any(call_of(node).op in _WIDENING for node in graph.nodes):
        return graph
    graph = fold_constants(graph, keep=_WIDENING)
    return graph.rewritten(_Narrower(graph, target, choose).rule)


class _Narrower:
    def __init__(self, graph: Graph, target: Target, choose: Choose) -> None:
        self._readers, self._target, self._choose = graph.readers(), target, choose
        is_signed = any(each.dtypes[:2] == (DType.INT8, DType.INT8) for each in target.intrinsics)
        self._dtype = DType.INT8 if is_signed else DType.UINT8
        """What all data is quantised to, so that the target's instructions take it with signed weights."""
        self._flipped: dict[Tensor, Tensor] = {}
        self._quantised: dict[Tensor, _Quantised] = {}
        """The bytes that some of the new tensors stand for."""
        self._rounded: set[Tensor] = set()
        """Products that were quantised again. A tie in them may go either way, and so may one in their residual add."""
        self._rescalers: dict[Tensor, Callable[[Tensor], Tensor]] = {}
        """For a product and its tail: the same over a positive constant, with no more work for each element."""

    def rule(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        call = call_of(node)
        result = None
        if call.op == "quantise":
            result = self._quantise(call, inputs)
        elif call.op in _WIDENING:
            result = self._widen(call, inputs)
        elif call.op.endswith(("dense", "conv1d", "conv2d", "conv3d")) and len(inputs) == 2:
            result = self._product(node, inputs)
        elif call.op == "add":
            result = self._residual(call, inputs)
        elif call.op == "take":
            result = self._take(call, inputs)
        if result is None:
            result = reapply(node, inputs)
            self._follow(call, inputs, result)
        if len(self._readers[node]) > 1:
            self._rescalers.pop(result, None)
        return _labelled(result, call.label)

    def _flip(self, x: Tensor) -> Tensor:
        if x not in self._flipped:
            other = folded(flip_sign(x)) if is_constant(x) else flip_sign(x)
            self._flipped |= {x: other, other: x}
        return self._flipped[x]

    def _as(self, q: _Quantised, dtype: DType) -> _Quantised:
        return q if q.values.dtype is dtype else _Quantised(self._flip(q.values), self._flip(q.zero), q.scale)

    def _widen(self, call: Call, inputs: list[Tensor]) -> Tensor | None:
        q = _Quantised(inputs[0], inputs[-1], *inputs[1:-1])
        if q.values.dtype not in BYTES or any(x.ndim > q.values.ndim for x in q.parameters):
            return None
        if q.values in self._flipped and not is_constant(q.values):
            q = self._as(q, self._dtype)
        result = call.apply([q.values, *q.parameters[::-1]])
        if result.shape == q.values.shape and result.dtype.widened is result.dtype:
            self._quantised[result] = q
        return result

    def _quantise(self, call: Call, inputs: list[Tensor]) -> Tensor | None:
        x, zero, scale = inputs[0], inputs[-1], inputs[1] if len(inputs) > 2 else None
        if zero.dtype not in BYTES:
            return None
        own = zero if zero.dtype is self._dtype else self._flip(zero)
        is_plain = scale is not None and scale.dtype is DType.FLOAT32 and not scale.ndim and _is_ordinary(scale)
        source = self._quantised.get(x) or self._pooled(x)
        if is_plain and source and _same(source.scale, scale) and _same(self._as(source, self._dtype).zero, own):
            result = self._as(source, self._dtype).values
        elif is_plain and scale and x in self._rescalers and not _needs_division(scale):
            self._rounded.add(result := quantise(self._rescalers[x](scale), None, own))
        else:
            result = quantise(x, scale, own)
        return result if own is zero else self._flip(result)

    def _pooled(self, x: Tensor) -> _Quantised | None:
        """With a positive scale, the largest byte stands for the largest number."""
        if not (call := made_by(x, "max_pool")) or not (q := self._quantised.get(call.inputs[0])):
            return None
        if not q.varies_only_along(()) or call.attrs["fill"] is not None:
            return None
        return replace(q, values=call.apply([q.values]))

    def _follow(self, call: Call, inputs: list[Tensor], result: Tensor) -> None:
        """Carry what is known of an operator's input over to its result."""
        if call.op in _MOVES and (q := self._quantised.get(inputs[0])):
            if q.varies_only_along(()):
                q = q.with_parameters(lambda x: _folding(ops.reshape(x, [])) if x.ndim else x)
            elif call.op == "transpose":
                q = q.with_parameters(lambda x: _folding(call.apply([_with_rank(x, result.ndim)])))
            else:
                return
            self._quantised[result] = replace(q, values=_folding(call.apply([q.values])))
        elif call.op in ("add", "relu", "maximum", "minimum") and not call.attrs:
            moving = [x for x in inputs if not _is_known(x)]
            if len(moving) == 1 and (inner := self._rescalers.get(moving[0])):
                self._rescalers[result] = lambda by: call.apply(
                    [inner(by) if x is moving[0] else ops.divide(x, by) for x in inputs]
                )

    def _residual(self, call: Call, inputs: list[Tensor]) -> Tensor | None:
        terms = [q for x in inputs if (q := self._quantised.get(x)) and q.scale and is_constant(q.scale)]
        if len(terms) < 2 or self._rounded.isdisjoint(q.values for q in terms):
            return None

        def total(by: Tensor | float) -> Tensor:
            parts = (x for q in terms if q.scale for x in (q.values, ops.divide(q.scale, by), q.zero))
            return _labelled(add_dequantised(*parts), call.label)

        self._rescalers[result := total(1)] = total
        return result

    def _take(self, call: Call, inputs: list[Tensor]) -> Tensor | None:
        """Rows are taken from a table of bytes, which is never widened whole."""
        (table, indices), axis, q = inputs, call.attrs["axis"], self._quantised.get(inputs[0])
        if q is None or q.scale is None or not is_constant(q.values):
            return None

        def taken(x: Tensor) -> Tensor:
            if (x := _with_rank(x, table.ndim)).shape[axis] != 1:
                return call.apply([x, indices])
            return ops.reshape(x, [*x.shape[:axis], *[1] * indices.ndim, *x.shape[axis + 1 :]])

        return dequantise(call.apply([q.values, indices]), taken(q.scale), taken(q.zero))

    def _cost(self, product: Tensor) -> float:
        """Its template's estimate; infinite with no template, or for bytes with one that is not made for them."""
        call = call_of(product)
        if (chosen := self._choose(call)) is None or (product.dtype.is_integer and not chosen[0].multiplies_bytes):
            return math.inf
        return chosen[0].estimate(Workload(call, call.inputs, tuple(map(is_constant, call.inputs)), self._target))

    def _product(self, node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        call, (x, w) = call_of(node), map(self._quantised.get, inputs)
        if x is None or w is None or any(operand.dtype is not node.dtype for operand in inputs):
            return None
        if is_constant(x.values) or not all(map(is_constant, (w.values, *w.parameters))):
            return None
        is_dense, rank = call.op == "dense", x.values.ndim
        filters = 0 if is_dense else call.attrs["weight_layout"].index("O")
        others = [axis for axis in range(w.values.ndim) if axis != filters]
        if not x.varies_only_along(range(rank - 1) if is_dense else ()) or not w.varies_only_along([filters]):
            return None
        if w.scale and as_index(volume(w.values.shape[axis] for axis in others)).hi > _DEEPEST:
            return None
        x, w = self._as(x, self._dtype), self._as(w, DType.INT8)
        data, attrs = x.values, dict[str, object](out_dtype=DType.INT32)
        if not is_dense and not _is_zero(x.zero):
            data = _padded(x, Convolution((data, w.values), call.attrs))
            attrs |= {"padding": 0}
        sums = call.apply([data, w.values], **attrs)
        if sums.shape != node.shape or (call.attrs.get("groups", 1) != 1 and not _is_zero(w.zero)):
            return None
        if self._cost(sums) >= (self._cost(call.apply([inputs[0], folded(inputs[1])])) if w.scale else math.inf):
            return None
        after = 0 if is_dense else rank - 1 - call.attrs["out_layout"].index("C")

        def by_filter(parameter: Tensor) -> Tensor:
            return ops.reshape(parameter, [volume(parameter.shape), *[1] * after])

        if not _is_zero(x.zero):
            centred = ops.subtract(*(ops.cast(part, DType.INT32) for part in (w.values, w.zero)))
            sums = ops.subtract(sums, ops.multiply(ops.cast(x.zero, DType.INT32), by_filter(ops.sum(centred, others))))
        if not _is_zero(w.zero):
            ones = constant(np.ones([1 if n == filters else size for n, size in enumerate(w.values.shape)], np.int8))
            totals = call.apply([data, ones], **attrs)
            sums = ops.subtract(sums, ops.multiply(totals, by_filter(ops.cast(w.zero, DType.INT32))))
        if x.scale is None or w.scale is None:
            return sums
        real, scale = ops.cast(sums, DType.FLOAT32), ops.multiply(x.scale, by_filter(w.scale))
        result = ops.multiply(real, scale)
        if is_constant(x.scale):
            self._rescalers[result] = lambda by: ops.multiply(real, ops.divide(scale, by))
        return result


def _padded(x: _Quantised, c: Convolution) -> Tensor:
    by_letter = {axis.letter: (axis.before, axis.after) for axis in c.axes}
    if all(pair == (0, 0) for pair in by_letter.values()):
        return x.values
    widths = [by_letter.get(letter, (0, 0)) for letter in c.layout]
    if is_constant(x.zero):
        return ops.pad(x.values, widths, value_of(x.zero).item())
    return ops.add(ops.pad(ops.subtract(x.values, x.zero), widths), x.zero)  # Bytes wrap.


def _labelled(result: Tensor, label: str) -> Tensor:
    """Credit the new nodes behind `result` to the one that they replace."""
    pending = [result] if label else []
    while pending:
        if (call := pending.pop().call) is not None and not call.label:
            call.label = label
            pending += call.inputs
    return result


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else _folding(ops.expand_dims(x, range(rank - x.ndim)))


def _folding(node: Tensor) -> Tensor:
    is_fixed = is_node(node) and all(map(is_constant, call_of(node).inputs))
    return folded(node) if is_fixed and not any(stage.dims for stage in stages_of(node)) else node


def _is_known(x: Tensor, depth: int = 3) -> bool:
    """Whether it is a constant, or soon will be, as a dequantised bias."""
    return is_constant(x) or (is_node(x) and depth > 0 and all(_is_known(y, depth - 1) for y in call_of(x).inputs))


def _is_zero(x: Tensor) -> bool:
    return is_constant(x) and not value_of(x).any()


def _is_ordinary(scale: Tensor) -> bool:
    return is_constant(scale) and bool(1e-18 < value_of(scale) < 1e18)


def _needs_division(scale: Tensor) -> bool:
    """Whether it is a short number, as 6 or 0.75 is. Quotients by it can be exact ties, which its inverse would miss.

    The inverse of a power of two is exact, and with a calibrated scale the model's own products round already.
    """
    digits = math.ldexp(math.frexp(value_of(scale).item())[0], _SHORT_BITS)
    return digits.is_integer() and digits != 1 << (_SHORT_BITS - 1)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return False
    return is_constant(a) and is_constant(b) and np.array_equal(value_of(a), value_of(b))
