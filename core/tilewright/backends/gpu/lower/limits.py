"""Holds a launch to what its device has: threads, memory, and the width of an index."""

import functools
import math
from collections.abc import Mapping

from tilewright.backends.gpu.target import GPUTarget
from tilewright.errors import LimitError
from tilewright.ir import expr
from tilewright.ir import kernel as flat
from tilewright.ir.index import (
    ONE,
    Atom,
    Binary,
    Checked,
    Dim,
    Index,
    ProductAtom,
    Var,
    as_index,
    is_size,
    linear,
    maximum,
    volume,
)
from tilewright.ir.kernel import NARROW_LIMIT, Body, Buffer, FlatKernel, For
from tilewright.ir.rewrite import Rewriter, typical


def require_room(kernel: FlatKernel, target: GPUTarget) -> None:
    """Raise a `LimitError` if a kernel needs more threads or memory than the device has."""
    assert kernel.grid is not None
    threads = kernel.grid.threads
    lanes = kernel.grid.extent("lane").const
    device = f"the '{target}' device"
    if lanes > 1 and lanes not in target.subgroup_sizes:
        known = f"only of {', '.join(map(str, target.subgroup_sizes))}" if target.subgroup_sizes else "none"
        raise LimitError(f"the schedule has subgroups of {lanes} lanes, and {device} has {known}; bind to 'thread.x'")
    if math.prod(threads) > target.max_threads or any(map(int.__gt__, threads, target.max_extents)):
        raise LimitError(
            f"the schedule has {math.prod(threads)} threads in a block, as {list(threads)}, and {device} allows "
            f"{target.max_threads}, within {list(target.max_extents)}; bind shorter loops"
        )
    buffers = flat.allocated(kernel.body)
    for scope, most in (("shared", target.shared_bytes), ("local", target.local_bytes)):
        sizes = [(b.name, -(-b.size.const * b.dtype.bytes // 16) * 16) for b in buffers if b.scope == scope]
        if (total := sum(size for _, size in sizes)) > most:
            largest = ", ".join(f"'{name}' {size}" for name, size in sorted(sizes, key=lambda pair: -pair[1])[:3])
            raise LimitError(
                f"the schedule needs {total} bytes of {scope} memory ({largest}), and {device} allows {most}; "
                "use smaller tiles"
            )


def index_reach(body: Body, axes: Mapping[str, Var]) -> Index | None:
    """An upper bound on every index and every part of one, for a kernel that can use 32-bit indices.

    It is None if an index may pass 32 bits while the buffers are still of a modest size.
    """
    terms: dict[Atom | None, int] = {}

    @functools.cache
    def of_index(index: Index) -> Index:
        total = sum((of_atom(atom) * abs(coef) for atom, coef in index.terms), as_index(abs(index.const)))
        for atom, coef in (*total.terms, (None, total.const)):
            terms[atom] = max(terms.get(atom, 0), coef)
        return total

    @functools.cache
    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Dim):
            return maximum(atom.index, -atom.index)
        if isinstance(atom, Var | Checked):
            return of_index(atom.extent)
        if isinstance(atom, ProductAtom):
            return as_index(volume(map(of_atom, atom.factors)))
        assert isinstance(atom, Binary)
        a = of_index(atom.a)
        b = of_index(atom.b)
        if math.isfinite(atom.lo) and math.isfinite(atom.hi):
            return as_index(int(max(-atom.lo, atom.hi)))
        if atom.op == "div":
            return a // atom.b + ONE if is_size(atom.b) else a
        return b if atom.op == "mod" else maximum(a, b)

    for node in expr.walk(flat.expressions(body)):
        for arg in node.args:
            if isinstance(arg, Index):
                of_index(arg)
    guards = (guard for store in flat.stores(body) for guard in store.guards)
    loops = (statement.extent for statement in flat.statements(body) if isinstance(statement, For))
    for index in (*guards, *loops, *(var.index for var in axes.values())):
        of_index(index)
    reach = linear(((atom, coef) for atom, coef in terms.items() if atom is not None), terms.get(None, 0))
    sizes = [buffer.size for buffer in flat.uses(body) if isinstance(buffer, Buffer)]
    for large in (None, *reach.uses):
        probe = Rewriter({dim: as_index(1 << 22 if dim is large else 32) for dim in reach.uses})
        largest = max((typical(probe.index(size)) for size in sizes), default=0) if large else 0
        if probe.index(reach).const >= max(NARROW_LIMIT, 8 * largest):
            return None
    return reach
