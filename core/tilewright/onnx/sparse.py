"""Reads sparse tensors as dense constants."""

import math

import numpy as np

from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.ir.tensor import Array, Constant, Tensor
from tilewright.onnx.limits import MOST_AXES, MOST_FOLDED
from tilewright.onnx.protos import SparseTensorProto
from tilewright.onnx.shared import Shared


def dense_constant(shared: Shared, proto: SparseTensorProto, name: str) -> Tensor:
    """A constant that holds a sparse tensor's values at their indices, and zeros elsewhere."""
    what = f"sparse tensor '{name}'"
    shape = tuple(proto.dims)
    if len(shape) > MOST_AXES or any(size < 0 for size in shape):
        raise Error(f"{what} has the impossible shape {list(shape[: MOST_AXES + 1])}")
    shared.folded += math.prod(filter(None, shape))
    if shared.folded > MOST_FOLDED:
        raise Error(f"{what} of shape {list(shape)} takes the model past {MOST_FOLDED:,} elements made from constants")
    values = shared.weights.constant(proto.values, name)
    if values.shape == (0,):
        positions = np.zeros(0, np.int64)
    else:
        (indices,) = evaluate([shared.weights.constant(proto.indices, f"indices of {name}")])
        if indices.dtype.kind != "i" or indices.shape not in (values.shape, (*values.shape, len(shape))):
            raise Error(f"{what} must have an integer index, or a row of {len(shape)}, for each of its values")
        positions = _flat_positions(indices.astype(np.int64), shape, what)
    if values.ndim != 1:
        raise Error(f"the values of {what} must be a vector, not of shape {list(values.shape)}")

    def read() -> Array:
        dense = np.zeros(math.prod(shape), values.dtype.numpy)
        dense[positions] = evaluate([values])[0]
        return dense.reshape(shape)

    return Tensor(name, shape, values.dtype, Constant(read))


def _flat_positions(indices: Array, shape: tuple[int, ...], what: str) -> Array:
    """Positions in row-major order, from indices that are such positions already or are rows of coordinates."""
    limits = math.prod(shape) if indices.ndim == 1 else np.array(shape, np.int64)
    if np.any((indices < 0) | (indices >= limits)):
        raise Error(f"an index of {what} is out of range for its shape {list(shape)}")
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    return indices if indices.ndim == 1 else indices @ strides
