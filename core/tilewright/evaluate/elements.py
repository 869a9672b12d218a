"""Reads a short list of integers one element at a time, for a list of which only some elements come from data.

An exporter builds the shape `[batch, longest, 192]` by joining, slicing and transposing small tensors. If `longest`
comes from data, `sizes_in` gives up on the whole list. Here `batch` and `192` still fold, and only `longest` is left
for a run to read. It is traced back through the operators that only move it, so all its uses share one read.
"""

import contextlib
import itertools
from typing import NamedTuple

from tilewright.evaluate.origins import MOST_ELEMENTS, Origin, constant_value, origin_of
from tilewright.evaluate.symbolic import DependsOnData, SizeArithmetic, as_folded_size, folded_elements, point_of
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Compute, Tensor

_MOST_DEPTH = 40
"""How many operators an element is traced back through."""


class Element(NamedTuple):
    """An element of a tensor, whose value only a run can tell."""

    tensor: Tensor
    point: tuple[int, ...]

    @property
    def value(self) -> Expr:
        return self.tensor[self.point].astype(DType.INT64)


def elements_of(tensor: Tensor) -> list[Size | Element]:
    """Return the elements of an integer tensor of static shape, in row-major order. Each is a size if it can be."""
    tracer = _Tracer()
    points = itertools.product(*(range(as_index(size).const) for size in tensor.shape))
    traced = (tracer.trace(tensor, point) for point in points)
    return [value if isinstance(value, Element) else as_folded_size(value) for value in traced]


class _Tracer(SizeArithmetic):
    def __init__(self) -> None:
        super().__init__()
        self._traced: dict[Element, Expr | Element] = {}
        self._depth = 0

    def trace(self, tensor: Tensor, point: tuple[int, ...]) -> Expr | Element:
        element = Element(tensor, point)
        if element not in self._traced:
            self._depth += 1
            try:
                self._traced[element] = self._trace(tensor, point)
            except DependsOnData:
                self._traced[element] = element
            finally:
                self._depth -= 1
        return self._traced[element]

    def _trace(self, tensor: Tensor, point: tuple[int, ...]) -> Expr | Element:
        if origin_of(tensor) is Origin.CONSTANTS:
            return expr.const(constant_value(tensor)[point].item(), tensor.dtype)
        if origin_of(tensor) is Origin.SIZES:
            with contextlib.suppress(DependsOnData):
                return folded_elements(tensor)[point]
        stage = tensor.source
        if type(stage) is not Compute or stage.reducer is not None or self._depth > _MOST_DEPTH:
            raise DependsOnData("it is not made from single elements of other tensors")
        at = Rewriter(dict(zip(stage.axes, map(as_index, point), strict=True)))
        value = at.expr(stage.values[stage.tensors.index(tensor)])
        moved = value.args[0] if _widens(value) else value
        if moved.op == "load":
            return self._source(moved.args[0], tuple(map(self.index, moved.args[1:])))
        return self.expr(value)

    def _source(self, tensor: Tensor, indices: tuple[Index, ...]) -> Expr | Element:
        count = volume(tensor.shape)
        if tensor.dtype.is_float or not isinstance(count, int) or count > MOST_ELEMENTS:
            raise DependsOnData(f"{tensor} is no list of sizes")
        return self.trace(tensor, point_of(indices))

    def element(self, tensor: Tensor, indices: tuple[Index, ...]) -> Expr:
        traced = self._source(tensor, indices)
        if isinstance(traced, Element):
            raise DependsOnData("a kernel does the arithmetic on values from data")
        return traced


def _widens(value: Expr) -> bool:
    return value.op == "cast" and value.dtype is DType.INT64 and value.args[0].dtype is DType.INT32
