"""Has an ONNX operator of several steps work on 16-bit floats in float32, so that it rounds only once."""

from collections.abc import Callable, Sequence

from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.onnx.functions import EXPANDED
from tilewright.ops.elementwise import cast

Tensors = Sequence[Tensor | None]

_ONLY_MOVE = {"CenterCropPad", "Pack", "Unpack"}
_WIDENED = (EXPANDED - _ONLY_MOVE) | {"HardSigmoid", "HardSwish", "LeakyRelu", "Mean", "Mish", "Selu", "Sum"}
"""The others take one step, or widen only their sums, as the products do to keep their weights narrow."""


def rounding_once(op: str, inputs: Tensors, convert: Callable[[Tensors], Tensors]) -> Tensors:
    """`convert(inputs)`; in float32, if the operator needs that and all its floats are of one 16-bit type."""
    dtypes = {x.dtype for x in inputs if x is not None and x.dtype.is_float}
    if op not in _WIDENED or dtypes not in ({DType.FLOAT16}, {DType.BFLOAT16}):
        return convert(inputs)
    return _with_floats_as(dtypes.pop(), convert(_with_floats_as(DType.FLOAT32, inputs)))


def _with_floats_as(dtype: DType, tensors: Tensors) -> Tensors:
    return [cast(x, dtype) if x is not None and x.dtype.is_float else x for x in tensors]
