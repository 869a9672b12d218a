"""Operators on a tensor that has room to grow along one axis, as a key-value cache that lives between runs has."""

from collections.abc import Sequence

from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.index import Size, as_index
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator


@operator()
def write_at(buffer: Tensor, new: Tensor, axis: int, start: Size) -> Tensor:
    """`buffer` with `new` in place of the positions from `start` on. Done in place, it writes only those."""
    length = new.shape[axis]
    checks = require_shape(new.shape, _with_size(buffer.shape, axis, length), "the new part of a state")
    checks.append(require(as_index(start) + length <= buffer.shape[axis], "a state has no room for its new part"))
    steps = Steps("write_at", in_bounds=True)
    result = steps.array(buffer)
    with steps.loops(new.shape) as at:
        result[*at[:axis], at[axis] + start, *at[axis + 1 :]] = new[at]
    return steps.result(result, checks=checks)


@operator()
def first_positions(buffer: Tensor, axis: int, length: Size) -> Tensor:
    """The part of `buffer` that is in use. Its readers take it in as they do any move, so nothing is copied."""
    check = require(as_index(length) <= buffer.shape[axis], "a state is longer than its capacity")
    shape = _with_size(buffer.shape, axis, length)
    return compute(shape, lambda *at: buffer[at], name="first_positions", checks=[check], in_bounds=True)


def _with_size(shape: Sequence[Size], axis: int, size: Size) -> list[Size]:
    return [*shape[:axis], size, *shape[axis + 1 :]]
