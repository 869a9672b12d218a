"""The values of a model's symbolic sizes in one run, and all that must hold of them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir.expr import Expr
from tilewright.ir.index import (
    INT64_LIMIT,
    Atom,
    Binary,
    Dim,
    Named,
    ProductAtom,
    Size,
    as_index,
    definitions,
    given_dims,
)
from tilewright.runtime.plan import SIZE_LIMIT, Signature

Known = tuple[tuple[Dim, int], ...]
"""Sizes that a run is told, and does not take from the shapes of its inputs, such as the lengths of its state."""
TOO_LARGE_MESSAGE = "these sizes are too large for any machine"
_MOST_EXPLAINED = 12
"""How many of the sizes that led to a failure its message lists."""
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "div": lambda a, b: a // max(b, 1),
    "mod": lambda a, b: a % max(b, 1),
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


class _UnknownSize(KeyError):
    """A size was asked for before the run had found it."""


class Sizes:
    """The sizes that a run knows so far. It never changes, so runs with inputs of the same shapes share one."""

    def __init__(self, signature: Signature, values: Mapping[Dim, int], origins: Mapping[Dim, str]) -> None:
        self._signature = signature
        self.values = values
        self._origins = origins
        self._worked_out: dict[object, int] = {}
        """The value of each expression and named size that has been asked for."""
        self.notes: Any = None
        """For an executable to keep what it has worked out from these sizes."""

    @staticmethod
    def of_inputs(signature: Signature, *shapes: Sequence[int], known: Known = ()) -> Sizes:
        """Return the sizes that these shapes of the inputs give, or raise an error if they do not suit the model."""
        sizes = Sizes.shown_by(signature, shapes, known)
        if (broken := sizes.broken_assumption()) is not None:
            raise Error(
                f"the model was compiled for sizes with {broken}{sizes.explain(broken.uses)}; "
                "compile it for these sizes with shapes="
            )
        return sizes.checked()

    @staticmethod
    def shown_by(signature: Signature, shapes: Sequence[Sequence[int]], known: Known = ()) -> Sizes:
        """Return the sizes that these shapes of the inputs give. The operators' own checks are not made."""
        values = dict(known)
        origins = dict.fromkeys(values, "the state")
        for info, shape in zip(signature.given_inputs, shapes, strict=True):
            if len(shape) != len(info.shape):
                raise Error(f"input '{info.name}' must have shape {list(info.shape)}, got {list(shape)}")
            if max(shape, default=0) >= SIZE_LIMIT:
                raise Error(f"input '{info.name}' has shape {list(shape)}, and {TOO_LARGE_MESSAGE}")
            for axis, dim in info.open_axes:
                values.setdefault(dim, shape[axis])
                origins.setdefault(dim, f"axis {axis} of '{info.name}'")
        sizes = Sizes(signature, values, origins)
        for info, shape in zip(signature.given_inputs, shapes, strict=True):
            for axis, (size, actual) in enumerate(zip(info.shape, shape, strict=True)):
                if sizes[size] != actual:
                    raise Error(
                        f"input '{info.name}' must have shape {list(info.shape)}, got {list(shape)}: "
                        f"axis {axis} should be {sizes[size]}{sizes.explain(as_index(size).uses)}"
                    )
        return sizes

    def broken_assumption(self) -> Expr | None:
        """Return the first of the signature's assumptions that is false for these sizes, if any is."""
        assumed = self._signature.provisos.assumed
        return next((condition for condition in assumed if not self.holds(condition)), None)

    def counted(self, value: int) -> Sizes:
        """Return these sizes and the next of those that depend on data, once they have passed their checks."""
        dim, message = next(pair for pair in self._signature.counted if pair[0] not in self.values)
        if value < 0:
            raise Error(message)
        if value >= SIZE_LIMIT:
            raise Error(too_large_count(dim, value))
        return self.updated({dim: value}).checked()

    def updated(self, values: Mapping[Dim, int]) -> Sizes:
        """Return these sizes with some more, or with new values for some. Nothing is checked."""
        return Sizes(self._signature, {**self.values, **values}, self._origins)

    def with_output(self, position: int, values: Mapping[Dim, int]) -> Sizes:
        """Return these sizes with those that a run has found for one output. No other output's shape is worked out."""
        sizes = self.updated(values)
        sizes.output_shapes = self.output_shapes.copy()
        sizes.output_shapes[position] = sizes.shape(self._signature.outputs[position].shape)
        return sizes

    def for_part(self, signature: Signature) -> Sizes:
        """Return the sizes with which a part of the model starts, once they have passed that part's checks."""
        return Sizes(signature, {dim: self.values[dim] for dim in signature.initial_dims}, self._origins).checked()

    def checked(self) -> Sizes:
        """Make each of the signature's checks that the sizes so far can decide."""
        signature = self._signature
        phase = sum(dim in self.values for dim, _ in signature.counted)
        for check in signature.checks:
            if signature.phase_of(check.condition.uses) <= phase and not self.holds(check.condition):
                raise Error(check.message + self.explain(check.condition.uses))
        return self

    @functools.cached_property
    def output_shapes(self) -> list[tuple[int, ...] | None]:
        """Each output's shape. It is None if the run is yet to find a size, or to refuse one that is negative."""
        return [self.shape(info.shape) for info in self._signature.outputs]

    def shape(self, sizes: Sequence[Size]) -> tuple[int, ...] | None:
        """Return the values of some sizes, or None unless all are known and none is negative."""
        try:
            shape = tuple(self[size] for size in sizes)
        except _UnknownSize:
            return None
        return shape if min(shape, default=0) >= 0 else None

    def __getitem__(self, size: Size) -> int:
        size = as_index(size)
        if not size.terms:
            return size.const
        value = self._worked_out.get(size)
        if value is None:
            value = size.const + sum([self._atom(atom) * coefficient for atom, coefficient in size.terms])
            self._worked_out[size] = value
        return value

    def holds(self, condition: Expr) -> bool:
        """Return whether a condition on sizes is true."""
        if condition.op == "below_zero":
            return self[condition.args[0]] < 0
        if condition.op == "const":
            return bool(condition.args[0])
        parts = [*map(self.holds, condition.args)]
        return not parts[0] if condition.op == "not" else functools.reduce(_LOGIC[condition.op], parts)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Named):
            for size in definitions([atom], self._worked_out):
                value = self[size.definition]
                if not -INT64_LIMIT <= value < INT64_LIMIT:
                    raise Error(f"{TOO_LARGE_MESSAGE}: {size.definition} would be {value}")
                self._worked_out[size] = value
            return self._worked_out[atom]
        if isinstance(atom, ProductAtom):
            return math.prod(map(self._atom, atom.factors))
        if isinstance(atom, Binary):
            return _ARITHMETIC[atom.op](self[atom.a], self[atom.b])
        if not isinstance(atom, Dim) or atom not in self.values:
            raise _UnknownSize(atom.index)
        return self.values[atom]

    def explain(self, uses: frozenset[object]) -> str:
        """Return text that gives the named sizes among `uses`, and the sizes that they all follow from."""
        named = sorted((used.name, self[used.index]) for used in uses if isinstance(used, Named))
        parts = [f"{name} = {value}" for name, value in named]
        given = given_dims(uses)
        dims = sorted((dim for dim in self.values if dim in given), key=lambda dim: dim not in uses)
        for dim in dims[:_MOST_EXPLAINED]:
            parts.append(f"{dim.name} = {self.values[dim]} from {self._origins.get(dim, 'the data')}")
        if len(dims) > _MOST_EXPLAINED:
            parts.append(f"and {len(dims) - _MOST_EXPLAINED} more")
        return f" ({', '.join(parts)})" if parts else ""


def too_large_count(dim: Dim, value: int) -> str:
    return f"the data gives {dim.name} the size {value}, which is too large for any machine"
