"""Runs an ONNX operator of several steps in float32 when its inputs are 16-bit floats, so that it rounds only once."""

from collections.abc import Callable, Sequence

from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.onnx.functions import EXPANDED
from tilewright.onnx.values import Value
from tilewright.ops.elementwise import cast

_Operands = Sequence[Value | None]

_ONLY_MOVE = {"CenterCropPad", "Pack", "Unpack"}
_WIDENED = (EXPANDED - _ONLY_MOVE) | {"HardSigmoid", "HardSwish", "LeakyRelu", "Mean", "Mish", "Selu", "Sum"}
"""Other operators take one step, or they widen only their sums, as products do to keep their weights narrow."""


def rounding_once(op: str, inputs: _Operands, convert: Callable[[_Operands], _Operands]) -> _Operands:
    """Call `convert(inputs)`. This is done in float32 if the operator needs it and its floats have one 16-bit type."""
    dtypes = {x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype.is_float}
    if op not in _WIDENED or dtypes not in ({DType.FLOAT16}, {DType.BFLOAT16}):
        return convert(inputs)
    return _with_floats_as(dtypes.pop(), convert(_with_floats_as(DType.FLOAT32, inputs)))


def _with_floats_as(dtype: DType, tensors: _Operands) -> _Operands:
    return [cast(x, dtype) if isinstance(x, Tensor) and x.dtype.is_float else x for x in tensors]
