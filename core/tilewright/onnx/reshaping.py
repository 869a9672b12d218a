"""Converters for `Reshape` and `Squeeze`, where a size that turns out to be 0, -1 or 1 changes the result's shape."""

import functools
import operator
from collections.abc import Iterable, Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.elements import Element
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, as_index, is_nonnegative, maximum, minimum, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import counted_size, read_elements, read_integers
from tilewright.onnx.node import Node, converts
from tilewright.onnx.questions import assume, decide, follows_from_input_shapes
from tilewright.onnx.shared import Shared
from tilewright.ops.sized import sizes


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x = node[0]
    shape = read_elements(node, "shape", 1, since=5, required=True)
    copied: Sequence[Size] = ()
    """The size that a 0 stands for on each axis, as far as it stands for any."""
    if not node.attribute("allowzero", int, 0):
        if 0 in shape[x.ndim :]:
            raise Error(f"a 0 in {shape} copies the size of an axis that {list(x.shape)} does not have")
        copied = x.shape
    shape = [copied[axis] if copied and size == 0 else size for axis, size in enumerate(shape)]

    resolved: list[Size] = []
    for axis, size in enumerate(shape):
        if not isinstance(size, Element) and _means_itself(node, size, shape, copied, axis):
            resolved.append(size)
        else:
            key = tuple(shape), x.shape, tuple(copied), axis
            resolved.append(counted_size(node, "shape", key, functools.partial(_size_of_axis, x, shape, copied, axis)))
    return ops.reshape(x, resolved)


def _means_itself(node: Node, size: Size, shape: Sequence[Size | Element], copied: Sequence[Size], axis: int) -> bool:
    """Whether a size can go into the shape as it is, since it will not turn out to be a -1 or a 0 that copies.

    Where that cannot be proven it is assumed if it may be, because the plain size keeps the model's indices simple.
    """
    x = node[0]
    zero_copies = axis < len(copied)
    if isinstance(size, int) or is_nonnegative(size - 1) or (zero_copies and size == copied[axis]):
        return True
    shared = node.scope.shared
    if zero_copies and all(follows_from_input_shapes(shared, each) for each in (size, *copied)):
        is_harmless = (size > 0) | (as_index(copied[axis]) < 1) | ~_may_stay_empty(shape, copied, axis, shared)
        if is_harmless is not expr.TRUE and not assume(shared, is_harmless):
            return False
    count = as_index(volume(x.shape))
    if size in x.shape or (is_nonnegative(size) and (not zero_copies or count % size is ZERO)):
        return True  # ONNX would refuse what is left of the cases with a 0, so an empty tensor may take it as it is.
    known_count = count if follows_from_input_shapes(shared, count) else None
    return size.hi > 0 and assume(shared, _is_plain(size, known_count, zero_copies))


def _may_stay_empty(shape: Sequence[Size | Element], copied: Sequence[Size], axis: int, shared: Shared) -> Expr:
    """The condition that some entry of a shape, besides that for `axis`, may give its own axis the size 0."""
    condition = expr.FALSE
    for n, size in enumerate(shape):
        if n == axis:
            continue
        if isinstance(size, Element) or not follows_from_input_shapes(shared, size):
            return expr.TRUE
        copies_zero = as_index(copied[n] if n < len(copied) else 0) < 1
        condition |= (as_index(size) < 0) | ((as_index(size) < 1) & copies_zero)
    return condition


def _is_plain(size: Index, count: Index | None, zero_copies: bool) -> Expr:
    """The condition that a size has no special meaning. `count` is the tensor's number of elements, if it is known."""
    if not zero_copies:
        return size >= 0
    return size > 0 if count is None else (size > 0) | ((size >= 0) & (count < 1))


def _size_of_axis(x: Tensor, shape: Sequence[Size | Element], copied: Sequence[Size], axis: int) -> Expr:
    """What ONNX makes of one entry of a shape, as an expression for a kernel to work out."""
    values = [size.value if isinstance(size, Element) else expr.as_expr(size, DType.INT64) for size in shape]
    for n, size in enumerate(copied[: len(values)]):
        values[n] = expr.where(expr.equal(values[n], 0), expr.as_expr(size, DType.INT64), values[n])
    others = values[:axis] + values[axis + 1 :]
    old = [expr.as_expr(size, DType.INT64) for size in x.shape]
    # Beside a 0, any size would do for the -1. ONNX Runtime divides the sizes that are not 0.
    beside_zero = _product(map(_at_least_one, old)) / _product(map(_at_least_one, others))
    remaining = expr.where(expr.equal(_product(others), 0), beside_zero, _product(old) / _product(others))
    remaining = expr.where(_product(others) < 0, -1, remaining)  # A second -1 fails the run.
    return expr.where(expr.equal(values[axis], -1), remaining, values[axis])


def _product(values: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, values, expr.const(1, DType.INT64))


def _at_least_one(size: Expr) -> Expr:
    return expr.extreme("max", size, 1)


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x = node[0]
    axes = read_integers(node, "axes", 1, since=13)
    if axes:
        return ops.squeeze(x, axes)
    is_one = [1 - minimum(maximum(size - 1, 1 - size), 1) for size in x.shape]
    flags = decide(node.scope.shared, sizes(is_one), "which axes have the size 1") if x.ndim else []
    return ops.squeeze(x, [axis for axis, flag in enumerate(flags) if flag])
