"""Reads a small integer tensor as symbolic sizes, by following its computes back to shapes and constants."""

import itertools
from collections.abc import Callable, Iterable

from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.ir import expr, index
from tilewright.ir.expr import Expr
from tilewright.ir.index import Checked, Index, Size, Var, as_index, as_size, volume
from tilewright.ir.rewrite import OperationRewriter, Rewriter
from tilewright.ir.serial import Assign, Serial, Statement
from tilewright.ir.tensor import Compute, Tensor, stages

MOST_ELEMENTS = 4096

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


def sizes_in(tensor: Tensor) -> list[Size]:
    """The elements in row-major order. Raises `DependsOnData` unless they follow from shapes and constants alone."""
    computes = stages([tensor])
    if any(source.source is None for source in (tensor, *(x for stage in computes for x in stage.inputs))):
        raise DependsOnData("it depends on the values of the model's inputs")
    if not any(stage.dims for stage in computes):
        return [int(value) for value in evaluate([tensor])[0].flat]
    folder = _Folder()
    for stage in computes:
        if stage.dims or any(source in folder.elements for source in stage.inputs):
            if isinstance(stage, Serial):
                folder.fold_serial(stage)
            else:
                folder.fold(stage)
    return [as_size(_as_index(element)) for element in folder.elements[tensor].values()]


def _as_index(value: Expr) -> Index:
    if value.op == "index":
        return as_index(value.args[0])
    if value.op == "const" and not value.dtype.is_float:
        return as_index(int(value.args[0]))
    raise DependsOnData(f"'{value}' is not arithmetic that sizes can do")


def _points(sizes: list[Size]) -> list[tuple[int, ...]]:
    if not isinstance(count := volume(sizes), int) or count > MOST_ELEMENTS:
        raise DependsOnData(f"it is made from a tensor of shape {sizes}, which is no list of sizes")
    return list(itertools.product(*(range(as_index(size).const) for size in sizes)))


class _Folder(OperationRewriter):
    def __init__(self) -> None:
        super().__init__(self._simplify)
        self.elements: dict[Tensor, dict[tuple[int, ...], Expr]] = {}

    def fold(self, stage: Compute) -> None:
        self.elements.update({tensor: {} for tensor in stage.tensors})
        for point in _points([axis.extent for axis in stage.axes]):
            values = stage.reducer.identity if stage.reducer else ()
            for term in _points([axis.extent for axis in stage.reduce_axes]):
                at = Rewriter(dict(zip((*stage.axes, *stage.reduce_axes), map(as_index, point + term), strict=True)))
                terms = tuple(self.expr(at.expr(value)) for value in stage.values)
                values = tuple(map(self.expr, stage.reducer.combine(values, terms))) if stage.reducer else terms
            for tensor, value in zip(stage.tensors, values, strict=True):
                self.elements[tensor][point] = value

    def fold_serial(self, block: Serial) -> None:
        for array, start in zip(block.arrays, block.starts, strict=True):
            self.elements[array] = {at: self.expr(start[at]) for at in _points([*start.shape])}
        self._run(block.body, {})
        self.elements[block.tensors[0]] = self.elements[block.arrays[0]]

    def _run(self, body: Iterable[Statement], turns: dict[Var, Index]) -> None:
        for statement in body:
            if isinstance(statement, Assign):
                (variable, *indices), bind = statement.target.args, Rewriter(turns)
                point = _point([self.index(bind.index(position)) for position in indices])
                self.elements.setdefault(variable, {})[point] = self.expr(bind.expr(statement.value))
                self._done.clear()  # What was read of the variable is stale.
                continue
            for (turn,) in _points([statement.var.extent]):
                inner = {**turns, statement.var: as_index(turn)}
                if (condition := self.expr(Rewriter(inner).expr(statement.condition))).op != "const":
                    raise DependsOnData(f"its steps depend on whether {condition}")
                if not condition.args[0]:
                    break
                self._run(statement.body, inner)

    def _simplify(self, node: Expr) -> Expr:
        """Sizes of every integer type are kept as int64 indices."""
        op, args = node.op, node.args
        if op == "load":
            return self._element(args[0], args[1:])
        if op == "index" or (op in ("const", "below_zero", "and", "or", "not") and node.dtype == "bool"):
            return node
        if op == "select":
            flag = _flag(args[0])
            return expr.from_index(flag * _as_index(args[1]) + (1 - flag) * _as_index(args[2]))
        if op == "cast" and node.dtype.is_integer:
            value = _flag(args[0]) if args[0].dtype == "bool" else _as_index(args[0])
            if (value.lo >= node.dtype.lowest and value.hi <= node.dtype.highest) or node.dtype in ("int32", "int64"):
                return expr.from_index(value)
        if op in ("lt", "le", "eq"):
            return expr.compare(op, *(expr.from_index(_as_index(arg)) for arg in args))
        if op == "div" and _as_index(args[1]).lo >= 0 and _as_index(args[1]).hi > 0:
            a, b = map(_as_index, args)
            return expr.from_index(index.maximum(a, 0) // b - index.maximum(-a, 0) // b)
        if op not in _ARITHMETIC:
            raise DependsOnData(f"'{node}' is not arithmetic that sizes can do")
        return expr.from_index(_ARITHMETIC[op](*map(_as_index, args)))

    def _element(self, tensor: Tensor, indices: tuple[Index, ...]) -> Expr:
        if tensor in self.elements:
            return self.elements[tensor][_point(indices)]
        return expr.const(evaluate([tensor])[0][_point(indices)].item(), tensor.dtype)


def _point(indices: Iterable[Index]) -> tuple[int, ...]:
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


def _flag(condition: Expr) -> Index:
    """1 where the condition holds, and 0 elsewhere."""
    if condition.op == "below_zero":
        return index.minimum(index.maximum(-condition.args[0], 0), 1)
    if condition.op == "const":
        return _as_index(condition)
    flags = [_flag(arg) for arg in condition.args]
    if condition.op == "not":
        return 1 - flags[0]
    return index.minimum(*flags) if condition.op == "and" else index.maximum(*flags)
