"""Reads what a file declares of its inputs and outputs, and applies the shapes that the caller has given."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir.index import Size, dim
from tilewright.ir.tensor import Shape, Tensor, as_shape, placeholder
from tilewright.onnx.limits import MOST_AXES
from tilewright.onnx.protos import ValueInfoProto
from tilewright.onnx.tensors import dtype_of
from tilewright.runtime.plan import TensorInfo
from tilewright.runtime.undecided import ANY_RANK


def declared(info: ValueInfoProto) -> TensorInfo:
    """Return a tensor's dtype and shape as the file declares them. The dtype is None if it is not one of ours."""
    dtype: Any = None
    with contextlib.suppress(Error):
        dtype = dtype_of(info.type.tensor_type.elem_type, info.name)
    return TensorInfo(info.name, dtype, _declared_shape(info))


def placeholders(infos: Sequence[ValueInfoProto], shapes: Mapping[str, Sequence[Size]]) -> dict[str, Tensor]:
    """Return a placeholder for each input.

    An input that is listed in `shapes` gets that shape. Any other takes the sizes that were given there to its names.
    """
    in_file = {info.name: _declared_shape(info) for info in infos}
    given = {name: as_shape(sizes, f"input '{name}'") for name, sizes in shapes.items()}
    by_name: dict[Size, Size] = {}
    for name, shape in given.items():
        if name not in in_file:
            raise Error(f"shapes: the model has no input '{name}'; its inputs are {', '.join(in_file)}")
        if in_file[name] == ANY_RANK:
            continue
        pairs = list(zip(in_file[name], shape, strict=False))
        if len(in_file[name]) != len(shape) or any(isinstance(old, int) and old != new for old, new in pairs):
            raise Error(f"shapes: input '{name}' has the shape {list(in_file[name])}, which {list(shape)} does not fit")
        for old, new in pairs:
            by_name.setdefault(old, new)
    inputs = {}
    for info in infos:
        if not info.type.HasField("tensor_type"):
            raise Error(f"input '{info.name}' is not a tensor")
        shape = given.get(info.name, tuple(by_name.get(size, size) for size in in_file[info.name]))
        if len(shape) > MOST_AXES:
            raise Error(f"input '{info.name}' has {len(shape)} axes, and the most is {MOST_AXES}")
        dtype = dtype_of(info.type.tensor_type.elem_type, f"input '{info.name}'")
        inputs[info.name] = placeholder(shape, dtype, info.name)
    return inputs


def _declared_shape(info: ValueInfoProto) -> Shape:
    """An open axis without a name gets one of its own."""
    if not info.type.tensor_type.HasField("shape"):
        return ANY_RANK
    return tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else dim(f"{info.name}.{axis}" if size.dim_param in ("", "?", "-1", "None") else str(size.dim_param))
        for axis, size in enumerate(info.type.tensor_type.shape.dim)
    )
