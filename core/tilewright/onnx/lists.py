"""Reads a node's lists of sizes, axes and bounds. Arithmetic on shapes is folded into symbolic sizes on the way."""

from collections.abc import Callable, Hashable

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.elements import Element, elements_of
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.graph import call_of
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, named, volume
from tilewright.ir.tensor import Tensor, size_from
from tilewright.onnx.node import Node, require_list
from tilewright.onnx.questions import decide
from tilewright.ops.elementwise import converted
from tilewright.ops.sized import sizes
from tilewright.runtime.plan import SIZE_LIMIT


def read_sizes(
    node: Node,
    name: str,
    position: int,
    *,
    since: int = 0,
    required: bool = False,
    of_floats: bool = False,
    signed: bool = False,
) -> list[Size]:
    """Read the input at `position` as a list of sizes. A missing input gives an empty list, unless it is `required`.

    Before opset `since`, the list was the attribute `name`, and that is read instead. Each run reads back the values
    that come from data, and it fails on a negative one unless the list is `signed`.
    """
    elements = read_elements(node, name, position, since=since, required=required, of_floats=of_floats)
    return [signed_size(node, name, element) if signed else _unsigned_size(node, name, element) for element in elements]


def read_integers(node: Node, name: str, position: int, *, since: int = 0, required: bool = False) -> list[int]:
    """Read a list that decides a rank or an axis. Unless it is constant, the model is compiled for each value."""
    elements = read_elements(node, name, position, since=since, required=required)
    known = [element for element in elements if isinstance(element, int)]
    if len(known) == len(elements):
        return known
    return decide(node.scope.shared, node[position], f"its '{name}'")


def read_elements(
    node: Node, name: str, position: int, *, since: int = 0, required: bool = False, of_floats: bool = False
) -> list[Size | Element]:
    """Read a list as `read_sizes` does, but leave it to the caller how a run reads the values that come from data."""
    if node.opset < since:
        return [*(node.attribute(name, list[int]) if required else node.attribute(name, list[int], []))]
    if (tensor := node.optional(position)) is None:
        if required:
            raise Error(f"its '{name}' is missing")
        return []
    if not tensor.dtype.is_integer and not of_floats:
        raise Error(f"its input {position} must hold integers, not {tensor.dtype}")
    tensor = _with_fixed_length(node, name, converted(tensor, DType.INT64) if of_floats else tensor)
    require_list(tensor, position)
    try:
        return [*sizes_in(tensor)]
    except DependsOnData:
        return elements_of(tensor)


def _with_fixed_length(node: Node, name: str, tensor: Tensor) -> Tensor:
    """The length of a list decides a rank or a number of outputs, so it must be known while compiling."""
    count = volume(tensor.shape)
    if isinstance(count, int):
        return tensor
    return ops.reshape(tensor, decide(node.scope.shared, sizes([count]), f"the length of its '{name}'"))


def signed_size(node: Node, name: str, element: Size | Element, limit: Size = SIZE_LIMIT - 1) -> Size:
    """Return a size that may be negative. A value from data is clamped to between `-limit` and `limit`.

    A run reads only sizes that are not negative, so it reads the positive part and the negative part of the value.
    """
    if not isinstance(element, Element):
        return element

    def part(sign: int) -> Index:
        def value() -> Expr:
            most = expr.as_expr(limit, DType.INT64)
            clamped = expr.extreme("max", expr.extreme("min", element.value, most), -most)
            return expr.extreme("max", clamped * sign, 0)

        return counted_size(node, name if sign > 0 else f"minus_{name}", (element, sign, limit), value)

    return named(part(1) - part(-1))


def _unsigned_size(node: Node, name: str, element: Size | Element) -> Size:
    if not isinstance(element, Element):
        return element
    return counted_size(node, name, element, lambda: element.value)


def counted_size(node: Node, name: str, key: Hashable, value: Callable[[], Expr]) -> Index:
    """Return a size that a kernel works out and a run reads back. All the calls with one key give the same size."""
    known = node.scope.shared.counted
    if key not in known:
        count = compute([], value, name=name)
        call_of(count).label = node.label
        known[key] = size_from(count, f"{node.label}: a value of its '{name}' is negative")
    return known[key]
