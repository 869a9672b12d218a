"""Converters for operators that pick or mark elements by position."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import as_vector, converted


def _positions(size: Size, axis: int, rank: int) -> Tensor:
    """The numbers from 0 to `size - 1`, shaped to broadcast along one axis of a tensor of this rank."""
    return as_vector(ops.arange(size), size, rank - axis)


def _diagonals(x: Tensor) -> Tensor:
    """For each cell of a matrix, its column minus its row."""
    if x.ndim < 2:
        raise Error(f"it takes matrices, not {list(x.shape)}")
    return ops.subtract(ops.arange(x.shape[-1]), _positions(x.shape[-2], 0, 2))


@converts("GatherND")
def _gather_nd(node: Node) -> Tensor:
    return ops.take_nd(node[0], node[1], batch_axes=node.attribute("batch_dims", int, 0))


@converts("Trilu")
def _triangle(node: Node) -> Tensor:
    keeps = ops.greater_equal if node.attribute("upper", int, 1) else ops.less_equal
    edge = 0 if node.optional(1) is None else ops.reshape(node[1], [])
    return ops.where(keeps(_diagonals(node[0]), edge), node[0], 0)


@converts("EyeLike")
def _eye(node: Node) -> Tensor:
    code = node.attribute("dtype", int, 0)
    ones = ops.reshape(ops.equal(_diagonals(node[0]), node.attribute("k", int, 0)), node[0].shape)
    return converted(ones, dtype_of(code, "its result") if code else node[0].dtype)


@converts("OneHot")
def _one_hot(node: Node) -> Tensor:
    axis = normalise_axis("one_hot", node.attribute("axis", int, -1), node[0].ndim + 1)
    depths = read_sizes(node, "depth", 1, of_floats=True)
    if len(depths) != 1 or volume(node[2].shape) != 2:
        raise Error(f"it takes one depth and two values, got {depths} and {list(node[2].shape)}")
    indices = ops.expand_dims(converted(node[0], DType.INT64), axis)
    positions = _positions(depths[0], axis, indices.ndim)
    is_on = ops.equal(indices, positions)
    if node.opset >= 11 and node[0].dtype.is_signed:
        from_end = as_vector(ops.arange(-depths[0], 0), depths[0], indices.ndim - axis)
        is_on = ops.logical_or(is_on, ops.equal(indices, from_end))
    off, on = ops.split(ops.reshape(node[2], [2]), [1, 1])
    return ops.where(is_on, on, off)


def mark_largest(x: Tensor, axis: int) -> Tensor:
    """1 at the first largest element along the axis, and 0 elsewhere."""
    first = ops.argmax(x, axis, keepdims=True)
    return ops.cast(ops.equal(first, _positions(x.shape[axis], axis % x.ndim, x.ndim)), x.dtype)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    x = node[0]
    time = node.choice("time_axis", 0, 1)
    batch = node.choice("batch_axis", 1, 0)
    if x.ndim < 2 or time == batch:
        raise Error(f"it needs an axis for time and another for the batch, got {time} and {batch} of {list(x.shape)}")
    lengths = as_vector(node[1], x.shape[batch], x.ndim - batch)
    steps = _positions(x.shape[time], time, x.ndim)
    sources = ops.where(ops.less(steps, lengths), ops.subtract(ops.subtract(lengths, steps), 1), steps)
    return ops.take_along_axis(x, ops.broadcast_to(sources, x.shape), time)
