"""A digest of all that decides a kernel's code, taken before the kernel is scheduled.

It covers the kernel's computes down to the last index, so an operator is known by what it computes and not by its
name. Objects are numbered in the order in which they are met. That leaves out where they are in memory, and what the
symbolic sizes are called. The values of constants are left out too, since a kernel is passed those. A number that is
written into the kernel is part of a compute.

Kernels with one digest share their code, both within a model and through the cache.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from tilewright.ir.expr import Expr
from tilewright.ir.index import VOUCHED, Binary, Checked, Dim, Index, Named, ProductAtom, Site, Var, definitions
from tilewright.ir.tensor import Check, Constant, Definition, Tensor

_LITERALS = frozenset((type(None), bool, int, float, str, bytes, range))


class KernelIdentity(NamedTuple):
    digest: str
    sizes: tuple[Dim, ...]
    """The symbolic sizes that the kernel mentions. Those of two kernels with one digest correspond, in this order."""


class _UnknownKind(Exception):
    """Raised for an object whose meaning its members may not capture, such as a function."""


class Identifier:
    """Identifies the kernels of one compile."""

    def __init__(self) -> None:
        self._named: dict[Named, str] = {}
        """The digest of each named size's definition. Chains of them may be as long as the model is deep."""

    def identify(self, *parts: object) -> KernelIdentity | None:
        """Return the identity of all that `parts` reach, or None if some of it cannot be compared."""
        walk = _Walk()
        try:
            rows = walk.rows(parts)
        except _UnknownKind:
            return None
        # A named size is tied to the sizes in its definition, so where there is one, all sizes go by their names.
        if any(isinstance(size, Named) for size in walk.sizes):
            for size in definitions(walk.sizes, self._named):
                inner = _Walk()
                self._named[size] = _digest([inner.rows(size.definition), self._names(inner.sizes)])
            rows.append(self._names(walk.sizes))
        return KernelIdentity(_digest(rows), tuple(walk.sizes))

    def _names(self, sizes: list[Dim]) -> list[object]:
        return [[self._named[size]] if isinstance(size, Named) else size.name for size in sizes]


def _digest(rows: list[object]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(rows).encode())


class _Walk:
    """Describes each object as a row of plain values, in which other objects appear by their numbers."""

    def __init__(self) -> None:
        self.sizes: list[Dim] = []
        self._numbers: dict[int, int] = {}
        self._met: list[Any] = []
        self._nameless: set[Tensor] = set()

    def rows(self, root: object) -> list[object]:
        rows = [self._describe(root)]
        for value in self._met:  # It grows as new objects are met, so a long chain needs no recursion.
            rows.append((type(value).__name__, self._members(value)))
        return rows

    def _number(self, value: object) -> int:
        number = self._numbers.setdefault(id(value), len(self._met))
        if number == len(self._met):
            self._met.append(value)
        return number

    def _describe(self, value: Any) -> object:
        if type(value) in _LITERALS:
            return value
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if isinstance(value, enum.Enum):
            return type(value).__name__, value.name
        if isinstance(value, Index) and not value.terms:
            return "index", value.const
        return (self._number(value),)

    def _members(self, value: Any) -> object:
        """Return all that an object's meaning depends on."""
        number = self._number
        if isinstance(value, Expr):
            return value.op, value.dtype.value, value.args if value.op == "const" else [*map(number, value.args)]
        if isinstance(value, Index):
            return value.const, sorted([(number(atom), factor) for atom, factor in value.terms])
        if isinstance(value, Var):
            return value.name, self._describe(value.extent)
        if isinstance(value, Tensor):
            name = "" if value in self._nameless else value.name
            call = None if value.call is None else (value.call.op, *value.call.attrs.items())
            return name, value.dtype.value, self._describe((value.shape, value.source, call))
        if isinstance(value, Binary):
            return value.op, number(value.a), number(value.b)
        if isinstance(value, ProductAtom):
            return sorted(map(number, value.factors))
        if isinstance(value, Dim):
            self.sizes.append(value)
            return value.lo, value.hi
        if isinstance(value, Checked):
            return number(value.value), number(value.extent), number(value.site)
        if isinstance(value, Site):
            return value.message, value is VOUCHED
        if isinstance(value, Constant | Check):  # A check is made by the Plan, and not by a kernel.
            return None
        if isinstance(value, Definition):
            self._nameless.update(value.inputs)  # They have the names of whichever call came first.
            return self._describe((value.operator.name, *value.attrs.items(), value.inputs, value.outputs))
        if isinstance(value, Mapping):
            return self._describe([*value.items()])
        kind: type = type(value)
        return self._describe([getattr(value, name) for name in _fields(kind)])


@functools.cache
def _fields(kind: type) -> list[str]:
    if not dataclasses.is_dataclass(kind) or not kind.__module__.startswith("tilewright."):
        raise _UnknownKind
    return [field.name for field in dataclasses.fields(kind)]
