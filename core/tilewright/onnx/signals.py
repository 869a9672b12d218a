"""Converters for Fourier transforms. Each is a product with a matrix, in float64."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index, as_size, minimum, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_integers, read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.ops.definition import normalise_axes
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.trigonometry import fourier_matrix


def _transform(x: Tensor, length: Size, inverse: bool, onesided: bool) -> Tensor:
    """The Fourier transform along the axis before the last. The last axis holds the real and the imaginary part."""
    parts = [2 if inverse else 1] if onesided else [1, 2]
    if x.shape[-1] not in parts:
        raise Error(
            f"the last axis of {list(x.shape)} must be 1 for real or 2 for complex data, as this transform needs"
        )
    half = as_size(as_index(length) // 2 + 1)
    terms = as_size(minimum(x.shape[-2], half if onesided and inverse else length))
    shape = [half if onesided and not inverse else length, 1 if onesided and inverse else 2]
    matrix = fourier_matrix([*shape, terms, x.shape[-1]], length, inverse)
    rows = ops.reshape(ops.slice(x, [0], [terms], axis=[-2]), [volume(x.shape[:-2]), terms * x.shape[-1]])
    product = ops.dense(converted(rows, DType.FLOAT64), ops.reshape(matrix, [volume(shape), rows.shape[1]]))
    return ops.reshape(product, [*x.shape[:-2], *shape])


@converts("DFT")
def _dft(node: Node) -> Tensor:
    x = node[0]
    inverse = bool(node.choice("inverse", 0, 1))
    onesided = bool(node.choice("onesided", 0, 1))
    axes = [node.attribute("axis", int, 1)] if node.opset < 20 else read_integers(node, "axis", 2) or [-2]
    axis, last = normalise_axes("dft", [axes[0], -1], x.ndim)
    order = [*(n for n in range(last) if n != axis), axis, last]
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    lengths = read_sizes(node, "dft_length", 1) or [natural]
    result = _transform(ops.transpose(x, order), lengths[0], inverse, onesided)
    return converted(ops.transpose(result, [*map(order.index, range(x.ndim))]), x.dtype)


@converts("STFT")
def _stft(node: Node) -> Tensor:
    x = node[0]
    window = node.optional(2)
    steps = read_integers(node, "frame_step", 1) or [0]
    if x.ndim != 3 or steps[0] < 1:
        raise Error(f"it takes a signal of three axes and a positive step, got {list(x.shape)} and {steps[0]}")
    lengths = read_sizes(node, "frame_length", 3) or [x.shape[1] if window is None else volume(window.shape)]
    starts = ops.expand_dims(ops.arange(0, x.shape[1] - lengths[0] + 1, steps[0]), 1)
    frames = ops.take(converted(x, DType.FLOAT64), ops.add(starts, ops.arange(lengths[0])), 1)
    if window is not None:
        frames = ops.multiply(frames, as_vector(converted(window, DType.FLOAT64), lengths[0], 2))
    return converted(_transform(frames, lengths[0], False, bool(node.choice("onesided", 1, 0))), x.dtype)
