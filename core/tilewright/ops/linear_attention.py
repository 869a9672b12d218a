"""Linear attention, which keeps a matrix for each head in place of a cache of keys and values."""

from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require_shape
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, as_index
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_same_dtype
from tilewright.ops.indexing import split
from tilewright.ops.movement import reshape, transpose


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, retention: Tensor | None, rate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run each head's state through the tokens. Return the outputs, (B, T, H, G, V), and the last state.

        state = retention * state                                 if there is a retention
        state += outer(key, rate * (value - key @ state))         or `outer(key, value)` if there is no rate
        output = query @ state                                    for each of the head's G queries

    `q` is (B, T, H, G, K), `k` is (B, T, H, K), `v` is (B, T, H, V), and the state is (B, H, K, V). The retention is
    (B, T, H, K or 1), and the rate is (B, T, H).
    """
    require_same_dtype("delta_rule", q, k, v, state, *filter(None, (retention, rate)))
    batch, length, heads, group, depth = q.shape
    last, outputs = split(_state_and_outputs(q, k, v, state, retention, rate), [depth, length * group], 2)
    return transpose(reshape(outputs, [batch, heads, length, group, v.shape[3]]), [0, 2, 1, 3, 4]), last


@operator("delta_rule_scan")
def _state_and_outputs(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, retention: Tensor | None, rate: Tensor | None
) -> Tensor:
    """For each head, the rows of its last state and then the rows of its outputs."""
    batch, length, heads, group, depth = q.shape
    width = v.shape[3]
    checks = require_shape(k.shape, [batch, length, heads, depth], "the keys")
    checks += require_shape(v.shape, [batch, length, heads, width], "the values")
    checks += require_shape(state.shape, [batch, heads, depth, width], "the state")
    if retention is not None:
        checks += require_shape(retention.shape, [*k.shape[:3], 1 if retention.shape[3] == 1 else depth], "the decay")
    if rate is not None:
        checks += require_shape(rate.shape, [batch, length, heads], "the rate of update")

    def first(entry: Index, head: Index, row: Index, column: Index) -> Expr:
        return expr.where(row < depth, state[entry, head, index.minimum(row, as_index(depth) - 1), column], 0)

    s = Steps("delta_rule", in_bounds=True)
    shape = [batch, heads, depth + length * group, width]
    rows = s.array(compute(shape, first, name="state", checks=checks, in_bounds=True))
    # No column of a state depends on another, so the columns become the lanes of a vector.
    with s.loops([batch, heads]) as (entry, head), s.loop(length, "token") as token, s.loop(width, "column") as column:
        here = (entry, token, head)
        recalled = s.scalar(expr.const(0, q.dtype), "recalled")
        if retention is not None or rate is not None:
            with s.loop(depth, "row") as row:
                if retention is not None:
                    rows[entry, head, row, column] *= retention[*here, ZERO if retention.shape[3] == 1 else row]
                if rate is not None:
                    recalled.value += rows[entry, head, row, column] * k[*here, row]
        value = v[*here, column]
        change = s.scalar(value if rate is None else rate[here] * (value - recalled.value), "change")
        with s.loop(depth, "row") as row:
            rows[entry, head, row, column] += k[*here, row] * change.value
        with s.loop(group, "query") as query:
            total = s.scalar(expr.const(0, q.dtype), "total")
            with s.loop(depth, "row") as row:
                total.value += q[*here, query, row] * rows[entry, head, row, column]
            rows[entry, head, depth + token * group + query, column] = total.value
    return s.result(rows, checks=checks)
