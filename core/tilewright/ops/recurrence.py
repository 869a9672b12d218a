"""Recurrent layers, with ONNX's order of gates. One `dense` makes the input's products for all steps.

For T steps, a batch of B, D directions, G gates and H units, they take `x` (T, B, I), `w` (D, G*H, I), `r`
(D, G*H, H), and a `bias` (D, 2*G*H) that is the input's and then the state's. A state is (D, B, H), and starts as zeros
unless given. They give the output of every step, (T, D, B, H), and the last states. Past an item's entry in `lengths`
(B,) its output is zero, and so are the last states of one that has no steps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, function, where
from tilewright.ir.index import Index, Site, Size, as_index, ceil_div, checked
from tilewright.ir.scan import scan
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
PANEL = 64
"""The recurrent weights are read in panels of so many columns, each of which lies together in memory."""
PRODUCT = "recurrent.product"
"""The name of each stage that multiplies a state by the recurrent weights."""
_Gate = Callable[[int, Index, Index, Index], Expr]
"""What goes into a gate, by the gate's number, the direction, the item and the unit."""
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

    def per_unit(name: str, element: Callable[[Index, Index, Index], Expr]) -> Tensor:
        return compute([directions, batch, units], element, name=f"{kind}.{name}", in_bounds=True)

    def length(item: Index) -> Expr:
        return as_index(steps).astype(DType.INT64) if checked_lengths is None else checked_lengths[item]

    def time(way: Index, step: Index) -> Index:
        """The position in the input that a step reads. It is also the step that reads that position."""
        is_backward = way if direction == "bidirectional" else int(direction == "reverse")
        return step + (steps - 1 - 2 * step) * is_backward

    def activate(way: Index, which: int, value: Expr, bound: float | None = clip) -> Expr:
        value = value if bound is None else expr.extreme("min", expr.extreme("max", value, -bound), bound)
        first, last = (_activated(each, value) for each in (chosen[which], chosen[which - len(_USUAL[kind])]))
        return first if first is last else where(way < 1, first, last)

    def from_input(step: Index, gate: int, way: Index, item: Index, unit: Index) -> Expr:
        row = gate * units + unit
        return products[time(way, step), item, way * gates * units + row] + read(bias, way, row)

    def from_state(source: Tensor, which: range) -> _Gate:
        """Multiply a state by the weights of some gates."""
        first = which.start * units
        weights = _in_panels(r, first, len(which) * units, r.dtype if r_scale else dtype)
        quantised = _quantised(source) if r_scale else None
        sums = _product(source if quantised is None else quantised.levels, weights)

        def element(gate: int, way: Index, item: Index, unit: Index) -> Expr:
            row = gate * units + unit
            total = sums[way, item, row - first]
            if quantised is not None:
                total = total - quantised.total[way, item] * r_zero[way, row].astype(DType.INT32) if r_zero else total
                total = total.astype(dtype) * (quantised.scale[way, item] * read(r_scale, way, row))
            return total + read(bias, way, gates * units + row)

        return element

    def from_both(step: Index, source: Tensor, which: range) -> _Gate:
        own = from_state(source, which)
        return lambda gate, *at: from_input(step, gate, *at) + own(gate, *at)

    def lstm(step: Index, h: Tensor, c: Tensor) -> list[Tensor]:
        total = from_both(step, h, range(4))

        def gate(which: int, peeped: Tensor, way: Index, item: Index, unit: Index) -> Expr:
            value = total(which, way, item, unit)
            peep = read(peepholes, way, which * units + unit) * peeped[way, item, unit]
            return activate(way, 0, value if peepholes is None else value + peep)

        def next_cell(*at: Index) -> Expr:
            taken = gate(0, c, *at)
            kept = 1 - taken if coupled else gate(2, c, *at)
            return kept * c[at] + taken * activate(at[0], 1, total(3, *at))

        new = per_unit("cell", next_cell)
        return [per_unit("hidden", lambda *at: gate(1, new, *at) * activate(at[0], 2, new[at], None)), new]

    def gru(step: Index, h: Tensor) -> list[Tensor]:
        own = from_state(h, range(3 if resets_product else 2))

        def gate(which: int, *at: Index) -> Expr:
            return activate(at[0], 0, from_input(step, which, *at) + own(which, *at))

        if not resets_product:
            after_reset = from_state(per_unit("reset", lambda *at: gate(1, *at) * h[at]), range(2, 3))

        def next_hidden(*at: Index) -> Expr:
            new = from_input(step, 2, *at) + (gate(1, *at) * own(2, *at) if resets_product else after_reset(2, *at))
            return (1 - gate(0, *at)) * activate(at[0], 1, new) + gate(0, *at) * h[at]

        return [per_unit("hidden", next_hidden)]

    def rnn(step: Index, h: Tensor) -> list[Tensor]:
        total = from_both(step, h, range(1))
        return [per_unit("hidden", lambda *at: activate(at[0], 0, total(0, *at)))]

    def one_step(step: Index, *old: Tensor) -> list[Tensor]:
        """The next states, and the step's output. An item that has no such step keeps its states."""

        def within_length(new: Tensor, otherwise: Tensor | None) -> Tensor:
            def element(*at: Index) -> Expr:
                return where(length(at[1]) > time(at[0], step), new[at], read(otherwise, *at))

            return new if lengths is None else per_unit("kept", element)

        new = lstm(step, *old) if kind == "lstm" else {"gru": gru, "rnn": rnn}[kind](step, *old)
        return [*map(within_length, new, old), within_length(new[0], None)]

    def packed(t: Index, way: Index, item: Index, unit: Index) -> Expr:
        last = expr.pick(t - steps, [state[way, item, unit] for state in states])
        return where(t < steps, outputs[time(way, t), way, item, unit], where(length(item) > 0, last, 0))

    checked_lengths = lengths and compute([batch], lambda i: _length(kind, lengths[i], steps), in_bounds=True)
    starts = [per_unit("start", functools.partial(read, x)) for x in ([hidden, cell] if kind == "lstm" else [hidden])]
    *states, outputs = scan(steps, starts, one_step, name=f"{kind}.steps", checks=checks)
    return compute([steps + len(states), directions, batch, units], packed, name=kind, in_bounds=True)


def _in_panels(r: Tensor, first: Size, count: Size, dtype: DType) -> Tensor:
    """Some rows of `r`, as the columns of panels (D, panels, H, PANEL). The last panel is padded with zeros."""
    (directions, _, units) = r.shape

    def element(way: Index, panel: Index, k: Index, column: Index) -> Expr:
        row = panel * PANEL + column
        return where(row < count, r[way, first + row, k].astype(dtype), 0)

    return compute([directions, ceil_div(count, PANEL), units, PANEL], element, name="weights", in_bounds=True)


def _product(state: Tensor, weights: Tensor) -> Tensor:
    """Multiply a state (D, B, H) by each direction's panels."""
    (directions, batch, units) = state.shape
    k = reduction.reduce_axis(units, "k")

    def element(way: Index, item: Index, column: Index) -> Expr:
        weight = weights[way, column // PANEL, k, column % PANEL].astype(state.dtype)
        return reduction.sum(state[way, item, k] * weight, over=k)

    return compute([directions, batch, weights.shape[1] * PANEL], element, name=PRODUCT, in_bounds=True)


class _QuantisedState(NamedTuple):
    """A hidden state, as `levels * scale`. The levels have their zero point taken off, and an item's sum to `total`."""

    levels: Tensor
    scale: Tensor
    total: Tensor


def _quantised(hidden: Tensor) -> _QuantisedState:
    """Round each item's hidden state to 256 levels, which span its values and 0."""
    *items, units = hidden.shape
    k = reduction.reduce_axis(units, "k")
    least = compute(items, lambda *at: reduction.min(hidden[*at, k], over=k), name="least")
    most = compute(items, lambda *at: reduction.max(hidden[*at, k], over=k), name="most")

    def scale_and_zero(*at: Index) -> tuple[Expr, Expr]:
        low = expr.extreme("min", least[at], 0)
        high = expr.extreme("max", most[at], 0)
        step = where(expr.equal(low, high), 1, (high - low) / 255)
        return step, function("round", -low / step)

    def level(*at: Index) -> Expr:
        rounded = expr.extreme("max", function("round", hidden[at] / scale[at[:-1]]), -zero[at[:-1]])
        return expr.extreme("min", rounded, 255 - zero[at[:-1]]).astype(DType.INT32)

    scale, zero = compute(items, scale_and_zero, name="scale")
    levels = compute(hidden.shape, level, name="levels")
    return _QuantisedState(levels, scale, compute(items, lambda *at: reduction.sum(levels[*at, k], over=k), name="sum"))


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
