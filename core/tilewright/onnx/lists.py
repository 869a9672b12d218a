"""Reads a node's lists of sizes, axes and bounds. Arithmetic on shapes is folded into symbolic sizes on the way."""

from typing import cast

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Tensor, size_from
from tilewright.onnx.node import Node, require_list, specialise
from tilewright.ops.elementwise import converted


def read_sizes(
    node: Node, name: str, position: int, *, since: int = 0, required: bool = False, of_floats: bool = False
) -> list[Size]:
    """Read the input at `position` as a list of sizes. A missing input gives an empty list, unless it is `required`.

    Before opset `since`, the list was the attribute `name`, and that is read instead.
    """
    if node.opset < since:
        return [*(node.attribute(name, list[int]) if required else node.attribute(name, list[int], []))]
    if (tensor := node.optional(position)) is None:
        if required:
            raise Error(f"its '{name}' is missing")
        return []
    if not tensor.dtype.is_integer and not of_floats:
        raise Error(f"its input {position} must hold integers, not {tensor.dtype}")
    require_list(tensor, position)
    tensor = converted(tensor, DType.INT64) if of_floats else tensor
    try:
        return sizes_in(tensor)
    except DependsOnData:
        specialise(node, tensor)
    return list(_sizes_at_run_time(node, tensor, name))


def read_integers(node: Node, name: str, position: int, *, since: int = 0, required: bool = False) -> list[int]:
    """Read a list as `read_sizes` does, but refuse open sizes. It is for lists that decide a rank or an axis."""
    values = read_sizes(node, name, position, since=since, required=required)
    if not all(isinstance(value, int) for value in values):
        raise Error(f"its '{name}' must be constant, not {values}; fix the open sizes with shapes= (or --shape)")
    return cast(list[int], values)


def _sizes_at_run_time(node: Node, tensor: Tensor, name: str) -> list[Size]:
    """Sizes that each run reads from a tensor's data. Any parts of the tensor that do fold stay symbolic."""
    known = node.scope.shared.counted
    count = volume(tensor.shape)
    if not isinstance(count, int):
        raise Error(f"the length of its '{name}' must be constant, not {count}; fix it with shapes= (or --shape)")
    if tensor not in known:
        try:
            known[tensor] = sizes_in(tensor)
        except DependsOnData:
            call = tensor.call
            if call is not None and call.op == "concat" and tensor.ndim == 1:
                known[tensor] = [size for part in call.inputs for size in _sizes_at_run_time(node, part, name)]
            else:
                flat = ops.reshape(converted(tensor, DType.INT64), [count])
                message = f"a value of '{name}' for '{node.output_name}' comes from data, so it cannot be negative"
                parts = (ops.reshape(ops.slice(flat, [n], [n + 1]), []) for n in range(count))
                known[tensor] = [size_from(part, message) for part in parts]
    return known[tensor]
