"""Lets kernels be shared by groups that differ only in the names of their symbolic sizes.

Some exporters name each layer's cache length differently. A kernel holds for every value of its sizes, so the one that
was built for `past.0` serves `past.1` if it is launched with that instead.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Dim, Index, Named, Uses
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.composite import Operation


class SizeRenamer(Rewriter):
    """Puts other symbolic sizes in the place of some, also within the definitions of named sizes."""

    def __init__(self, names: Mapping[Dim, Dim]) -> None:
        super().__init__({old: new.index for old, new in names.items()})
        uses_none_of_them = self._is_unaffected
        self._is_unaffected = lambda uses: uses_none_of_them(uses) and Named not in map(type, uses)

    def _atom(self, atom: Atom) -> Index:
        return self.index(atom.definition) if isinstance(atom, Named) else super()._atom(atom)


class _Opaque(Exception):
    """Raised for a value that may depend on a size in a way that does not show."""


def anonymous(structure: Hashable) -> tuple[Hashable, tuple[Dim, ...]] | None:
    """Return a group's structure with its sizes numbered in order of appearance, and those sizes.

    It is None if there are no sizes, or if they cannot be exchanged for others.
    """
    numbered: dict[Dim, Index] = {}

    def rewriter_for(uses: Uses) -> Rewriter:
        if any(type(used) is not Dim for used in uses):  # A size from data, or a named one, is tied to others.
            raise _Opaque
        for size in sorted((used for used in uses if isinstance(used, Dim)), key=lambda size: size.serial):
            numbered.setdefault(size, _numbered_size(len(numbered)).index)
        return Rewriter(numbered)

    def without_names(value: object) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(without_names, value))
        if isinstance(value, Index):
            return rewriter_for(value.uses).index(value)
        if isinstance(value, Expr):
            return rewriter_for(value.uses).expr(value)
        if isinstance(value, Operation):
            return without_names((value.definition.identity, value.operands))
        if type(value) is object:  # It stands for an attribute or a compute that cannot be compared.
            raise _Opaque
        return value

    try:
        result = without_names(structure)
    except _Opaque:
        return None
    return (result, tuple(numbered)) if numbered else None


@functools.cache
def _numbered_size(number: int) -> Dim:
    return Dim(f"size {number}")
