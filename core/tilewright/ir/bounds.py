"""Makes a compute's reads safe: each is proven to be inside its tensor, refused, or checked at run time."""

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.expr import Expr, conjuncts
from tilewright.ir.guards import Guard, at_least, less_than
from tilewright.ir.index import Checked, Index, Size, Var, as_index, checked, volume
from tilewright.ir.interval import is_negative
from tilewright.ir.tensor import Check, Compute, Tensor, checked_subscript

Facts = frozenset[Guard]
"""The guards that are known to hold, from the conditions of the enclosing `where`s."""


def guard_reads(stage: Compute, name: str) -> None:
    """Rewrite a compute in place so that none of its reads can leave its tensor."""
    points = as_index(volume(axis.extent for axis in (*stage.axes, *stage.reduce_axes)))
    if points.hi > 0:
        guard = ReadGuard(name, points)
        stage.values = tuple(guard.expr(value, frozenset()) for value in stage.values)
        stage.checks += tuple(guard.checks)


class ReadGuard:
    """Rewrites the reads of one compute, and collects the checks on sizes that they need.

    `points` is the number of times that the compute's expression is evaluated.
    """

    def __init__(self, name: str, points: Index) -> None:
        self.name = name
        self.points = points
        self.checks: list[Check] = []
        self.always_in_range: dict[Expr, bool] = {}
        self.done: dict[tuple[Expr, Facts], Expr] = {}

    def expr(self, node: Expr, facts: Facts) -> Expr:
        """The expression with a run-time check on each read that the `facts` do not prove to be in range."""
        if node.op in ("const", "index", "below_zero"):
            return node
        if facts and self._is_always_in_range(node):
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

    def _is_always_in_range(self, node: Expr) -> bool:
        """Whether all reads under `node` are in range under any conditions, so that it is looked at only once."""
        if node not in self.always_in_range:
            if node.op == "load":
                axes = zip(node.args[1:], node.args[0].shape, strict=True)
                self.always_in_range[node] = all(_is_in_range(index, size, frozenset()) for index, size in axes)
            else:
                self.always_in_range[node] = all(
                    self._is_always_in_range(arg) for arg in node.args if isinstance(arg, Expr)
                )
        return self.always_in_range[node]

    def _subscript(self, tensor: Tensor, axis: int, index: Index, facts: Facts) -> Index:
        """The index to read an axis at.

        It is unchanged if it is provably in range, and is otherwise checked or refused.
        """
        size = as_index(tensor.shape[axis])
        if isinstance(data := index.atom, Checked) and data.extent is size:
            result = checked(self.expr(data.value, facts), size, data.site)
        elif _is_in_range(index, size, facts):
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
    """The guards on indices that hold wherever the condition does."""
    return frozenset(part.args[0] for part in conjuncts(condition) if part.op == "below_zero")


def _is_in_range(index: Index, size: Size, facts: Facts) -> bool:
    return _is_implied(at_least(index, 0), facts) and _is_implied(less_than(index, size), facts)


def _is_implied(claim: Guard, facts: Facts) -> bool:
    """Whether a guard always holds, or follows from one of the facts."""
    return is_negative(claim) or any(is_negative(claim - fact - 1) for fact in facts)
