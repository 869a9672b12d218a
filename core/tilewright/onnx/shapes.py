"""Converters for constants, and for operators that move elements."""

import contextlib
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.elements import Element
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.fuse import MOST_INPUTS
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Size, as_index, ceil_div, maximum, minimum, volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.lists import read_elements, read_integers, read_sizes, signed_size
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import TensorProto
from tilewright.onnx.questions import assume, decide, follows_from_input_shapes
from tilewright.ops.definition import normalise_axes, normalise_axis
from tilewright.ops.sized import sizes


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x = node[0]
    axis = node.attribute("axis", int, 1)
    if not -x.ndim <= axis <= x.ndim:
        raise Error(f"axis {axis} is out of range for rank {x.ndim}")
    return ops.reshape(x, [volume(x.shape[:axis]), volume(x.shape[axis:])])


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    return ops.transpose(node[0], node.attribute("perm", list[int], None))


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    return ops.expand_dims(node[0], read_integers(node, "axes", 1, since=13, required=True))


@converts("Concat")
def _concat(node: Node) -> Tensor:
    axis = node.attribute("axis", int)
    parts = _without_empty_misfits(node, node.all_inputs(), axis)
    while len(parts) > MOST_INPUTS:
        parts = [ops.concat(parts[first : first + MOST_INPUTS], axis) for first in range(0, len(parts), MOST_INPUTS)]
    return ops.concat(parts, axis)


def _without_empty_misfits(node: Node, parts: list[Tensor], axis: int) -> list[Tensor]:
    """Leave out the parts that add nothing to the axis, if their other sizes disagree with the rest.

    ONNX Runtime does so. Models start a list from an empty vector, and callers feed an empty cache in any shape.
    """
    rank = max(x.ndim for x in parts)
    parts = [x for x in parts if x.ndim == rank or x.shape != (0,)]
    if any(x.ndim != rank for x in parts):
        return parts
    along = normalise_axis("concat", axis, rank)
    lengths = [as_index(x.shape[along]) for x in parts]
    is_usual = _agree_across(parts, along) | expr.all_of(length > 0 for length in lengths)
    if is_usual is expr.TRUE:
        return parts
    shared = node.scope.shared
    if any(x.shape[along] == 0 for x in parts) and any(x.shape[along] != 0 for x in parts):
        return _without_empty_misfits(node, [x for x in parts if x.shape[along] != 0], axis)
    if not all(follows_from_input_shapes(shared, size) for x in parts for size in x.shape):
        return parts
    if is_usual is not expr.FALSE and assume(shared, is_usual):
        return parts
    flags = decide(shared, sizes([minimum(length, 1) for length in lengths]), "which of its inputs are empty")
    return [x for x, is_filled in zip(parts, flags, strict=True) if is_filled] or parts[:1]


def _agree_across(parts: Sequence[Tensor], along: int) -> Expr:
    """The condition that tensors of one rank have the same sizes on all axes but one."""
    others = dict.fromkeys((n, size) for x in parts for n, size in enumerate(x.shape) if n != along)
    return expr.all_of(expr.equal(size, parts[0].shape[n]) for n, size in others if size != parts[0].shape[n])


@converts("Split")
def _split(node: Node) -> tuple[Tensor, ...]:
    x = node[0]
    count = node.output_count
    axis = normalise_axis("split", node.attribute("axis", int, 0), x.ndim)
    if node.attribute("num_outputs", int, count) != count:
        raise Error(f"its num_outputs is not the number of its outputs, {count}")
    if not (parts := read_sizes(node, "split", 1, since=13)):
        share = ceil_div(x.shape[axis], count)  # From opset 18, the last part may be smaller.
        parts = [*[share] * (count - 1), share if node.opset < 18 else x.shape[axis] - share * (count - 1)]
    if len(parts) != count:
        raise Error(f"its split {parts} must hold a size for each of its {count} outputs")
    return ops.split(x, parts, axis)


@converts("Tile")
def _tile(node: Node) -> Tensor:
    return ops.tile(node[0], read_sizes(node, "repeats", 1, required=True))


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x = node[0]
    pads = read_sizes(node, "pads", 1, since=11, required=True, signed=True)
    mode = node.attribute("mode", str, "constant")
    axes = normalise_axes("pad", read_integers(node, "axes", 3, since=11) or range(x.ndim), x.ndim)
    if len(pads) != 2 * len(axes):
        raise Error(f"its pads must hold two numbers for each of {len(axes)} axes, not {pads}")
    widths = {axis: (pads[n], pads[len(axes) + n]) for n, axis in enumerate(axes)}
    each = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
    if node.optional(2) is None or mode != "constant" or volume(node[2].shape) == 0:
        return ops.pad(x, each, node.attribute("value", float, 0.0), mode=mode)
    if node.is_constant(2):
        return ops.pad(x, each, node.values(2).ravel().tolist()[0])
    mask_shape = [size if each[axis] != (0, 0) else 1 for axis, size in enumerate(x.shape)]
    is_inside = ops.pad(ops.broadcast_to(constant(True), mask_shape), each)
    return ops.where(is_inside, ops.pad(x, each), ops.reshape(node[2], []))


@converts("Size")
def _size(node: Node) -> Tensor:
    return ops.reshape(sizes([volume(node[0].shape)]), [])


@converts("Shape")
def _shape(node: Node) -> Tensor:
    return sizes(node[0].shape[node.attribute("start", int, 0) : node.attribute("end", int, None)])


@converts("Gather", "GatherElements")
def _gather(node: Node) -> Tensor:
    take = ops.take if node.op_type == "Gather" else ops.take_along_axis
    return _as_constant_if_static(take(node[0], node[1], node.attribute("axis", int, 0)))


@converts("Slice")
def _slice(node: Node) -> Tensor:
    x = node[0]
    starts = read_elements(node, "starts", 1, since=10, required=True)
    ends = read_elements(node, "ends", 2, since=10, required=True)
    axes = normalise_axes("slice", read_integers(node, "axes", 3, since=10) or range(len(starts)), x.ndim)
    steps = read_elements(node, "steps", 4, since=10) or [1] * len(axes)
    if not len(starts) == len(ends) == len(steps) == len(axes):
        raise Error(f"it needs a start, an end and a step for each of its {len(axes)} axes")

    def bounds(name: str, elements: Sequence[Size | Element]) -> list[Size]:
        """Any value from data that is past the axis's length acts as one that is just past it."""
        return [signed_size(node, name, n, x.shape[axis] + 1) for n, axis in zip(elements, axes, strict=True)]

    first = bounds("starts", starts)
    strides = bounds("steps", steps)
    for n, axis in enumerate(axes):
        # Going backward from before the first element, ONNX takes that element, where Python takes none.
        if as_index(strides[n]).lo < 0 and as_index(first[n]).hi < 0:
            first[n] = maximum(first[n] + x.shape[axis], 0)
        elif as_index(strides[n]).lo < 0:
            first[n] = maximum(first[n], -x.shape[axis])
    return _as_constant_if_static(ops.slice(x, first, bounds("ends", ends), strides, axes))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    return ops.broadcast_to(node[0], read_sizes(node, "shape", 1, required=True))


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    stored = node.attribute("value", TensorProto, None)
    weights = node.scope.shared.weights
    value = constant(0, "float32") if stored is None else ops.reshape(weights.constant(stored, "value"), [])
    return ops.broadcast_to(value, read_sizes(node, "input", 0, required=True))


@converts("Range")
def _range(node: Node) -> Tensor:
    bounds: list[Any] = [node[0], node[1], node[2]]
    node.ignore("stash_type")
    with contextlib.suppress(DependsOnData):  # Otherwise the length is found at run time.
        known = [_known_bound(node, position) for position in range(3)]
        bounds = [values[0] for values in known] if all(len(values) == 1 for values in known) else bounds
    return ops.arange(bounds[0], bounds[1], bounds[2], node[0].dtype)


def _known_bound(node: Node, position: int) -> list[Any]:
    if node[position].dtype.is_integer:
        return sizes_in(node[position])
    if not node.is_constant(position):
        raise DependsOnData("sizes have no float arithmetic")
    return list(node.values(position).ravel().tolist())


@converts("NonZero")
def _non_zero(node: Node) -> Tensor:
    return ops.transpose(ops.argwhere(node[0]))


def _as_constant_if_static(part: Tensor) -> Tensor:
    """Turn a part of a shape into a constant if its own sizes are static, even though others are open."""
    if part.dtype is DType.INT64 and part.ndim <= 1 and all(isinstance(size, int) and size <= 8 for size in part.shape):
        with contextlib.suppress(DependsOnData):
            values = sizes_in(part)
            if all(isinstance(value, int) for value in values):
                return constant(values if part.ndim else values[0], DType.INT64, part.name)  # type: ignore[arg-type]
    return part
