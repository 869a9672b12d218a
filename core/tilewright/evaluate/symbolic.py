"""Reads a small integer tensor as symbolic sizes, by following its computes back to shapes and constants."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.evaluate.origins import MOST_ELEMENTS, Origin, constant_value, inputs_of, origin_of
from tilewright.ir import expr, index
from tilewright.ir.expr import Expr
from tilewright.ir.index import (
    INT64_LIMIT,
    Checked,
    Index,
    Size,
    Var,
    abbreviated,
    as_index,
    as_size,
    is_nonnegative,
    volume,
)
from tilewright.ir.rewrite import OperationRewriter, Rewriter
from tilewright.ir.scan import Scan
from tilewright.ir.serial import Assign, Serial, SerialStatement
from tilewright.ir.tensor import Compute, Tensor, postorder

_MAX_LENGTHS = 16
_MAX_CONDITION_DEPTH = 4
"""A deeper condition becomes a comparison of one size, which can be given a name."""
_FAR = 2**31 - 1
"""Exporters write this or more for "to the end"."""

_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": Index.__add__,
    "sub": Index.__sub__,
    "mul": Index.__mul__,
    "neg": Index.__neg__,
    "min": index.minimum,
    "max": index.maximum,
    "abs": lambda a: index.maximum(a, -a),
}


class DependsOnData(Error):
    """The values are known only at run time."""


_Elements = dict[tuple[int, ...], Expr]


class _SymbolicTensor(NamedTuple):
    """The elements of a tensor, each as an expression in the symbolic sizes."""

    elements: _Elements
    lengths: tuple[Index, ...]
    """The lengths of axes that the elements were computed from. A run fails if one is negative, so none is."""


_folded: weakref.WeakKeyDictionary[Tensor, _SymbolicTensor | str] = weakref.WeakKeyDictionary()
"""Each tensor is folded once, however many others read it. A string says why it does not fold."""


def sizes_in(tensor: Tensor) -> list[Size]:
    """The elements of a tensor as sizes, in row-major order.

    It raises `DependsOnData` unless they follow from shapes and constants alone.
    """
    if origin_of(tensor) > Origin.SIZES:
        raise DependsOnData("it depends on the values of the model's inputs")
    if origin_of(tensor) is Origin.CONSTANTS:
        return [int(value) for value in constant_value(tensor).flat]
    return [*map(as_folded_size, folded_elements(tensor).values())]


def folded_elements(tensor: Tensor) -> _Elements:
    """Return each element of a tensor that follows from sizes, as a size or as a condition on sizes."""
    for x in postorder([tensor], lambda x: () if x in _folded else _symbolic_inputs(x)):
        if x not in _folded:
            assert isinstance(x.source, Compute)
            try:
                _folded.update(_Folder(x.source).results())
            except DependsOnData as problem:
                _folded[x] = str(problem)
    return _result_for(tensor).elements


def as_folded_size(element: Expr) -> Size:
    """Return a folded element as a size. A condition is 1 where it holds, and 0 elsewhere."""
    return as_size(_as_zero_or_one(element) if element.dtype == "bool" else _as_index(element))


def _symbolic_inputs(tensor: Tensor) -> list[Tensor]:
    return [x for x in inputs_of(tensor) if origin_of(x) is Origin.SIZES]


def _result_for(tensor: Tensor) -> _SymbolicTensor:
    if isinstance(result := _folded[tensor], str):
        raise DependsOnData(result)
    return result


def _as_index(value: Expr) -> Index:
    if value.op == "index":
        return as_index(value.args[0])
    if value.op == "const" and not value.dtype.is_float:
        return as_index(int(value.args[0]))
    raise DependsOnData(f"'{value}' is not arithmetic that sizes can do")


def _points(sizes: list[Size]) -> list[tuple[int, ...]]:
    """Every index into a small tensor of these static sizes."""
    if not isinstance(count := volume(sizes), int) or count > MOST_ELEMENTS:
        raise DependsOnData(f"it is made from a tensor of shape {sizes}, which is no list of sizes")
    return list(itertools.product(*(range(as_index(size).const) for size in sizes)))


class SizeArithmetic(OperationRewriter):
    """Reduces an expression to a size or to a condition on sizes, or raises `DependsOnData`."""

    def __init__(self) -> None:
        super().__init__(self._simplify)
        self._lengths: tuple[Index, ...] = ()
        """Sizes that are known not to be negative."""

    def element(self, tensor: Tensor, indices: tuple[Index, ...]) -> Expr:
        """Return the folded value of a load."""
        raise NotImplementedError

    def _simplify(self, node: Expr) -> Expr:
        """Reduce one operation to a size or a condition on sizes.

        Sizes of every integer type are kept as int64 indices.
        """
        op, args = node.op, node.args
        if op == "load":
            return self.element(args[0], args[1:])
        if op == "index":
            return node
        if op in ("const", "below_zero", "and", "or", "not") and node.dtype == "bool":
            return node if node.depth <= _MAX_CONDITION_DEPTH else expr.below_zero(-_as_zero_or_one(node))
        if op == "select":
            return _size(_select(args[0], _as_index(args[1]), _as_index(args[2])))
        if op == "cast" and node.dtype.is_integer:
            value = _as_zero_or_one(args[0]) if args[0].dtype == "bool" else _as_index(args[0])
            if (value.lo >= node.dtype.lowest and value.hi <= node.dtype.highest) or node.dtype in ("int32", "int64"):
                return expr.from_index(value)
        if op in ("lt", "le", "eq"):
            a, b = map(_as_index, args)
            if op == "eq":
                return self._at_most(a, b) & self._at_most(b, a)
            return self._at_most(a + 1 if op == "lt" else a, b)
        if op == "div" and self._is_nonnegative(_as_index(args[1])) and _as_index(args[1]).hi > 0:
            a, b = map(_as_index, args)
            return _size(a // b if self._is_nonnegative(a) else index.maximum(a, 0) // b - index.maximum(-a, 0) // b)
        if op not in _ARITHMETIC:
            raise DependsOnData(f"'{node}' is not arithmetic that sizes can do")
        return _size(_ARITHMETIC[op](*map(_as_index, args)))

    def _is_nonnegative(self, size: Index) -> bool:
        return is_nonnegative(size) or any((size - length).lo >= 0 for length in self._lengths)

    def _at_most(self, a: Index, b: Index) -> Expr:
        if self._is_nonnegative(b - a):
            return expr.TRUE
        return expr.FALSE if self._is_nonnegative(a - b - 1) else expr.below_zero(a - b - 1)


class _Folder(SizeArithmetic):
    """Works out the elements of one stage as expressions in the sizes. Its inputs must be folded or constant."""

    def __init__(self, stage: Compute) -> None:
        super().__init__()
        self._stage = stage
        inputs = {x: _result_for(x) for x in _symbolic_inputs(stage.tensors[0])}
        self.elements = {x: result.elements for x, result in inputs.items()}
        lengths = [length for result in inputs.values() for length in result.lengths]
        if not stage.inputs:  # A shape requires that `length >= 0`, which is `-length - 1 < 0`.
            lengths += [-check.condition.args[0] - 1 for check in stage.checks if check.condition.op == "below_zero"]
        self._lengths = tuple(dict.fromkeys(lengths))[:_MAX_LENGTHS]

    def results(self) -> dict[Tensor, _SymbolicTensor]:
        if isinstance(self._stage, Scan):
            raise DependsOnData("it is made by a scan")
        if isinstance(self._stage, Serial):
            self._fold_serial(self._stage)
        else:
            self._fold(self._stage)
        return {x: _SymbolicTensor(self.elements[x], self._lengths) for x in self._stage.tensors}

    def _fold(self, stage: Compute) -> None:
        self.elements.update({tensor: {} for tensor in stage.tensors})
        for point in _points([axis.extent for axis in stage.axes]):
            values = stage.reducer.identity if stage.reducer else ()
            for term in _points([axis.extent for axis in stage.reduce_axes]):
                at = Rewriter(dict(zip((*stage.axes, *stage.reduce_axes), map(as_index, point + term), strict=True)))
                terms = tuple(self.expr(at.expr(value)) for value in stage.values)
                values = tuple(map(self.expr, stage.reducer.combine(values, terms))) if stage.reducer else terms
            for tensor, value in zip(stage.tensors, values, strict=True):
                self.elements[tensor][point] = value

    def _fold_serial(self, block: Serial) -> None:
        for array, start in zip(block.arrays, block.starts, strict=True):
            self.elements[array] = {at: self.expr(start[at]) for at in _points([*start.shape])}
        self._run(block.body, {})
        self.elements[block.tensors[0]] = self.elements[block.arrays[0]]

    def _run(self, body: Iterable[SerialStatement], positions: dict[Var, Index]) -> None:
        for statement in body:
            if isinstance(statement, Assign):
                (variable, *indices) = statement.target.args
                bind = Rewriter(positions)
                point = point_of([self.index(bind.index(position)) for position in indices])
                self.elements.setdefault(variable, {})[point] = self.expr(bind.expr(statement.value))
                self._done.clear()  # What was read of the variable is stale.
                continue
            for (iteration,) in _points([statement.var.extent]):
                inner = {**positions, statement.var: as_index(iteration)}
                if (condition := self.expr(Rewriter(inner).expr(statement.condition))).op != "const":
                    raise DependsOnData(f"its steps depend on whether {condition}")
                if not condition.args[0]:
                    break
                self._run(statement.body, inner)

    def element(self, tensor: Tensor, indices: tuple[Index, ...]) -> Expr:
        if tensor in self.elements:
            return self.elements[tensor][point_of(indices)]
        return expr.const(constant_value(tensor)[point_of(indices)].item(), tensor.dtype)


def _size(value: Index) -> Expr:
    """The result of arithmetic on sizes, as an expression.

    A result that would wrap is left for a kernel to work out.
    """
    if any(not -INT64_LIMIT <= number < INT64_LIMIT for number in (value.const, *(coef for _, coef in value.terms))):
        raise DependsOnData("its arithmetic overflows")
    return expr.from_index(as_index(abbreviated(value)))


def _select(condition: Expr, then: Index, otherwise: Index) -> Index:
    """Choose between two sizes by arithmetic.

    Choosing the smaller or the larger gives their minimum or their maximum.
    """
    if condition.op == "below_zero":
        gap = then - otherwise
        if condition.args[0] in (gap, gap - 1):
            return index.minimum(then, otherwise)
        if condition.args[0] in (-gap, -gap - 1):
            return index.maximum(then, otherwise)
    if max(abs(then.const), abs(otherwise.const)) >= _FAR:
        raise DependsOnData("arithmetic that chooses so large a number could overflow")
    return otherwise + _as_zero_or_one(condition) * (then - otherwise)


def point_of(indices: Iterable[Index]) -> tuple[int, ...]:
    """The indices of a load as plain numbers, which they must be for the load to fold."""
    point = []
    for position in indices:
        if isinstance(data := position.atom, Checked):
            position = _as_index(data.value)
            if position.hi < 0 or position.lo >= data.extent.hi:
                raise Error(data.site.message)
        if position.terms:
            raise DependsOnData(f"it picks an element by the size {position}")
        point.append(position.const)
    return tuple(point)


def _as_zero_or_one(condition: Expr) -> Index:
    """An index that is 1 where the condition holds, and 0 elsewhere."""
    if condition.op == "below_zero":
        return index.minimum(index.maximum(-condition.args[0], 0), 1)
    if condition.op == "const":
        return _as_index(condition)
    flags = [_as_zero_or_one(arg) for arg in condition.args]
    if condition.op == "not":
        return 1 - flags[0]
    return index.minimum(*flags) if condition.op == "and" else index.maximum(*flags)
