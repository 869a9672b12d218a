"""Recurrent layers, with ONNX's order of gates. One `dense` makes the input's products for all steps.

For T steps, a batch of B, D directions, G gates and H units, they take `x` (T, B, I), `w` (D, G*H, I), `r`
(D, G*H, H), and a `bias` (D, 2*G*H) that is the input's and then the state's. A state is (D, B, H), and starts as zeros
unless given. They give the output of every step, (T, D, B, H), and the last states. Past an item's entry in `lengths`
(B,) its output is zero, and so are the last states of one that has no steps.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, function, where
from tilewright.ir.index import Index, Site, Size, as_index, checked
from tilewright.ir.serial import Steps, Variable
from tilewright.ir.tensor import Tensor
from tilewright.ops import functions
from tilewright.ops.definition import operator, require_same_dtype, require_tensors
from tilewright.ops.elementwise import converted
from tilewright.ops.indexing import split
from tilewright.ops.linear import dense
from tilewright.ops.movement import reshape, squeeze

Activation = str | tuple[str, *tuple[float, ...]]
"""A name, or a name with the function's parameters."""

ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "sigmoid": functions.sigmoid,
    "tanh": lambda x: function("tanh", x),
    "relu": lambda x: expr.extreme("max", x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": functions.softplus,
    "leakyrelu": lambda x, alpha=0.01: where(x < 0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha: where(x <= alpha, 0, x),
    "elu": functions.elu,
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "scaledtanh": lambda x, alpha, beta: function("tanh", x * beta) * alpha,
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: expr.extreme("min", expr.extreme("max", x * alpha + beta, 0), 1),
}
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_USUAL = {"rnn": ("tanh",), "gru": ("sigmoid", "tanh"), "lstm": ("sigmoid", "tanh", "tanh")}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


class Recurrence(NamedTuple):
    output: Tensor
    hidden: Tensor
    cell: Tensor | None = None


def recurrent(
    kind: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    direction: str = "forward",
    activations: Sequence[Activation] | None = None,
    clip: float | None = None,
    coupled: bool = False,
    resets_product: bool = False,
) -> Recurrence:
    """An "rnn", a "gru" (gates: update, reset, new) or an "lstm" (input, output, forget, new).

    `activations` lists those of each direction in turn, and `clip` bounds what goes into a gate's. An LSTM may have
    `peepholes` (D, 3*H), and if `coupled` it forgets as much as it takes in. A GRU that `resets_product` applies its
    reset gate after the state's product, as PyTorch does.
    """
    require_tensors(kind, x=x, w=w, r=r)
    if kind not in _GATES or direction not in _DIRECTIONS:
        raise Error(f"recurrent: '{kind}' must be one of {list(_GATES)}, and '{direction}' of {list(_DIRECTIONS)}")
    if (kind != "lstm" and (cell or peepholes or coupled)) or (kind != "gru" and resets_product):
        raise Error(f"{kind}: only an lstm has a cell, peepholes and coupled gates, and only a gru resets_product")
    if (x.ndim, w.ndim, r.ndim) != (3, 3, 3) or not x.dtype.is_float:
        raise Error(f"{kind}: it takes floats x (T, B, I), w (D, G*H, I) and r (D, G*H, H), got {x}, {w} and {r}")
    require_same_dtype(kind, x, w, r, *filter(None, (bias, hidden, cell, peepholes)))
    products = dense(x, reshape(w, [w.shape[0] * w.shape[1], w.shape[2]]), out_dtype=x.dtype.widened)
    packed = recur(
        kind,
        products,
        w.shape[:2],
        r,
        bias,
        lengths=lengths,
        hidden=hidden,
        cell=cell,
        peepholes=peepholes,
        direction=direction,
        activations=activations,
        clip=clip,
        coupled=coupled,
        resets_product=resets_product,
    )
    return unpacked(packed, x)


def unpacked(packed: Tensor, x: Tensor) -> Recurrence:
    """Cut what `recur` gives for the input `x` into the output and the last states."""
    steps = x.shape[0]
    output, *states = split(packed, [steps, *[1] * (as_index(packed.shape[0]) - steps).const])
    return Recurrence(converted(output, x.dtype), *(converted(squeeze(state, 0), x.dtype) for state in states))


@operator("recurrent")
def recur(
    kind: str,
    products: Tensor,
    w_shape: Sequence[Size],
    r: Tensor,
    bias: Tensor | None,
    *,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    direction: str,
    activations: Sequence[Activation] | None,
    clip: float | None,
    coupled: bool,
    resets_product: bool,
    r_scale: Tensor | None = None,
    r_zero: Tensor | None = None,
) -> Tensor:
    """The output of every step, followed by the last states as if they were further steps.

    An LSTM's `r` may be 8-bit integers, with an `r_scale` and an `r_zero` of (D, G*H). Each step then quantises each
    item's hidden state to uint8, as `fit_bytes` would, and multiplies integers.
    """
    (steps, batch, _) = products.shape
    units = r.shape[2]
    dtype = products.dtype
    directions = _DIRECTIONS[direction]
    gates = _GATES[kind]
    chosen = _USUAL[kind] * directions if activations is None else activations
    s = Steps(kind, in_bounds=True)
    checks = require_shape(w_shape, [directions, gates * units], f"{kind}: the first two axes of w")
    for name, given, shape in [
        ("r", r, [directions, gates * units, units]),
        ("the bias", bias, [directions, 2 * gates * units]),
        ("the lengths", lengths, [batch]),
        ("the first hidden state", hidden, [directions, batch, units]),
        ("the first cell", cell, [directions, batch, units]),
        ("the peepholes", peepholes, [directions, 3 * units]),
        ("the scales of r", r_scale, [directions, gates * units]),
        ("the zero points of r", r_zero, [directions, gates * units]),
    ]:
        checks += require_shape(given.shape, shape, f"{kind}: {name}") if given else []
    if len(chosen) != directions * len(_USUAL[kind]):
        raise Error(
            f"{kind}: it needs {len(_USUAL[kind])} activations for each of {directions} directions, got {activations}"
        )

    def read(tensor: Tensor | None, *at: Index) -> Expr:
        return expr.const(0, dtype) if tensor is None else tensor[at].astype(dtype)

    def state(name: str, start: Tensor | None = None) -> Variable:
        return s.array(
            compute([directions, batch, units], lambda *at: read(start, *at), name=name, in_bounds=True), name
        )

    def activate(which: int, value: Expr, bound: float | None = clip) -> Expr:
        value = value if bound is None else expr.extreme("min", expr.extreme("max", value, -bound), bound)
        first, last = (_activated(each, value) for each in (chosen[which], chosen[which - len(_USUAL[kind])]))
        return first if first is last else where(way < 1, first, last)

    def from_input(gate: int, unit: Index) -> Expr:
        return products[t, item, (way * gates + gate) * units + unit] + read(bias, way, gate * units + unit)

    def from_state(source: Variable, unit: Index, *which: int) -> list[Expr]:
        if r_scale is not None:
            return from_quantised_state(unit, *which)
        totals = [s.scalar(read(bias, way, (gates + gate) * units + unit), "total") for gate in which]
        with s.loop(units, "k") as k:
            for gate, total in zip(which, totals, strict=True):
                total.value += source[way, item, k] * weights[way, k, gate, unit]
        return [total.value for total in totals]

    def from_quantised_state(unit: Index, *which: int) -> list[Expr]:
        totals = [s.scalar(expr.const(0, DType.INT32), "total") for _ in which]
        with s.loop(units, "k") as k:
            for gate, total in zip(which, totals, strict=True):
                total.value += quantised.levels[way, item, k] * weights[way, k, gate, unit].astype(DType.INT32)
        results = []
        for gate, total in zip(which, totals, strict=True):
            row = gate * units + unit
            exact = total.value - quantised.total * r_zero[way, row].astype(DType.INT32) if r_zero else total.value
            scale = quantised.scale * read(r_scale, way, row)
            results.append(exact.astype(dtype) * scale + read(bias, way, gates * units + row))
        return results

    def sums(source: Variable, unit: Index, *which: int) -> list[Expr]:
        return [from_input(g, unit) + part for g, part in zip(which, from_state(source, unit, *which), strict=True)]

    def lstm(unit: Index) -> Expr:
        entry, leave, forget, new = sums(h, unit, 0, 1, 2, 3)

        def gate(total: Expr, which: int) -> Expr:
            peep = read(peepholes, way, which * units + unit) * other[way, item, unit]
            return activate(0, total if peepholes is None else total + peep)

        taken = s.scalar(gate(entry, 0), "taken").value
        kept = 1 - taken if coupled else gate(forget, 2)
        other[way, item, unit] = kept * other[way, item, unit] + taken * activate(1, new)
        return gate(leave, 1) * activate(2, other[way, item, unit], None)

    def gru(unit: Index) -> Expr:
        if resets_product:
            update, reset, new = from_state(h, unit, 0, 1, 2)
            update = update + from_input(0, unit)
            reset = reset + from_input(1, unit)
            new = from_input(2, unit) + activate(0, reset) * new
        else:
            (update,) = sums(h, unit, 0)
            (new,) = sums(other, unit, 2)
        kept = activate(0, update)
        return (1 - kept) * activate(1, new) + kept * h[way, item, unit]

    def rnn(unit: Index) -> Expr:
        return activate(0, sums(h, unit, 0)[0])

    weights = compute(
        [directions, units, gates, units],
        lambda d, k, g, j: r[d, g * units + j, k].astype(r.dtype if r_scale else dtype),
        name="weights",
        in_bounds=True,
    )
    result = s.filled([steps + 1 + (kind == "lstm"), directions, batch, units], expr.const(0, dtype))
    h = state("hidden", hidden)
    other = state("cell", cell)
    levels = s.filled(h.shape, expr.const(0, DType.INT32), "levels") if r_scale else None
    with s.loops([directions, batch]) as (way, item):
        length = s.scalar(steps if lengths is None else _length(kind, lengths[item], steps), "length").value
        with s.loop(steps, "step") as step:
            is_backward = way if direction == "bidirectional" else int(direction == "reverse")
            t = step + (steps - 1 - 2 * step) * is_backward
            with s.when(t < length):
                if levels is not None:
                    quantised = _quantise_state(s, h, levels, way, item)
                if kind == "gru" and not resets_product:
                    with s.loop(units, "unit") as j:
                        other[way, item, j] = activate(0, sums(h, j, 1)[0]) * h[way, item, j]
                with s.loop(units, "unit") as j:
                    result[t, way, item, j] = {"rnn": rnn, "gru": gru, "lstm": lstm}[kind](j)
                with s.loop(units, "unit") as j:
                    h[way, item, j] = result[t, way, item, j]
        with s.when(length > 0), s.loop(units, "unit") as j:
            for n, last in enumerate([h, other] if kind == "lstm" else [h]):
                result[steps + n, way, item, j] = last[way, item, j]
    return s.result(result, checks=checks)


class _QuantisedState(NamedTuple):
    """One item's hidden state, as `levels * scale`. The levels have their zero point taken off, and sum to `total`."""

    levels: Variable
    scale: Expr
    total: Expr


def _quantise_state(s: Steps, hidden: Variable, levels: Variable, way: Index, item: Index) -> _QuantisedState:
    """Write the steps that round one item's hidden state to 256 levels, which span its values and 0."""
    units = hidden.shape[2]
    low = s.scalar(expr.const(0, hidden.dtype), "low")
    high = s.scalar(expr.const(0, hidden.dtype), "high")
    with s.loop(units, "unit") as j:
        low.value = expr.extreme("min", low.value, hidden[way, item, j])
        high.value = expr.extreme("max", high.value, hidden[way, item, j])
    scale = s.scalar(where(expr.equal(low.value, high.value), 1, (high.value - low.value) / 255), "scale").value
    zero = s.scalar(function("round", -low.value / scale), "zero").value
    with s.loop(units, "unit") as j:
        level = expr.extreme("max", function("round", hidden[way, item, j] / scale), -zero)
        levels[way, item, j] = expr.extreme("min", level, 255 - zero).astype(DType.INT32)
    total = s.scalar(expr.const(0, DType.INT32), "sum")
    with s.loop(units, "unit") as j:
        total.value += levels[way, item, j]
    return _QuantisedState(levels, scale, total.value)


def _activated(activation: Activation, value: Expr) -> Expr:
    name, *parameters = (activation,) if isinstance(activation, str) else activation
    if name not in ACTIVATIONS:
        raise Error(f"recurrent: there is no activation '{name}'; they are {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[str(name)](value, *parameters)


def _length(kind: str, value: Expr, steps: Size) -> Index:
    if not value.dtype.is_integer:
        raise Error(f"{kind}: the lengths must be integers, got {value.dtype}")
    site = Site(f"{kind}: a length is negative, or more than the input's {steps} steps")
    return checked(value.astype(DType.INT64), as_index(steps) + 1, site)
