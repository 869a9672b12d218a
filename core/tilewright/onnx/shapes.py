"""Converters for constants, and for operators that move elements."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import TensorProto
from tilewright.ops.definition import normalise_axes

_LITERALS = {
    "value_float": (float, "float32"),
    "value_floats": (list[float], "float32"),
    "value_int": (int, "int64"),
    "value_ints": (list[int], "int64"),
}


@converts("Constant")
def _constant(node: Node) -> Tensor:
    for name, (kind, dtype) in _LITERALS.items():
        if name in node.unread:
            return constant(node.attribute(name, kind), dtype, node.output_name)
    return node.weights.constant(node.attribute("value", TensorProto), node.output_name)


@converts("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", int, 1)
    if not -x.ndim <= axis <= x.ndim:
        raise Error(f"axis {axis} is out of range for rank {x.ndim}")
    return ops.reshape(x, [volume(x.shape[:axis]), volume(x.shape[axis:])])


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x = node[0]
    shape: list[Size] = [*_required(node.integers("shape", 1, since=5), "shape")]
    if not node.attribute("allowzero", int, 0):
        if 0 in shape[x.ndim :]:
            raise Error(f"a 0 in {shape} copies the size of an axis that {list(x.shape)} does not have")
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return ops.reshape(x, shape)


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    return ops.transpose(node[0], node.attribute("perm", list[int], None))


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    return ops.squeeze(node[0], node.integers("axes", 1, since=13) or None)


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    return ops.expand_dims(node[0], _required(node.integers("axes", 1, since=13), "axes"))


@converts("Concat")
def _concat(node: Node) -> Tensor:
    return ops.concat(node.all_inputs(), node.attribute("axis", int))


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x, pads = node[0], _required(node.integers("pads", 1, since=11), "pads")
    if (mode := node.attribute("mode", str, "constant")) != "constant":
        raise Error(f"only its mode 'constant' is supported, not '{mode}'")
    axes = normalise_axes("pad", node.integers("axes", 3, since=11) or range(x.ndim), x.ndim)
    if len(pads) != 2 * len(axes):
        raise Error(f"its pads must hold two numbers for each of {len(axes)} axes, not {pads}")
    widths = {axis: (pads[n], pads[len(axes) + n]) for n, axis in enumerate(axes)}
    fill = [node.attribute("value", float, 0.0)] if node.optional(2) is None else node.values(2).ravel().tolist()
    return ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], fill[0] if fill else 0)


def _required(values: list[int] | None, name: str) -> list[int]:
    if values is None:
        raise Error(f"its '{name}' is missing")
    return values
