"""Keeps a local buffer in registers, if every access is to a fixed element or vector and none overlap.

    acc[lane8] = ...; acc[lane8 + 8] = ...

These are then two variables, which a code generator tells apart by the constant in the offset.
"""

import itertools

from tilewright.ir.index import Index
from tilewright.ir.kernel import Body, Lane, local_offsets, stores


def promote_registers(body: Body) -> None:
    """Change the scope of each such buffer to "register", in place."""
    offsets = local_offsets(body)
    for store in stores(body):
        for target in store.targets:
            if store.lane and store.lane not in target.uses:  # A masked vector with one live lane.
                offsets.pop(target.args[0], None)
    for buffer, used in offsets.items():
        ordered = sorted(used, key=lambda offset: offset.const)
        if all(map(_is_fixed, ordered)) and all(a.hi < b.lo for a, b in itertools.pairwise(ordered)):
            buffer.scope = "register"


def _is_fixed(offset: Index) -> bool:
    """Whether the offset is a constant, or a constant plus the lane."""
    return len(offset.terms) <= 1 and all(isinstance(atom, Lane) and coef == 1 for atom, coef in offset.terms)
