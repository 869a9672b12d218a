"""Running totals along an axis. 16-bit floats are accumulated in float32."""

import math
from collections.abc import Callable

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import normalise_axis, operator, require_floats


@operator()
def cumsum(x: Tensor, axis: int = 0, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum along an axis.

    With `exclusive` it leaves each element itself out, and `reverse` starts at the end.
    """
    return _scan("cumsum", x, axis, [0], lambda term, total: [total + term], exclusive, reverse)


@operator()
def cumprod(x: Tensor, axis: int = 0, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Like `cumsum`, for products."""
    return _scan("cumprod", x, axis, [1], lambda term, total: [total * term], exclusive, reverse)


@operator()
def log_cumsum_exp(x: Tensor, axis: int = 0) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow."""
    require_floats("log_cumsum_exp", x)

    def advance(term: Expr, _: Expr, total: Expr, peak: Expr) -> list[Expr]:
        """`total` is the sum of the exponentials, less the `peak` of the terms."""
        higher = expr.extreme("max", peak, term)
        old, new = (expr.where(expr.equal(v, higher), 1, expr.function("exp", v - higher)) for v in (peak, term))
        return [higher + expr.function("log", total * old + new), total * old + new, higher]

    return _scan("log_cumsum_exp", x, axis, [0, 0, -math.inf], advance)


def _scan(
    op: str,
    x: Tensor,
    axis: int,
    starts: list[float],
    advance: Callable[..., list[Expr]],
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """Carry a state along an axis, and give the state's first part at each position.

    `advance` takes an element and the parts, and gives their next values. Those are stored in order, so the next value
    of a part may not read the parts before it.
    """
    along = normalise_axis(op, axis, x.ndim)
    s = Steps(op)
    result = s.filled(x.shape, expr.const(0, x.dtype))
    with s.loops(size for n, size in enumerate(x.shape) if n != along) as row:
        state = [s.scalar(expr.const(start, x.dtype.widened), "total") for start in starts]
        with s.loop(x.shape[along]) as i:
            at = (*row[:along], x.shape[along] - 1 - i if reverse else i, *row[along:])
            if exclusive:
                result[at] = state[0].value.astype(x.dtype)
            values = advance(x[at].astype(x.dtype.widened), *(part.value for part in state))
            for part, value in zip(state, values, strict=True):
                part.value = value
            if not exclusive:
                result[at] = state[0].value.astype(x.dtype)
    return s.result(result)
