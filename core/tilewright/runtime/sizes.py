"""The values of a model's symbolic sizes in one run, and all that must hold of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.index import Dim, Named, Size, as_index, given_dims
from tilewright.ir.rewrite import SizeRewriter
from tilewright.runtime.plan import Signature

_MOST_EXPLAINED = 12
"""How many of the sizes that led to a failure its message lists."""


class Sizes:
    """The sizes known so far, which have passed every check that they can decide. Runs of one shape share one."""

    def __init__(self, signature: Signature, values: Mapping[Dim, int], origins: Mapping[Dim, str]) -> None:
        self._signature, self.values, self._origins = signature, values, origins
        self._known = SizeRewriter(values)
        shapes = ([self._known.index(as_index(size)) for size in info.shape] for info in signature.outputs)
        self.output_shapes = [
            None if any(s.terms for s in shape) else tuple(s.const for s in shape) for shape in shapes
        ]
        """None where a size is yet to be counted."""
        self.notes: Any = None
        """For an executable to keep what it has worked out from these sizes."""

    @staticmethod
    def of_inputs(signature: Signature, *shapes: Sequence[int]) -> Sizes:
        values: dict[Dim, int] = {}
        origins: dict[Dim, str] = {}
        for info, shape in zip(signature.inputs, shapes, strict=True):
            if len(shape) != len(info.shape):
                raise Error(f"input '{info.name}' must have shape {list(info.shape)}, got {list(shape)}")
            for axis, dim in info.open_axes:
                values.setdefault(dim, shape[axis])
                origins.setdefault(dim, f"axis {axis} of '{info.name}'")
        sizes = Sizes(signature, values, origins)
        for info, shape in zip(signature.inputs, shapes, strict=True):
            for axis, (size, actual) in enumerate(zip(info.shape, shape, strict=True)):
                if sizes[size] != actual:
                    raise Error(
                        f"input '{info.name}' must have shape {list(info.shape)}, got {list(shape)}: "
                        f"axis {axis} should be {sizes[size]}{sizes._explain(as_index(size).uses)}"
                    )
        return sizes.checked()

    def counted(self, value: int) -> Sizes:
        """These sizes, and the next of those that depend on data."""
        dim, message = next(pair for pair in self._signature.counted if pair[0] not in self.values)
        if value < 0:
            raise Error(message)
        if value >= 1 << 56:
            raise Error(f"the data gives {dim.name} the size {value}, which is too large for any machine")
        return Sizes(self._signature, {**self.values, dim: value}, {**self._origins, dim: "the data"}).checked()

    def __getitem__(self, size: Size) -> int:
        return self._known.index(as_index(size)).const

    def checked(self) -> Sizes:
        for check in self._signature.checks:
            if self._known.expr(check.condition) is expr.FALSE:
                raise Error(check.message + self._explain(check.condition.uses))
        return self

    def _explain(self, uses: frozenset[object]) -> str:
        """The values of the named sizes among `uses`, and of the sizes that they all follow from."""
        named = {used.name: self._known.index(used.index) for used in uses if isinstance(used, Named)}
        parts = [f"{name} = {value}" for name, value in sorted(named.items()) if not value.terms]
        given = given_dims(uses)
        origins = sorted((pair for pair in self._origins.items() if pair[0] in given), key=lambda p: p[0] not in uses)
        parts += [f"{dim.name} = {self.values[dim]} from {origin}" for dim, origin in origins[:_MOST_EXPLAINED]]
        if len(origins) > _MOST_EXPLAINED:
            parts.append(f"and {len(origins) - _MOST_EXPLAINED} more")
        return f" ({', '.join(parts)})" if parts else ""
