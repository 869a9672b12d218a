"""Makes a compute's reads safe: each is proven to be inside its tensor, refused, or checked at run time."""

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.expr import Expr, conjuncts
from tilewright.ir.index import Checked, Index, Var, as_index, checked, volume
from tilewright.ir.interval import is_negative
from tilewright.ir.tensor import Check, Compute, Tensor, checked_subscript

Facts = frozenset[Index]
"""Indices known to be negative, from the conditions of the enclosing `where`s."""


def guard_reads(stage: Compute, name: str) -> None:
    points = as_index(volume(axis.extent for axis in (*stage.axes, *stage.reduce_axes)))
    if points.hi > 0:
        guard = ReadGuard(name, points)
        stage.values = tuple(guard.expr(value, frozenset()) for value in stage.values)
        stage.checks += tuple(guard.checks)


class ReadGuard:
    def __init__(self, name: str, points: Index) -> None:
        self.name, self.points = name, points
        self.checks: list[Check] = []
        self.alone: dict[Expr, bool] = {}
        self.done: dict[tuple[Expr, Facts], Expr] = {}

    def expr(self, node: Expr, facts: Facts) -> Expr:
        if node.op in ("const", "index", "below_zero"):
            return node
        if facts and self._stands_alone(node):
            facts = frozenset()
        if (node, facts) not in self.done:
            if node.op == "load":
                tensor, *indices = node.args
                args = [tensor, *(self._subscript(tensor, axis, index, facts) for axis, index in enumerate(indices))]
            elif node.op == "select":
                condition, then, otherwise = node.args
                args = [
                    self.expr(condition, facts),
                    self.expr(then, facts | facts_of(condition)),
                    self.expr(otherwise, facts | facts_of(~condition)),
                ]
            else:
                args = [self.expr(arg, facts) for arg in node.args]
            self.done[node, facts] = expr.make(node.op, node.dtype, *args)
        return self.done[node, facts]

    def _stands_alone(self, node: Expr) -> bool:
        """Whether its reads are in range whatever the conditions, so that it need be looked at only once."""
        if node not in self.alone:
            if node.op == "load":
                edges = zip(node.args[1:], node.args[0].shape, strict=True)
                self.alone[node] = all(is_negative(-index - 1) and is_negative(index - size) for index, size in edges)
            else:
                self.alone[node] = all(self._stands_alone(arg) for arg in node.args if isinstance(arg, Expr))
        return self.alone[node]

    def _subscript(self, tensor: Tensor, axis: int, index: Index, facts: Facts) -> Index:
        size = as_index(tensor.shape[axis])
        if isinstance(data := index.atom, Checked) and data.extent is size:
            result = checked(self.expr(data.value, facts), size, data.site)
        elif _follows(-index - 1, facts) and _follows(index - size, facts):
            return index
        elif not facts and not size.terms and all(isinstance(a, Var) and not a.extent.terms for a, _ in index.terms):
            raise Error(
                f"compute '{self.name}' reads axis {axis} of {tensor} at {index}, which runs from {index.lo} to "
                f"{index.hi}; shrink the shape, or guard the read with tw.where"
            )
        else:
            result = checked_subscript(tensor, axis, expr.from_index(index))
        if size.lo < 1:  # Clamping needs one element to fall back on.
            message = f"compute '{self.name}' reads from axis {axis} of '{tensor.name}', which is empty"
            self.checks.append(Check((size > 0) | (self.points < 1), message))
        return result


def facts_of(condition: Expr) -> Facts:
    return frozenset(part.args[0] for part in conjuncts(condition) if part.op == "below_zero")


def _follows(claim: Index, facts: Facts) -> bool:
    return is_negative(claim) or any(is_negative(claim - fact - 1) for fact in facts)
