"""Folds one partial result per thread, so that every thread ends with the whole.

The lanes of a subgroup swap their results by shuffles. Other threads exchange them through shared memory, in rounds
that each leave an eighth as many partial results.
"""

from collections.abc import Mapping, Sequence

from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.expr import Expr
from tilewright.ir.guards import less_than
from tilewright.ir.index import Index, Var, as_index, volume
from tilewright.ir.kernel import Buffer, Store
from tilewright.ir.tensor import Reducer
from tilewright.ir.tree import THREAD_AXES

_FAN_IN = 8


def all_reduce(
    reducer: Reducer,
    partials: tuple[Expr, ...],
    across: Sequence[str | None],
    axes: Mapping[str, Var],
    virtual: tuple[Index, Index],
) -> tuple[list[Buffer], list[Store]]:
    """Reduce `partials` across some thread axes. Return the shared buffers that this needs, and the stores.

    `virtual` has the number of this virtual thread, and how many there are.
    """
    steps: list[Store] = []
    if "lane" in across:
        for bit in range(axes["lane"].extent.const.bit_length() - 1):
            partner = expr.from_index(axes["lane"].index) ^ (1 << bit)
            theirs = [expr.make("shuffle", part.dtype, part, partner) for part in partials]
            steps.append(Store(partials, reducer.combine(partials, theirs)))

    present = [axis for axis in reversed(THREAD_AXES) if axis in axes]
    folded = [axes[axis] for axis in present if axis in across and axis != "lane"]
    apart = [axes[axis] for axis in present if axis not in across]
    position = ravel([var.index for var in folded], [var.extent for var in folded])
    group = ravel([virtual[0], *(var.index for var in apart)], [virtual[1], *(var.extent for var in apart)])
    groups = virtual[1] * volume(var.extent for var in apart)
    count = as_index(volume(var.extent for var in folded)).const
    scratch: list[Buffer] = []

    def slots(at: Index) -> tuple[Expr, ...]:
        return tuple(expr.load(buffer, [at * groups + group]) for buffer in scratch[-len(partials) :])

    while count > 1:
        scratch += [Buffer("exchange", part.dtype, groups * count, "shared") for part in partials]
        steps.append(Store(slots(position), partials, (less_than(position, count),)))
        left = -(-count // _FAN_IN)
        if left == 1:
            steps.append(Store(partials, slots(as_index(0))))
        for start in range(left, count, left):
            at = as_index(start) if left == 1 else position + start
            guards = () if left == 1 else (less_than(position, min(left, count - start)),)
            steps.append(Store(partials, reducer.combine(partials, slots(at)), guards))
        count = left
    return scratch, steps
