"""Converters for the operators on sequences. `tensor_sequence.py` says how a sequence is held in plain tensors."""

import contextlib
from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.fuse import MOST_INPUTS
from tilewright.graph.graph import made_by
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Size, as_index, as_size, maximum, minimum, volume
from tilewright.ir.tensor import Tensor, size_from
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import GraphProto, TensorProto
from tilewright.onnx.questions import decide
from tilewright.onnx.repeating import Results, agreed_count, as_tensors, repeated, run_body
from tilewright.onnx.segments import Chunks, Segment, Single, Stack, pieces
from tilewright.onnx.subgraphs import known_value
from tilewright.onnx.tensor_sequence import TensorSequence
from tilewright.onnx.tensors import dtype_of
from tilewright.onnx.values import Value, kind_of
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import converted
from tilewright.ops.ragged import only_if, requiring
from tilewright.ops.sized import sizes

_EMPTY_PIECES = "the size of its pieces must be positive"


@converts("SequenceEmpty")
def _empty(node: Node) -> Value:
    return TensorSequence(dtype_of(node.attribute("dtype", int, TensorProto.FLOAT), "the sequence"))


@converts("SequenceConstruct")
def _construct(node: Node) -> Value:
    elements = node.all_inputs()
    for element in elements:
        _require_dtype(element, elements[0].dtype)
    return TensorSequence.of(elements[0].dtype, elements)


@converts("SequenceLength")
def _length(node: Node) -> Tensor:
    return ops.reshape(sizes([_sequence(node).length]), [])


@converts("SequenceAt")
def _at(node: Node) -> Tensor:
    sequence = _sequence(node)
    position = _position(node, 1, sequence.length)
    if not isinstance(position, int) and len({x.ndim for x in sequence.elements or ()}) > 1:
        (position,) = decide(node.scope.shared, sizes([position]), "its elements differ in rank, so its position")
    return sequence.at(position)


@converts("SequenceInsert")
def _insert(node: Node) -> Value:
    sequence = _sequence(node)
    _require_dtype(node[1], sequence.dtype)
    length = sequence.length
    return sequence.inserted(
        length if node.optional(2) is None else _position(node, 2, length, may_be_end=True), node[1]
    )


@converts("SequenceErase")
def _erase(node: Node) -> Value:
    sequence = _sequence(node)
    length = sequence.length
    return sequence.erased(as_size(length - 1) if node.optional(1) is None else _position(node, 1, length))


@converts("ConcatFromSequence")
def _concat(node: Node) -> Tensor:
    return _sequence(node).joined(node.attribute("axis", int), node.attribute("new_axis", bool, False))


@converts("SplitToSequence")
def _split(node: Node) -> Value:
    x = node[0]
    axis = normalise_axis("split", node.attribute("axis", int, 0), x.ndim)
    keeps_axis = node.attribute("keepdims", bool, True)
    split = node.optional(1)
    if split is None:
        segments = _slices(x, axis, keeps_axis)
    elif not split.dtype.is_integer or split.ndim > 1:
        raise Error(f"its split must be an integer or a vector of them, not {split}")
    elif split.ndim == 1:
        segments = _pieces(node, x, axis, converted(split, DType.INT64))
    elif keeps_axis:
        segments = _chunks(x, axis, _chunk_size(node, converted(split, DType.INT64)))
    else:
        # ONNX says to ignore `keepdims` here, but ONNX Runtime honours it, and PyTorch's `unbind` counts on that.
        if known_value(split) != 1:
            x = only_if(ops.equal(split, 1), x, f"{node.label}: without keepdims, its split must be 1")
        segments = _slices(x, axis, keeps_axis)
    return TensorSequence(x.dtype, tuple(segments))


@converts("SequenceMap")
def _map(node: Node) -> tuple[Value, ...]:
    graph = node.attribute("body", GraphProto)
    first = _sequence(node)
    operands = [node.operand(position) for position in range(len(node.operands))]
    lengths = [x.length for x in operands if isinstance(x, TensorSequence)]

    def body(number: Tensor, so_far: Sequence[Value]) -> Results:
        (position,) = sizes_in(number)
        items = [x.at(position) if isinstance(x, TensorSequence) else x for x in operands]
        elements = as_tensors(run_body(node, graph, number, items), "the outputs of its body")
        pairs = zip(so_far, elements, strict=True)
        longer = [TensorSequence(x.dtype, (*_as_sequence(old, 0).segments, Single(x))) for old, x in pairs]
        return Results(None, longer, [])

    types = [info.type.tensor_type.elem_type for info in graph.output]
    empty = [TensorSequence(dtype_of(code, "an output of its body") if code else first.dtype) for code in types]
    count = agreed_count(node, lengths, "its sequences")
    mapped, _ = repeated(node, graph, count, None, empty, body, may_unroll=len(set(lengths)) == 1, has_rows=False)
    return tuple(mapped)


def _sequence(node: Node) -> TensorSequence:
    return _as_sequence(node.operand(0), 0)


def _as_sequence(value: Value, position: int) -> TensorSequence:
    if not isinstance(value, TensorSequence):
        raise Error(f"its input {position} must be a sequence, not {kind_of(value)}")
    return value


def _require_dtype(element: Tensor, dtype: DType) -> None:
    if element.dtype is not dtype:
        raise Error(f"the elements of a sequence must have one type, not {dtype} and {element.dtype}")


def _position(node: Node, operand: int, length: Size, *, may_be_end: bool = False) -> Size:
    """Read an input as a position that counts from the front. In the input, a negative one counts from the back."""
    tensor = node[operand]
    if not tensor.dtype.is_integer or (isinstance(count := volume(tensor.shape), int) and count != 1):
        raise Error(f"its position must be one integer, not {tensor}")
    scalar = ops.reshape(converted(tensor, DType.INT64), [])
    limit = length + may_be_end
    with contextlib.suppress(DependsOnData):
        (given,) = sizes_in(scalar)
        is_negative = minimum(maximum(-as_index(given), 0), 1)
        position = as_size(is_negative * length + given)
        if isinstance(position, int) and isinstance(limit, int) and not 0 <= position < limit:
            raise Error(f"the position {given} is out of range for a sequence of length {length}")
        return position

    def checked() -> Expr:
        from_front = expr.where(scalar[()] < 0, scalar[()] + length, scalar[()])
        return expr.where(from_front < limit, from_front, -1)

    message = f"{node.label}: the position is out of range for its sequence"
    return size_from(compute([], checked, name="position"), message)


def _is_few(count: Size) -> bool:
    """Whether to give each of so many elements a tensor of its own, which then fuses like the result of a `Split`."""
    return isinstance(count, int) and 0 < count <= MOST_INPUTS


def _slices(x: Tensor, axis: int, keeps_axis: bool) -> Sequence[Segment]:
    """Cut an axis into slices of size 1."""
    if _is_few(count := x.shape[axis]):
        parts = ops.split(x, [1] * as_index(count).const, axis)
        return [Single(part if keeps_axis else ops.squeeze(part, axis)) for part in parts]
    rows = _axis_first(x, axis)
    return [Stack(ops.expand_dims(rows, axis + 1) if keeps_axis else rows)]


def _chunk_size(node: Node, split: Tensor) -> Size:
    """Read a split that is one number."""
    with contextlib.suppress(DependsOnData):
        (size,) = sizes_in(split)
        if as_index(size).hi < 1:
            raise Error(f"{_EMPTY_PIECES}, not {size}")
        return size
    return size_from(ops.subtract(split, 1), f"{node.label}: {_EMPTY_PIECES}") + 1


def _chunks(x: Tensor, axis: int, size: Size) -> Sequence[Segment]:
    if size == 1:
        return _slices(x, axis, keeps_axis=True)
    if as_index(size).lo < 1:
        x = requiring(x, as_index(size) > 0, _EMPTY_PIECES)
    chunks = Chunks(x, axis, size)
    if not _is_few(chunks.length) or not isinstance(size, int):
        return [chunks]
    total = x.shape[axis]
    lengths = [as_size(minimum(size, total - n * size)) for n in range(as_index(chunks.length).const)]
    return [*map(Single, ops.split(x, lengths, axis))]


def _pieces(node: Node, x: Tensor, axis: int, lengths: Tensor) -> Sequence[Segment]:
    """Cut an axis into pieces whose lengths are in a vector."""
    message = f"{node.label}: the lengths in its split must not be negative, and must add up to the size of axis {axis}"
    if _is_few(count := lengths.shape[0]):
        try:
            known = sizes_in(lengths)
        except DependsOnData:
            items = (ops.reshape(item, []) for item in ops.split(lengths, [1] * as_index(count).const))
            known = [size_from(item, message) for item in items]
        return [*map(Single, ops.split(x, known, axis))]
    if (size := _repeated_value(lengths)) is not None:
        return [_equal_pieces(x, axis, count, size)]
    total = ops.reshape(sizes([x.shape[axis]]), [])
    is_each_inside = ops.all(ops.logical_and(ops.greater_equal(lengths, 0), ops.less_equal(lengths, total)))
    fits = ops.logical_and(is_each_inside, ops.equal(ops.sum(lengths), total))
    return [pieces(only_if(fits, x, message), axis, only_if(fits, lengths, message))]


def _repeated_value(lengths: Tensor) -> Size | None:
    """The size that a vector is filled with, as PyTorch's `repeat_interleave` fills its split with ones."""
    if (call := made_by(lengths, "broadcast_to")) is not None and volume(call.inputs[0].shape) == 1:
        with contextlib.suppress(DependsOnData):
            (size,) = sizes_in(call.inputs[0])
            return size if as_index(size).lo >= 0 else None
    return None


def _equal_pieces(x: Tensor, axis: int, count: Size, size: Size) -> Stack:
    cut = ops.reshape(x, [*x.shape[:axis], count, size, *x.shape[axis + 1 :]])
    return Stack(_axis_first(cut, axis))


def _axis_first(x: Tensor, axis: int) -> Tensor:
    return ops.transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
